"""What a graph's attention accepts, which description it gets, and what is said when it cannot be fused."""

import warnings

import ml_dtypes
import numpy as np
import pytest

import cutlass_gen as cg
from cutlass_gen import graph as G
from cutlass_gen.graph import lowering
from tests.graph_cases import graph_of

HEADS = ((2, 4, 16, 8), "float16")
PAGED = {"q": ((3, 1, 4, 16), "float16"), "pool": ((50, 2, 8, 2, 16), "float16")}
PAGED |= {"page_table": ((3, 5), "int32"), "lengths_kv": ((3,), "int32")}
FIELDS = {"batch": 3, "seq_q": 1, "seq_kv": 40, "heads": 4, "kv_heads": 2, "head_dim": 16, "page_size": 8, "pages": 50}


def operation_of(function, **inputs):
    (op,) = lowering.operations(lowering.lowered(graph_of(function, **inputs), fuse=True)).values()
    return op


def paged(change, **inputs):
    def function(q, pool, **tensors):
        return G.attention(**{"q": q, "k": pool[:, 0], "v": pool[:, 1], **tensors} | change(q, pool))

    return operation_of(function, **PAGED | inputs)


def test_a_paged_graph_shares_the_winner_of_its_description():
    assert paged(lambda q, pool: {"page_size": 8}).key == cg.Attention(**FIELDS, page_stride=512).key
    interleaved = paged(lambda q, pool: dict(zip("kv", G.split(pool.reshape(50, 8, 4, 16), 2, 2), strict=True)))
    assert interleaved.key == cg.Attention(**FIELDS, ldk=64, ldv=64).key
    ranged = paged(lambda q, pool: {"seq_kv": 33}, pool=(("blocks=1..900", 2, 8, 2, 16), "float16"))
    assert ranged.key == cg.Attention(**FIELDS | {"seq_kv": 33, "pages": "1..900"}, page_stride=512).key


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((), ""), ((1, 1), ""), ((4,), "h"), ((4, 1, 1), "h"), ((3, 1), "b"), ((3, 4), "bh"), ((3, 1, 1, 1), "b")],
)
def test_an_operand_has_the_axes_of_its_shape(shape, axes):
    op = paged(lambda q, pool: {"score": "score * x", "operands": {"x": np.ones(shape, np.float16)}})
    assert op.operands == {"x": f"{axes}:{'float16' if axes else 'float32'}"}


POSITIONS = {
    "int64": G.arange,
    "int32": lambda count: G.arange(count).astype("int32"),
    "float32": lambda count: (G.arange(count) * 1).astype("float32") + 2.0,
}


@pytest.mark.parametrize("positions", POSITIONS.values(), ids=POSITIONS)
def test_a_long_causal_mask_beside_alibi_and_a_bias_is_not_stored(positions):
    def function(q, k, v, slopes, bias):
        scores = q @ k.mT + slopes * (G.arange(4096) - G.arange(4096)[:, None]).astype("float16") + bias
        return G.softmax(G.where(positions(4096)[:, None] >= positions(4096), scores, -np.inf)) @ v

    heads = dict.fromkeys("qkv", ((2, 4, 4096, 8), "float16"))
    op = operation_of(function, **heads, slopes=((4, 1, 1), "float16"), bias=((4, 1, 4096), "float16"))
    assert (op.causal, op.bias) == ("top_left", "hk") and "k_index" in op.score


def in_float8(pool):
    return {"k": pool[:, 0].astype("float8_e4m3"), "v": pool[:, 1].astype("float8_e4m3")}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q, pool: {"lengths_kv": None}, "page_table needs lengths_kv"),
        (lambda q, pool: {"offsets_kv": q}, "takes no offsets_kv"),
        (lambda q, pool: {"page_table": None, "page_size": 8}, "page_size needs page_table"),
        (lambda q, pool: {"page_size": 16}, "page_size is 16, but the shapes have 8"),
        (lambda q, pool: {"k": pool[:, 0, :6], "v": pool[:, 1, :6]}, "page_size: must be a power of two"),
        (lambda q, pool: {"seq_kv": 32}, "seq_kv is 32, but page_table holds 40 keys"),
        (lambda q, pool: {"page_table": np.zeros(3, np.int32)}, "page_table must have two axes"),
        (lambda q, pool: {"page_table": np.zeros((2, 5), np.int32)}, r"page_table must have shape \[3, 5\]"),
        (lambda q, pool: {"page_table": np.zeros((3, 5), np.int64)}, "page_table must be int32"),
        (lambda q, pool: {"offsets_q": np.zeros(4, np.int32)}, "need 3, 4 and 4 axes"),
        (lambda q, pool: {"k": None, "v": None, "layout": "stacked"}, "cannot be stacked"),
        (lambda q, pool: {"causal": True}, "causal: .* say which corner"),
        (lambda q, pool: in_float8(pool) | {"k_scale": 1.0}, "v_scale is needed"),
        (lambda q, pool: in_float8(pool) | {"k_scale": np.ones(2), "v_scale": 1}, r"k_scale must have shape \[\]"),
        (lambda q, pool: {"k": in_float8(pool)["k"], "k_scale": 1.0}, "v must be float8_e4m3"),
        (lambda q, pool: in_float8(pool) | {"q": q.astype("float8_e4m3")}, "dtype: 'float8_e4m3' is not one of"),
        (lambda q, pool: {"k_scale": 1.0}, "k_scale is needed with float8_e4m3 k and v, and only then"),
        (lambda q, pool: {"sinks": np.ones(2)}, r"sinks must have shape \[4\]"),
        (lambda q, pool: {"lse": 1}, "lse"),
        (lambda q, pool: {"score": "score * x"}, "score: 'x' is not score"),
        (lambda q, pool: {"operands": {"x": 1.0}}, "operands: needs score"),
        (lambda q, pool: {"score": "score * x", "operands": [q]}, "operands: expected names and values"),
        (lambda q, pool: {"score": "score * x", "operands": {"x": "h:float32"}}, "operands: x is its tensor"),
        (lambda q, pool: {"score": "score * x", "operands": {"x": np.ones(3)}}, r"operands: x has shape \[3\]"),
        (lambda q, pool: {"score": "score + bias", "operands": {"bias": 1.0}}, "score: 'bias' is taken"),
    ],
)
def test_bad_fields_are_refused_by_name(change, message):
    with pytest.raises(cg.Error, match=message):
        paged(change)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x + 1, "add: float8_e4m3 is only stored and moved"),
        (lambda x: x < 0, "less: float8_e4m3"),
        (lambda x: x**1, "power: float8_e4m3"),
        (lambda x: x.mean(), "mean: float8_e4m3"),
        (lambda x: G.cumsum(x), "cumsum: float8_e4m3"),
        (lambda x: G.topk(x, 1), "topk: float8_e4m3"),
        (G.softmax, "softmax: float8_e4m3"),
        (G.rms_norm, "rms_norm: float8_e4m3"),
        (lambda x: G.conv2d(x[None, None], x[:, None, None, :].reshape(8, 1, 1, 8)), "conv2d: dtype"),
        (lambda x: G.concatenate([x, x.astype("float16")]), "does not mix with other types"),
        (lambda x: x.astype(ml_dtypes.float8_e4m3), "another format"),
    ],
)
def test_float8_has_no_arithmetic(function, message):
    with pytest.raises(cg.Error, match=message):
        graph_of(function, x=((8, 8), "float8_e4m3"))


