"""What a graph accepts, and what it refuses at the line that builds the node."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cutlass_gen as cg
from cutlass_gen import graph as G
from cutlass_gen.core.sizes import bounds, evaluate, exact_quotient
from cutlass_gen.graph.indices import Quotient, Remainder, flatten, unravel, variable

M, N = cg.Dim("m", 1, 8), cg.Dim("n", 0, 5)


@pytest.fixture
def g():
    return G.Graph("test_graph")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g, x: x + g.input("y", (M, 5)), r"add: shapes \[m, 6\] and \[m, 5\] do not broadcast"),
        (lambda g, x: x + g.input("y", (8, 6)), "do not broadcast"),
        (lambda g, x: x @ x, "differ along the summed axis"),
        (lambda g, x: x @ g.input("y", (6, 2), "float32"), "float16 and float32 differ"),
        (lambda g, x: x.reshape(4, -1), r"cannot turn \[m, 6\] into"),
        (lambda g, x: x.reshape(-1, -1), "cannot turn"),
        (lambda g, x: x.transpose(0, 0), "names an axis twice"),
        (lambda g, x: x.squeeze(1), "is not 1"),
        (lambda g, x: x[:4], "for only some sizes"),
        (lambda g, x: x[::2], "not always a multiple of the step"),
        (lambda g, x: x[1], "not always within"),
        (lambda g, x: x[0, 0, 0], "too many"),
        (lambda g, x: x[[0]], "see take"),
        (lambda g, x: x.sum(2), "sum: axis: must be from -2 to 1"),
        (lambda g, x: x[:, :0].max(1), "there is nothing along"),
        (lambda g, x: x.astype("float64"), "not one of"),
        (lambda g, x: x + "1", "expected a value of a graph"),
        (lambda g, x: x.astype("int8") + 300, "does not fit in int8"),
        (lambda g, x: x & x, "takes integers or bool"),
        (lambda g, x: bool(x > 0), "neither true nor false"),
        (lambda g, x: x + G.Graph().input("x", (M, 6)), "different graphs"),
        (lambda g, x: G.split(x, 4, 1), "does not divide"),
        (lambda g, x: G.concatenate([x, x.T]), "differ outside axis 0"),
        (lambda g, x: G.take(x, x), "indices must be integers"),
        (lambda g, x: G.softmax(x > 0), "takes floats"),
        (lambda g, x: G.layer_norm(x, weight=x[0, :5]), "does not fit"),
        (lambda g, x: G.layer_norm(x, x[0]), "pass the weight as weight="),
        (lambda g, x: G.attention(x, x, x), "need 4 axes"),
        (lambda g, x: G.attention(*[x[None, :, None]] * 3, window=2), "window: needs causal"),
        (lambda g, x: G.attention(*[x[None, :, None]] * 3, bias=x), "bias"),
        (lambda g, x: G.call("f(); abort", [x], [((1,), "int8")]), "not a C identifier"),
        (lambda g, x: g.input("x", (1,)), "already a parameter"),
        (lambda g, x: g.input("y", (N - 1,)), "may be negative"),
        (lambda g, x: g.input("y", (cg.Dim("m", 1, 9),)), "different ranges"),
        (lambda g, x: g.input("y", (cg.Dim("x", 1, 9),)), "already a parameter"),
        (lambda g, x: g.output("m", x), "already a parameter"),
        (lambda g, x: g.update(x, x + 1), "writable=True"),
        (lambda g, x: g.update(g.input("y", (M, 6), "float32", writable=True), x), "its new value"),
        (lambda g, x: cg.emit(g), "has no output"),
    ],
)
def test_what_does_not_fit_is_refused(g, build, message):
    with pytest.raises(cg.Error, match=message) as caught:
        build(g, g.input("x", (M, 6)))
    assert isinstance(caught.value, ValueError)


def test_a_workspace_without_a_bound_asks_for_a_range(g):
    x = g.input("x", (cg.Dim("rows"), 8))
    g.output("y", G.exp(x) @ g.input("w", (8, 8)))
    with pytest.raises(ValueError, match="rows: the graph's workspace grows"):
        cg.emit(g, 90)


@pytest.mark.parametrize("first", ["bool", "int8", "int32", "int64", "float16", "float32"])
def test_types_follow_numpy_except_for_float64(g, first):
    x = g.input("x", (2,), first)
    for index, other in enumerate(
        (3, 0.5, *(np.ones(2, own) for own in ("bool", "int8", "int64", "float16", "float32")))
    ):
        expected = (np.ones(2, first) * other).dtype.name.replace("float64", "float32")
        assert (x * (g.input(f"y{index}", 2, other.dtype) if np.ndim(other) else other)).dtype == expected


limits = st.none() | st.integers(-9, 9)


@given(st.integers(0, 7), limits, limits, st.sampled_from([None, 1, 2, 3, -1, -2, -5]))
def test_slices_have_numpys_lengths(extent, start, stop, step):
    assert G.Graph().input("x", (extent,))[start:stop:step].shape == np.empty(extent)[start:stop:step].shape


sizes = st.lists(st.tuples(st.integers(-3, 3), st.sampled_from([1, M, N, M * N, M * M])), max_size=3).map(
    lambda terms: sum(factor * term for factor, term in terms)
)


@given(sizes, sizes)
def test_sizes_stay_within_their_bounds_and_divide_exactly(size, other):
    values = [evaluate(size, {"m": m, "n": n}) for m in range(1, 9) for n in range(6)]
    assert bounds(size)[0] <= min(values) and max(values) <= bounds(size)[1]
    assert other == 0 or exact_quotient(size * other, other) == size


def value_of(index, variables):
    def atom_value(atom):
        if isinstance(atom, Remainder):
            return value_of(atom.quotient.dividend, variables) % atom.quotient.divisor
        return (
            value_of(atom.dividend, variables) // atom.divisor if isinstance(atom, Quotient) else variables[atom.name]
        )

    return index.constant + sum(factor * atom_value(atom) for atom, factor in index.terms.items())


@given(st.lists(st.sampled_from([1, 2, 3, 4, 8]), min_size=1, max_size=4), st.randoms(use_true_random=False))
def test_simplified_indices_keep_their_values(shape, chance):
    count, lanes = int(np.prod(shape)), np.gcd(np.prod(shape), 4).item()
    flat, expected = variable("chunk", 0, count // lanes) * lanes + variable("lane", 1, lanes), np.arange(count)
    for _ in range(3):
        chance.shuffle(shape)
        order, position = chance.sample(range(len(shape)), len(shape)), list(unravel(flat, shape))
        position[0] = position[0] * -1 + (shape[0] - 1)
        flat, moved = (
            flatten([position[a] for a in order], [shape[a] for a in order]),
            np.unravel_index(expected, shape),
        )
        moved = [shape[0] - 1 - moved[0], *moved[1:]]
        expected = np.ravel_multi_index([moved[a] for a in order], [shape[a] for a in order])
    chunk, lane = np.divmod(np.arange(count), lanes)
    assert (value_of(flat, {"chunk": chunk, "lane": lane}) == expected).all()


def test_each_range_without_a_name_is_its_own_size(g):
    assert [dim.name for dim in g.input("x", ("?", "1..8", "own=?")).shape] == ["x_axis0", "x_axis1", "own"]


def test_an_extent_may_shrink_as_a_range_grows(g):
    assert g.input("x", (M, 5))[:, N:].reshape(-1).shape == (5 * M - M * N,)


def test_a_numpy_scalar_widens_a_value_and_products_and_updates_still_take_it():
    g = G.Graph()
    q, k, v = (g.input(name, (2, 4, 64, 64), writable=True) for name in "qkv")
    scores = q @ k.mT / np.sqrt(64)
    result = G.softmax(scores) @ v
    assert (scores.dtype, result.dtype, G.attention(q * np.float32(2), k, v).dtype) == ("float32", "float16", "float16")
    g.output("y", result)
    assert "attention(" in str(G.offload(g)) and "scale=0.125" in str(G.offload(g))
    g.update(v, v * np.float32(0.9))
    with pytest.raises(ValueError, match="float32 and float16 differ"):
        scores.astype("float32") @ v
    assert G.full((2,), np.float16(1)).dtype == "float16" and (q.astype("int8") ** np.int32(2)).dtype == "int32"


def test_errors_give_the_true_cause_and_offer_only_what_a_graph_has():
    g = G.Graph()
    cache = g.input("cache", (8, 8), "int64", writable=True)
    with pytest.raises(ValueError, match=r"^update: the target is a slice"):
        g.update(cache[2:4], cache[:2])
    with pytest.raises(
        ValueError, match=r"^matmul: dtype: 'int64' is not one of float16, bfloat16, float32, int8, float8_e4m3\.$"
    ):
        cache @ cache
    with pytest.raises(ValueError, match=r"^dtype: 'int4' is not one of .*bool\.$"):
        g.input("packed", (8,), "int4")
