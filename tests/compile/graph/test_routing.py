from tests import graph_routing_cases


class TestOrder(graph_routing_cases.Order):
    arch = "cpu"


class TestQuantised(graph_routing_cases.Quantised):
    arch = "cpu"


class TestExperts(graph_routing_cases.Experts):
    arch = "cpu"