def test_a_pool_that_is_converted_at_each_call_says_so():
    def function(q, pool, **tensors):
        return G.attention(q, pool[:, 0].astype("float16"), pool[:, 1].astype("float16"), **tensors)

    with pytest.warns(cg.SlowAttentionWarning, match="copies the whole pool of k and v at each call: it is computed"):
        cg.emit(graph_of(function, **PAGED | {"pool": (PAGED["pool"][0], "float8_e4m3")}), "cpu")


def spelled(rescore=lambda s, x: s, reweigh=lambda p: p):
    def function(q, x):
        for _ in range(2):
            q = reweigh(G.softmax(rescore(q @ q.mT, x))).astype("float16") @ q
        return q

    return function


@pytest.mark.parametrize(
    ("rescore", "scale", "bias", "better"),
    [
        (lambda s, x: G.where(G.arange(16)[:, None] >= G.arange(16), s / 2, -np.inf), 0.5, "qk", {"causal": True}),
        (lambda s, x: s + x[0, :4, None, None] * G.arange(16).astype("float16"), 1, "hk", None),
        (lambda s, x: (s + x + x[0, :4, None, None]) * 2, 2, "hqk", None),
    ],
)
@pytest.mark.parametrize("is_plain", [True, False])
def test_what_a_bias_can_hold_is_a_bias_unless_it_is_a_causal_mask(rescore, scale, bias, better, is_plain):
    """The plain lowering never changes, since stored winners are for it."""
    graph = graph_of(lambda q, x: G.softmax(rescore(q @ q.mT, x)) @ q, q=HEADS, x=((16, 16), "float16"))
    (op,) = lowering.operations(lowering.lowered(graph, fuse=True, is_plain=is_plain)).values()
    fields = better if better and not is_plain else {"bias": bias}
    assert op.key == cg.Attention(batch=2, seq_q=16, heads=4, head_dim=8, layout="bhsd", scale=scale, **fields).key


def chain(s, x):
    for _ in range(500):
        s = G.tanh(s) + s
    return s


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (spelled(lambda s, x: s * x), "a tensor that varies along queries or keys"),
        (spelled(lambda s, x: G.tanh(s + x)), "a tensor that varies along queries or keys"),
        (spelled(lambda s, x: s + G.exp(x.astype("float32"))), "bias must be float16, not float32"),
        (spelled(lambda s, x: G.tanh(G.where(G.arange(16) > 0, s, -np.inf))), "the scores meet -inf"),
        (spelled(lambda s, x: s.astype("int32") * 1.0), "a conversion to int32"),
        (spelled(lambda s, x: s.mT), "moved before the softmax"),
        (spelled(chain), "over 64 terms"),
        (spelled(reweigh=lambda p: p[..., ::-1]), "sliced"),
        (lambda q, x: {"p": (p := G.softmax(q @ q.mT)), "y": p @ q}, "also needed elsewhere"),
        (lambda q, x: {"s": (s := q @ q.mT), "y": G.softmax(G.tanh(s)) @ q}, "also needed elsewhere"),
        (lambda q, x: G.softmax((w := q.reshape(1, -1)) @ w.T) @ w, "head_dim: must be from 1 to 512"),
    ],
)
def test_attention_that_is_not_fused_says_why_once(function, reason):
    graph = graph_of(function, q=HEADS, x=((16, 16), "float16"))
    with pytest.warns(cg.SlowAttentionWarning, match=f"model: attention is not fused.*{reason}") as caught:
        cg.emit(graph, "cpu")
    assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings(action="error"):
        cg.emit(graph, "cpu", fuse=False)


@pytest.mark.parametrize(
    "function", [spelled(), lambda q, x: G.softmax(x) @ x, lambda q, x: G.softmax(x @ x, 0) @ x, lambda q, x: x @ x]
)
def test_nothing_is_said_of_other_graphs(function):
    with warnings.catch_warnings(action="error"):
        cg.emit(graph_of(function, q=HEADS, x=((16, 16), "float16")), "cpu")
