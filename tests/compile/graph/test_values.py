"""Graphs built as plain C++, which has the GPU kernels' index arithmetic."""

import pytest

import cutlass_gen as cg
from tests import graph_attention_cases, graph_cases, graph_update_cases, scalar_cases
from tests.graphs import RandomGraph


class TestFusion(graph_cases.Fusion):
    arch = "cpu"


class TestOffload(graph_cases.Offload):
    arch = "cpu"


class TestAttention(graph_attention_cases.Attention):
    arch = "cpu"


class TestUpdates(graph_update_cases.Updates):
    arch = "cpu"


class TestDecoding(graph_update_cases.Decoding):
    arch = "cpu"


class TestScalars(scalar_cases.Scalars):
    arch = "cpu"


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("seed", range(20))
def test_random_graphs_agree_with_numpy(seed, fuse):
    random = RandomGraph(seed, "float16" if seed % 5 == 4 else "float32")
    random.check_at_several_sizes(cg.build(random.graph, "cpu", fuse=fuse))
