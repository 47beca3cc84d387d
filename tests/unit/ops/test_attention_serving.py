"""The fields that servers need: pages, float8 caches, score expressions, sinks and lse."""

import dataclasses
import itertools
import math
import pickle

import numpy as np
import pytest

import cutlass_gen as cg
from cutlass_gen import ops

SIZES = {"batch": 3, "seq_q": 4, "seq_kv": 11, "heads": 4, "kv_heads": 2, "head_dim": 8}
ALIBI = {"score": "score + slope * (k_index - q_index)", "operands": {"slope": "h:float32"}}
EVERYTHING = {
    "page_size": 4,
    "kv_dtype": "float8_e4m3",
    "score": "cap * tanh(score / cap) + slope * (k_index - q_index) * Gain",
    "operands": {"cap": "scalar", "slope": "h:float32", "Gain": "bh"},
    "bias": "hk",
    "sinks": True,
    "lse": True,
}


def attention(**fields):
    return cg.Attention(**SIZES | fields)


def shapes_of(tensors):
    return {tensor.name: tensor.shape for tensor in tensors}


@pytest.mark.parametrize("varlen", [False, True])
@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
@pytest.mark.parametrize(("causal", "window"), [(False, None), ("top_left", None), ("bottom_right", 3)])
def test_the_reference_agrees_with_plain_loops(varlen, layout, causal, window):
    op, random = (
        attention(**EVERYTHING, varlen=varlen, layout=layout, causal=causal, window=window),
        np.random.default_rng(0),
    )
    x = {tensor.name: random.normal(size=tensor.shape) for tensor in op.inputs} | {"cap": 2.0}
    table, lengths = [[7, 2, 5], [-1, -1, -1], [7, -1, -1]], [9, 0, 2]  # Two sequences share a page.
    offsets = [0, 3, 4, 8] if varlen else [0, 4, 8, 12]
    x |= {"page_table": np.array(table), "lengths_kv": np.array(lengths), "offsets_q": np.array(offsets)}

    def by_token(array):
        return array.swapaxes(1, 2) if layout == "bhsd" and array.ndim == 4 else array

    k, v = by_token(x["k"]), by_token(x["v"])
    k[5, 1:] = v[5, 1:] = k[-1] = v[-1] = np.nan
    out, lse = op.reference(**x)
    q, out = (by_token(array).reshape(-1, 4, 8) for array in (x["q"], out))
    lse = lse.mT.reshape(-1, 4)
    for b, h in itertools.product(range(3), range(4)):
        for token in range(offsets[b], offsets[b + 1]):
            i = token - (offsets[b + 1] - lengths[b] if causal == "bottom_right" else offsets[b])
            total, sums = math.exp(x["sinks"][h]), np.zeros(8)
            for j in range(lengths[b]):
                if not causal or 0 <= i - j < (window or math.inf):
                    place = table[b][j // 4], j % 4, h // 2
                    score = q[token, h] @ k[place] * x["k_scale"] / math.sqrt(8)
                    score = 2 * math.tanh(score / 2) + x["slope"][h] * (j - i) * x["Gain"][b, h] + x["bias"][0, h, 0, j]
                    total, sums = total + math.exp(score), sums + math.exp(score) * v[place] * x["v_scale"]
            np.testing.assert_allclose([*out[token, h], lse[token, h]], [*sums / total, math.log(total)], atol=1e-12)
    assert np.isnan(out[offsets[-1] :]).all()


def test_halves_merged_by_their_lse_equal_the_whole_and_no_keys_give_minus_infinity():
    op, random = attention(score="3 * tanh(score / 3)", lse=True), np.random.default_rng(0)
    q, k, v = (random.normal(size=tensor.shape) for tensor in op.inputs)
    parts = (slice(None), slice(5), slice(5, None), slice(0))
    (out, lse), *halves, nothing = (op.reference(q=q, k=k[:, own], v=v[:, own]) for own in parts)
    np.testing.assert_allclose(np.logaddexp(halves[0][1], halves[1][1]), lse)
    np.testing.assert_allclose(sum(own * np.exp(logs - lse).mT[..., None] for own, logs in halves), out, atol=1e-12)
    assert not nothing[0].any() and np.isneginf(nothing[1]).all()


def test_parameters_come_in_the_documented_order():
    op = attention(**EVERYTHING, batch="1..8", pages="?", varlen=True)
    expected = (
        "q k v bias Gain k_scale lengths_kv offsets_q page_table sinks slope v_scale out lse batch pages total_q cap"
    )
    assert op.signature.parameters == expected.split()


def test_shapes_types_and_strides():
    op = attention(**EVERYTHING, pages=20, page_stride=128)
    tensors = {tensor.name: tensor for tensor in op.tensors}
    for name, dtype, shape in (
        ("k", "float8_e4m3", (20, 4, 2, 8)),
        ("k_scale", "float32", ()),
        ("page_table", "int32", (3, 3)),
        ("Gain", "float16", (3, 4)),
        ("sinks", "float32", (4,)),
        ("out", "float16", (3, 4, 4, 8)),
        ("lse", "float32", (3, 4, 4)),
    ):
        assert (tensors[name].dtype.name, tensors[name].shape) == (dtype, shape)
    assert tensors["k"].strides == tensors["v"].strides == (128, 16, 8, 1)
    assert shapes_of(attention(page_size=4, layout="bhsd").inputs)["v"] == (9, 2, 4, 8)


def test_a_packed_lse_follows_the_tokens_of_the_call():
    op = attention(page_size=4, varlen=True, lse=True)
    tensors, sizes = op.signature.at(shapes_of(op.inputs) | {"q": (7, 4, 8)}, {})
    assert (tensors[-1].shape, tensors[-1].strides, sizes) == ((4, 7), (7, 1), [7])


@pytest.mark.parametrize(("width", "given", "keys"), [(3, {}, 48), (7, {}, 100), (3, {"seq_kv": 33}, 33)])
def test_a_ranged_capacity_is_what_the_table_holds(width, given, keys):
    op = attention(seq_kv="1..100", page_size=16)
    tensors, sizes = op.signature.at(shapes_of(op.typical.inputs) | {"page_table": (3, width)}, given)
    assert sizes == [keys] and shapes_of(tensors)["page_table"] == (3, width)


def test_ranged_pages_are_read_from_the_pool_and_choose_no_kernel():
    op = attention(page_size=4, pages="blocks=2..50")
    assert not op.dims and op.size_parameters == ["blocks"]
    assert op.key == attention(page_size=4, pages="2..50").key != attention(page_size=4, pages=50).key
    assert op.signature.at(shapes_of(op.inputs) | {"k": (33, 4, 2, 8)}, {})[1] == [33]
    with pytest.raises(ValueError, match=r"^blocks: .*51"):
        op.signature.at(shapes_of(op.inputs) | {"k": (51, 4, 2, 8)}, {})


def test_the_key_of_a_description_without_them_is_as_released():
    expected = {"op": "attention", **SIZES, "head_dim_v": 8, "dtype": "float16", "scale": 8**-0.5, "causal": False}
    expected |= {"layout": "bshd", "ldq": 32, "ldk": 16, "ldv": 16, "varlen": False, "kv_lengths": False}
    assert attention().key == attention(kv_dtype="float16", sinks=False, lse=False, operands={}).key == expected


def test_keys_follow_what_is_computed_and_not_its_spelling():
    assert attention(page_size=4).key == attention(page_size=4, pages=9, kv_lengths=True).key
    assert (
        attention(page_size=4).key
        == attention(page_size=4, page_stride=attention(page_size=4).tensors[1].strides[0]).key
    )
    respelled = attention(score="score+slope*((k_index)-q_index)", operands={"slope": "h"}, dtype="float32")
    assert respelled.key == attention(**ALIBI, dtype="float32").key
    changes = [{}, {"page_size": 4}, {"page_size": 8}, {"page_size": 4, "page_stride": 128}, {"sinks": True}, ALIBI]
    changes += [{"lse": True}, {"kv_dtype": "float8_e4m3"}, {"score": "score / 2"}]
    assert len({str(attention(**own).key) for own in changes}) == len(changes)


def test_a_description_survives_being_stored():
    op = attention(**EVERYTHING, seq_kv="1..99", pages="blocks=1..50", name="layer")
    assert op == ops.from_dict(op.to_dict()) == pickle.loads(pickle.dumps(op)) == dataclasses.replace(op)


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        *(({"page_size": size}, "page_size") for size in (0, -16, 24, 1024, 1.5, True, "1..16")),
        *(({"page_size": 4, "pages": count}, "pages") for count in (-1, 2**31, 1.5, "9..2", "k=1..9", [3])),
        *(({"page_size": 4, "page_stride": stride}, "page_stride") for stride in (63, -64, 2**41, "wide")),
        *(({"kv_dtype": dtype}, "kv_dtype") for dtype in ("bfloat16", "int8", "float8_e5m2", 8)),
        *(({flag: value}, flag) for flag in ("sinks", "lse") for value in ("yes", 2)),
        *(({**ALIBI, "operands": {"slope": own}}, "operands") for own in ("hb", "q", "", "h:float64", 1)),
        ({"pages": 9}, "pages"),
        ({"page_stride": 64}, "page_stride"),
        ({"page_size": 4, "layout": "stacked", "seq_kv": 4}, "layout"),
        ({"kv_dtype": "float8_e4m3", "layout": "stacked", "seq_kv": 4}, "kv_dtype"),
        ({"page_size": 4, "seq_kv": 4, "causal": True}, "causal"),
        ({"page_size": 4, "pages": "?", "batch": "pages=1..8"}, "batch"),
        ({"page_size": 4, "pages": "slope=1..9", **ALIBI}, "pages"),
        ({"page_size": 4, "pages": "total_q=1..9", "varlen": True}, "pages"),
        ({"lse": True, "batch": "lse=1..8"}, "batch"),
        ({"score": ALIBI["score"]}, "score"),
        ({"operands": {"slope": "h"}}, "operands"),
        ({"score": "score", "operands": {"slope": "h"}}, "operands"),
        ({"score": "score", "operands": ["slope"]}, "operands"),
        *(({"score": f"score + {name}", "operands": {name: "h"}}, "score") for name in ("k", "sinks")),
        ({"score": "score + k_index", "operands": {"k_index": "h"}}, "operands"),
    ],
    ids=str,
)
def test_a_bad_field_is_named(fields, field):
    with pytest.raises(ValueError, match=f"^{field}: "):
        attention(**fields)


