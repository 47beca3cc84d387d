"""4-bit weights: their layout, their description, and the checkpoints that they come from."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

import cutlass_gen as cg
from cutlass_gen import ops

CHECKPOINTS = load_file(Path(__file__).parents[2] / "fixtures/int4_checkpoints.safetensors")
LAYERS = sorted({name.rpartition("/")[0] for name in CHECKPOINTS})


def layer(name):
    return {key.rpartition("/")[2]: own for key, own in CHECKPOINTS.items() if key.startswith(f"{name}/")}


def convert(name, **changes):
    tensors = {key: own for key, own in layer(name).items() if key != "expected"}
    return getattr(cg, f"from_{name.partition('/')[0]}")(**tensors | changes)


def weights_of(converted):
    op = cg.Gemm(m=converted.k, **converted.fields)
    return op.reference(a=np.eye(op.k), **converted.tensors).T


def test_the_layout_is_the_documented_one():
    for k in range(64):
        values = np.zeros((1, 64), np.uint8)
        values[0, k] = 13
        words = np.zeros(8, np.uint32)
        words[k // 32 * 4 + k % 8 // 2] = 13 << 16 * (k % 2) + 4 * (k % 32 // 8)
        assert cg.pack_int4(values).view("<u4").tolist() == [words.tolist()]


@given(st.integers(0, 2**32), st.integers(1, 9), st.integers(1, 200), st.booleans())
def test_the_reference_multiplies_by_value_less_zero_times_scale(seed, n, k, zero_points):
    random = np.random.default_rng(seed)
    group_size = next((size for size in (128, 64, 32) if k % size == 0), k)
    values, a = random.integers(16, size=(n, k), dtype=np.uint8), random.normal(size=(3, k))
    scales, zeros = random.normal(size=(2, k // group_size, n))
    op = cg.Gemm(m=3, n=n, k=k, b_dtype="int4", group_size=group_size, zero_points=zero_points)
    weights = [
        [
            (int(values[j, i]) - (zeros[i // group_size, j] if zero_points else 8)) * scales[i // group_size, j]
            for j in range(n)
        ]
        for i in range(k)
    ]
    packed = cg.pack_int4(values)
    assert (packed.dtype, packed.shape, packed.flags.c_contiguous) == (np.uint8, op.inputs[1].shape, True)
    np.testing.assert_allclose(op.reference(a=a, b=packed, b_scale=scales, b_zero=zeros), a @ weights, atol=1e-9)


def test_rows_are_packed_one_by_one():
    values = np.random.default_rng(0).integers(16, size=(3, 10, 96))
    np.testing.assert_array_equal(cg.pack_int4(values)[1, 4:7], cg.pack_int4(np.asfortranarray(values[1, 4:7])))


@pytest.mark.parametrize("values", [[[16]], [[-1]], [[0.5]], [1, 2], "text"])
def test_values_that_4_bits_cannot_hold_are_refused(values):
    with pytest.raises(ValueError, match=r"^values: "):
        cg.pack_int4(values)


def test_parameters_follow_the_rule_and_survive_json():
    op = cg.Gemm(m="1..9", n=24, k=256, b_dtype="int4", zero_points=True, gated=True, epilogue="gate * up + bias")
    assert op.signature.parameters == ["a", "b", "b_scale", "b_zero", "bias", "out", "m"]
    assert [tensor.shape for tensor in op.inputs[1:]] == [(48, 128), (2, 48), (2, 48), (24,)]
    assert ops.from_dict(op.to_dict()) == op


def test_new_fields_at_their_defaults_change_no_key():
    plain = cg.Gemm(m=8, n=8, k=8, b_dtype="float16", group_size=128, zero_points=False, scaling=None)
    assert not plain.key.keys() & {"b_dtype", "group_size", "zero_points", "scaling"}
    assert cg.Gemm(m=8, n=8, k=8, epilogue="acc * b_scale", operands={"b_scale": "n"}).inputs[2].shape == (8,)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"b_dtype": "int2"}, "b_dtype: "),
        ({"dtype": "float32"}, "b_dtype: int4 needs a dtype"),
        ({"group_size": 16}, "group_size: expected 32, 64, 128 or k"),
        ({"k": 192}, "group_size: 128 does not divide k"),
        ({"k": 0}, "k: "),
        ({"n": "8..64"}, "n: with b_dtype='int4' it must be a number"),
        ({"transpose_b": False}, "transpose_b: "),
        ({"b_dtype": None, "zero_points": True}, "zero_points: needs b_dtype"),
        ({"b_dtype": None, "group_size": 64}, "group_size: needs b_dtype"),
        ({"epilogue": "acc * b_scale", "operands": {"b_scale": "n"}}, "epilogue: 'b_scale' is taken"),
    ],
)
def test_bad_fields_are_named(change, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        cg.Gemm(**{"m": 4, "n": 16, "k": 256, "b_dtype": "int4"} | change)


@pytest.mark.parametrize("name", LAYERS)
def test_a_checkpoint_gives_the_weights_that_its_own_code_reads(name):
    np.testing.assert_array_equal(weights_of(convert(name)), layer(name)["expected"])


def test_only_the_first_format_of_gptq_stores_zero_points_less_one():
    first, second = (convert("gptq/32", checkpoint_format=own).b_zero for own in ("gptq", "gptq_v2"))
    np.testing.assert_array_equal(first, second + 1)
    assert (convert("gptq/32", qzeros=np.full((8, 4), -1, np.int32)).b_zero == 0).all()
    assert convert("gptq/32", qzeros=np.full((8, 4), 0x77777777, np.int32)).b_zero is None


def test_long_groups_repeat_their_scales_and_types_convert():
    tensors = layer("awq/128")
    halves = {"qweight": np.tile(tensors["qweight"], (2, 1)), "dtype": "bfloat16"}
    converted = convert("awq/128", **halves)
    assert (converted.fields["group_size"], converted.b_scale.dtype) == (128, ml_dtypes.bfloat16)
    np.testing.assert_array_equal(converted.b_scale, tensors["scales"][[0, 0, 1, 1]].astype(ml_dtypes.bfloat16))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gptq/32", {"g_idx": np.arange(256) % 8}, "g_idx: reordered groups"),
        ("compressed_tensors/64", {"weight_g_idx": np.arange(256)[::-1] // 64}, "weight_g_idx: reordered groups"),
        ("gptq/32", {"qzeros": np.zeros((8, 8), np.int32)}, "qzeros: .* Only 4 bits"),
        ("gptq/32", {"checkpoint_format": "marlin"}, "checkpoint_format: "),
        ("awq/128", {"qweight": layer("gptq/32")["qweight"]}, "qweight: expected int32 of shape"),
        (
            "awq/128",
            {"scales": np.ones((16, 32), np.float16), "qzeros": np.ones((16, 4), np.int32)},
            "scales: 16 groups",
        ),
        ("awq/128", {"scales": np.ones((2, 32), np.float32)}, "dtype: scales is float32"),
        ("awq/128", {"scales": np.full((2, 32), 1e6, np.float32), "dtype": "float16"}, "scales: not all are finite"),
        ("compressed_tensors/64", {"weight_shape": [32, 128]}, "weight_packed: .* Only 4 bits"),
        ("compressed_tensors/64", {"weight_shape": [256, 32]}, "weight_shape: "),
    ],
)
def test_what_is_not_supported_is_refused_by_name(name, changes, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        convert(name, **changes)
