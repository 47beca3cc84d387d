from tests import weight_cases


class TestWeights(weight_cases.Weights):
    arch = "cpu"


class TestRewrites(weight_cases.Rewrites):
    arch = "cpu"


class TestSeveralGraphs(weight_cases.SeveralGraphs):
    arch = "cpu"