@pytest.mark.parametrize(
    "text",
    [
        "",
        7,
        "acc",
        "bias_relu",
        "tanh",
        "tanh(score, 1)",
        "score + 1e999",
        "score[0]",
        "score.real",
        "'*/ int x; /*'",
        "__import__('os').getcwd()",
        "score); return (0",
        "score\n#include <stdio.h>",
        "{{ 7 * 7 }}",
        "score\0",
        "(" * 2000 + "score" + ")" * 2000,
        "-" * 3000 + "score",
        "score" + " + 1" * 5000,
    ],
    ids=lambda text: repr(text)[:30],
)
def test_a_score_that_is_no_expression_is_refused(text):
    with pytest.raises(ValueError, match=r"^score: "):
        attention(score=text)


@pytest.mark.parametrize("name", ["int", "__half", "NULL", "échelle"])
def test_an_operand_that_c_cannot_name_is_refused(name):
    with pytest.raises(ValueError, match=r"^(score|operands): "):
        attention(score=f"score * {name}", operands={name: "h"})


SERVER = {"seq_q": 1, "heads": 32, "kv_heads": 8, "head_dim": 128, "page_size": 16}


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_every_interval_of_a_long_cache_can_fill_the_card_with_one_sequence(arch):
    intervals = cg.candidates(cg.Attention(batch="1..64", seq_kv="1..131072", **SERVER), arch)[0]
    long = [config for (batch, keys), config in intervals if batch > 1 and keys > 4096]
    assert long and all(config.balanced and config.splits >= 200 for config in long)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_the_workspace_of_a_cache_does_not_grow_with_its_capacity(arch):
    config = cg.candidates(small := cg.Attention(batch=64, seq_kv=4096, **SERVER), arch)[0]
    large = cg.Attention(batch=1024, seq_kv=2**20, **SERVER)
    assert 0 < cg.emit(small, arch, config=config).workspace_size == cg.emit(large, arch, config=config).workspace_size


@pytest.mark.parametrize("seed", range(5))
def test_a_cache_is_also_timed_with_its_lengths_evened(seed):
    op, random = cg.Attention(batch=64, seq_kv=131072, pages="?", **SERVER), np.random.default_rng(seed)
    drawn = op.sample_indices(random)
    even = op.evened_indices(drawn, random)
    assert drawn["lengths_kv"].max() == 131072
    assert set(even["lengths_kv"]) == {drawn["lengths_kv"].sum() // 64}
    assert {name: (own.shape, own.dtype) for name, own in even.items()} == {
        name: (own.shape, own.dtype) for name, own in drawn.items()
    }
    used = even["page_table"][:, : math.ceil(even["lengths_kv"][0] / 16)]
    assert len(np.unique(used)) == used.size == (even["page_table"] >= 0).sum()
    assert used.min() >= 0 and used.max() < op.sizes["pages"]
