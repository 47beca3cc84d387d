from tests import graph_routing_cases


class TestOrder(graph_routing_cases.Order):
    arch = "sm_90a"


class TestQuantised(graph_routing_cases.Quantised):
    arch = "sm_90a"


class TestExperts(graph_routing_cases.Experts):
    arch = "sm_90a"
