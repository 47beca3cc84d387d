"""Random ways to cut a product or its weights in two, of which only some are halves. All must agree with NumPy."""

import random

import pytest

import cutlass_gen as cg
from cutlass_gen import graph as G
from tests import graphs
from tests.graph_cases import assert_close, graph_of, normal, wide

N = 8
SHAPES = {"x": (2, 6, 12), "w": (3 * N, 12), "columns": (12, 3 * N), "each": (2, 3 * N, 12), "bias": (3 * N,)}
SHAPES |= {"row": (2, 6, 1), "residual": (2, 6, N), "table": (2, 6, 2 * N)}
HALVES = [(slice(0, N), slice(N, 2 * N)), (slice(N, 2 * N), slice(0, N))] * 3
CUTS = [*HALVES, (slice(0, 2 * N, 2), slice(1, 2 * N, 2)), (slice(0, N), slice(1, N + 1))]


def random_pair(chance, xp, x, w, columns, each, bias, row, residual, table):
    start = chance.choice((0, 0, 4, N))
    b = chance.choice((w.T, columns, each.mT))[..., start : start + 2 * N]
    cuts = chance.choice(CUTS)
    if chance.random() < 0.5:
        first, second = (x @ b[..., cut] for cut in cuts)
    else:
        before = (lambda h: h, lambda h: h + bias[: 2 * N], lambda h: xp.tanh(h * row + bias[N:]), lambda h: h - table)
        both = chance.choice(before)(x @ b)
        first, second = (both[..., cut] for cut in cuts)
    forms = (
        lambda: xp.silu(first) * second,
        lambda: (first - 2 * second) * row + residual,
        lambda: xp.gelu(first + bias[:N]) * (second + bias[N : 2 * N]) - first,
        lambda: xp.relu(first).reshape(12, N) - second.reshape(12, N),
        lambda: xp.softmax(first, -1) * second,
    )
    return chance.choice(forms)()


@pytest.mark.parametrize("seed", range(4))
def test_random_pairs_agree_with_numpy(seed):
    def function(xp, x, **others):
        chance = random.Random(seed)
        # Each has its own x, or equal products would merge and have several readers.
        return {f"y{i}": random_pair(chance, xp, x * (1 + i / 16), **others) for i in range(16)}

    arrays = {name: normal(*shape) / 2 for name, shape in SHAPES.items()}
    model = cg.build(graph_of(lambda **values: function(G, **values), **arrays), "cpu")
    assert sum("gated" in step.summary for step in model.steps) >= 4
    found = model(**arrays)
    for name, expected in function(graphs.NUMPY, **wide(arrays)).items():
        assert_close(found[name], expected)
