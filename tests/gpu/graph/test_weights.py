from tests import weight_cases


class TestWeights(weight_cases.Weights):
    arch = "sm_90a"


class TestRewrites(weight_cases.Rewrites):
    arch = "sm_90a"


class TestSeveralGraphs(weight_cases.SeveralGraphs):
    arch = "sm_90a"
