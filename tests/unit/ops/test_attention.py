import dataclasses
import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cutlass_gen as cg
from cutlass_gen.core.target import parse_arch
from cutlass_gen.ops.config_parsing import legal_config
from cutlass_gen.workload import parse_inline

SIZES = {"batch": 2, "seq_q": 5, "seq_kv": 7, "heads": 4, "head_dim": 8}
corners = st.sampled_from([False, "top_left", "bottom_right"])


def layout_of(op):
    return [(tensor.name, tensor.shape, tensor.strides) for tensor in op.tensors]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"kv_heads": 3}, "kv_heads: 3 does not divide"),
        ({"head_dim": 513}, "head_dim: must be from 1 to 512"),
        ({"heads": 0}, "heads: "),
        ({"dtype": "int8"}, "dtype: "),
        ({"scale": math.nan}, "scale: expected a finite number"),
        ({"scale": 10**400}, "scale: expected a finite number"),
        ({"causal": True}, "causal: .* which corner"),
        ({"causal": True, "seq_kv": 5, "kv_lengths": True}, "causal: .* which corner"),
        ({"causal": "top"}, "causal: "),
        ({"window": 4}, "window: needs causal"),
        ({"window": 0, "causal": "top_left"}, "window: must be from 1"),
        ({"bias": "kq"}, "bias: "),
        ({"bias": True}, "bias: "),
        ({"layout": "stacked"}, "seq_kv: a stacked tensor"),
        ({"layout": "stacked", "seq_kv": 5, "ldk": 128}, "ldk: .* ldq"),
        ({"layout": "bhsd", "varlen": True}, "layout: with varlen"),
        ({"ldv": 31}, "ldv: must be from 32"),
    ],
)
def test_a_bad_field_is_named(fields, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        cg.Attention(**SIZES | fields)


def test_layouts():
    op = cg.Attention(**SIZES, kv_heads=2, head_dim_v=16, ldk=20, bias="bk")
    assert layout_of(op) == [
        ("q", (2, 5, 4, 8), (160, 32, 8, 1)),
        ("k", (2, 7, 2, 8), (140, 20, 8, 1)),
        ("v", (2, 7, 2, 16), (224, 32, 16, 1)),
        ("bias", (2, 1, 1, 7), (7, 7, 7, 1)),
        ("out", (2, 5, 4, 16), (320, 64, 16, 1)),
    ]
    assert layout_of(dataclasses.replace(op, layout="bhsd"))[1] == ("k", (2, 2, 7, 8), (280, 140, 20, 1))
    stacked = dataclasses.replace(op, layout="stacked", seq_kv=5, ldk=None, bias=None)
    assert layout_of(stacked) == [("qkv", (2, 5, 80), (400, 80, 1)), ("out", (2, 5, 4, 16), (320, 64, 16, 1))]


def test_parameters_come_in_the_documented_order():
    source = cg.emit(cg.Attention(**SIZES, bias="k", varlen=True, kv_lengths=True))
    expected = "q k v bias lengths_kv offsets_kv offsets_q out total_q total_kv workspace workspace_bytes stream"
    assert " ".join(source.arguments) == expected
    assert "void* out, int64_t total_q, int64_t total_kv," in source.header


def test_inline():
    words = ["attention", "batch=2", "seq_q=5", "heads=4", "head_dim=8", "scale=-1e-2", "causal=true"]
    assert parse_inline(words) == cg.Attention(**SIZES | {"seq_kv": 5}, scale=-0.01, causal="top_left")


@given(st.integers(1, 6), st.integers(0, 6), corners, st.none() | st.integers(1, 4))
def test_the_reference_and_the_count_of_operations_agree_with_plain_loops(seq_q, seq_kv, causal, window):
    window = window if causal else None
    sizes = SIZES | {"seq_q": seq_q, "seq_kv": seq_kv}
    op = cg.Attention(**sizes, kv_heads=2, causal=causal, window=window, bias="hqk", scale=-0.5)
    q, k, v, bias = (np.random.default_rng(i).normal(size=t.shape) for i, t in enumerate(op.inputs))
    found, pairs = op.reference(q=q, k=k, v=v, bias=bias), 0
    for b, i, h in np.ndindex(2, seq_q, 4):
        own = i + seq_kv - seq_q if causal == "bottom_right" else i
        seen = [j for j in range(seq_kv) if not causal or own - (window or 99) < j <= own]
        weights = {j: math.exp(-0.5 * q[b, i, h] @ k[b, j, h // 2] + bias[0, h, i, j]) for j in seen}
        expected = sum(weight / sum(weights.values()) * v[b, j, h // 2] for j, weight in weights.items())
        np.testing.assert_allclose(found[b, i, h], expected, atol=1e-12)
        assert list(op.visible_keys(i, i)) == seen
        pairs += len(seen)
    assert op.flops == pairs * 2 * (8 + 8)


@settings(max_examples=40)
@given(st.integers(0, 3000), st.integers(0, 3000), st.integers(1, 64), st.integers(1, 64), corners, st.data())
def test_every_attention_has_candidates_and_direct_takes_what_it_should(seq_q, seq_kv, eighths, group, causal, data):
    op = cg.Attention(
        batch=3,
        seq_q=seq_q,
        seq_kv=seq_kv,
        heads=group,
        kv_heads=1,
        head_dim=8 * eighths,
        causal=causal,
        bias=data.draw(st.sampled_from([None, "bhqk", "hk", "q"])),
        varlen=data.draw(st.booleans()),
    )
    arch = data.draw(st.sampled_from([75, 80, 86, 90, 90, 120]))
    configs = cg.candidates(op, arch)
    assert any(c.backend == "direct" for c in configs) == (arch >= 80 and eighths <= 32 and seq_q > 0)
    config = data.draw(st.sampled_from(configs))
    assert legal_config(op, parse_arch(arch), json.loads(json.dumps(config))) == config


@pytest.mark.parametrize(("heads", "kv_heads", "pack"), [(32, 32, 1), (71, 1, 36)])
def test_decoding_is_direct_with_any_group(heads, kv_heads, pack):
    op = cg.Attention(batch=32, seq_q=1, seq_kv=2048, heads=heads, kv_heads=kv_heads, head_dim=128, kv_lengths=True)
    assert cg.candidates(op, 90)[0].get("pack") == pack


def test_decoding_splits_the_keys_and_shares_them_within_a_group():
    best = cg.candidates(cg.Attention(batch=1, seq_q=1, seq_kv=32768, heads=32, kv_heads=8, head_dim=128), 90)[0]
    assert best.pack == 4 and best.splits > 8


@pytest.mark.parametrize(
    ("dtype", "width", "bytes_each"), [("float16", 256, 4), ("float16", 128, 0), ("float32", 256, 0)]
)
def test_wide_classic_heads_keep_float32_sums_in_the_workspace(dtype, width, bytes_each):
    op = cg.Attention(**SIZES | {"head_dim": width}, dtype=dtype)
    assert cg.emit(op, backend="classic").workspace_size == bytes_each * 2 * 5 * 4 * width


def test_no_workspace_grows_with_queries_times_keys():
    def largest(length):
        op = cg.Attention(batch=1, seq_q=length, heads=1, head_dim=256, kv_lengths=True)
        return max(config.plan(op, parse_arch(90)).workspace_size for config in cg.candidates(op, 90))

    assert 0 < largest(2**20) <= 16 * largest(2**16)
