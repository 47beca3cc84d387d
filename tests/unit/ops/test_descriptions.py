import dataclasses
import itertools
import json
import pickle

import numpy as np
import pytest

import cutlass_gen as cg
from cutlass_gen import ops
from tests.support import all_examples

SIZES = {"m": 4, "n": 6, "k": 8}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"m": -1}, "m: must be from 0"),
        ({"n": 2**31}, "n: must be from 0 to 2147483647"),
        ({"k": 1.5}, "k: expected a whole number"),
        ({"m": True}, "m: expected a whole number"),
        ({"dtype": "flaot16"}, "dtype: .* Did you mean 'float16'"),
        ({"out_dtype": "int32"}, "out_dtype: "),
        ({"math": "tf32"}, "math: .* float32 inputs"),
        ({"transpose_a": "no"}, "transpose_a: "),
        ({"lda": 7}, "lda: must be from 8"),
        ({"ldb": 5, "transpose_b": False}, "ldb: must be from 6"),
        ({"ldd": 2**61}, "out: .* 64-bit"),
        ({"name": "a b"}, "name: .* C identifier"),
        ({"name": "class"}, "name: .* reserved"),
        ({"name": "printf"}, "name: .* C library"),
        ({"dtype": "flaot16"}, "dtype: .* Did you mean 'float16'"),
        *(({"dtype": name}, r"dtype: .*float8_e4m3\.$") for name in ("int4", "uint8", "float64", "float8_e5m2")),
        ({"epilog": "acc"}, "field: .* Did you mean 'epilogue'"),
        ({"operands": ["scale"]}, "operands: expected names"),
        ({"operands": {"scale": "m"}}, "operands: 'scale' is not an operand"),
        ({"epilogue": "acc * scale"}, "epilogue: 'scale' .* declare its axes"),
        ({"epilogue": "acc * scale", "operands": {"scale": "bn"}}, "operands: scale is 'bn'"),
        ({"epilogue": "acc + out", "operands": {"out": "n"}}, "epilogue: 'out' is taken"),
        ({"dtype": "int8", "epilogue": "bias"}, "operands: with 8-bit inputs bias needs a type"),
    ],
)
def test_a_bad_field_is_named(fields, message):
    with pytest.raises(ValueError, match=f"^{message}") as raised:
        cg.Gemm(**SIZES | fields)
    assert isinstance(raised.value, cg.Error)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "batch: required"),
        ({"batch": 2, "broadcast": "out"}, "broadcast: "),
        ({"batch": 2, "broadcast": "a", "batch_stride_a": 32}, "batch_stride_a: a is broadcast"),
        ({"batch": 2, "batch_stride_d": 23}, "batch_stride_d: .* overlap"),
    ],
)
def test_a_bad_batch_is_named(fields, message):
    with pytest.raises(cg.Error, match=f"^{message}"):
        cg.GemmBatched(**SIZES | fields)


def test_arguments_are_keywords():
    with pytest.raises(cg.Error, match="keyword arguments only"):
        cg.Gemm(4, 6, 8)


def test_descriptions_are_frozen_values():
    operands = {"scale": "m"}
    op = cg.Gemm(**SIZES, epilogue="acc * scale", operands=operands)
    operands["scale"] = "n"
    assert op in {cg.Gemm(m=np.int64(4), n=6, k=8, epilogue="acc * scale", operands={"scale": "m"})}
    with pytest.raises(AttributeError):
        op.m = 5


@pytest.mark.parametrize("op", all_examples(), ids=lambda op: op.name)
def test_descriptions_survive_json_and_other_processes(op):
    assert ops.from_dict(json.loads(json.dumps(op.to_dict()))) == op == pickle.loads(pickle.dumps(op))


def test_output_types_default_by_input():
    found = {dtype: cg.Gemm(**SIZES, dtype=dtype).out_dtype for dtype in ("bfloat16", "float32", "int8")}
    assert found == {"bfloat16": "bfloat16", "float32": "float32", "int8": "int32"}


def test_operands_have_the_documented_shapes_and_strides():
    op = cg.GemmBatched(
        **SIZES,
        batch=3,
        broadcast="b",
        ldd=10,
        epilogue="acc * gate + bias + residual + row * one",
        operands={"gate": "bn", "row": "m:float32", "one": ":float32"},
    )
    assert [(t.name, t.dtype.name, t.shape, t.strides) for t in op.tensors] == [
        ("a", "float16", (3, 4, 8), (32, 8, 1)),
        ("b", "float16", (6, 8), (8, 1)),
        ("bias", "float16", (6,), (1,)),
        ("gate", "float16", (3, 6), (6, 1)),
        ("one", "float32", (), ()),
        ("residual", "float16", (3, 4, 6), (40, 10, 1)),
        ("row", "float32", (4,), (1,)),
        ("out", "float16", (3, 4, 6), (40, 10, 1)),
    ]


@pytest.mark.parametrize(("transpose_a", "transpose_b"), list(itertools.product((False, True), repeat=2)))
def test_the_reference_agrees_with_plain_loops(transpose_a, transpose_b):
    op = cg.GemmBatched(
        batch=3,
        m=3,
        n=3,
        k=3,
        transpose_a=transpose_a,
        transpose_b=transpose_b,
        epilogue="alpha * acc * row + bias - gate",
        operands={"row": "m", "gate": "bn"},
    )
    random = np.random.default_rng(0)
    a, b, bias, gate, row = (random.normal(size=tensor.shape) for tensor in op.inputs)
    found = op.reference(a=a, b=b, bias=bias, gate=gate, row=row, alpha=0.5)
    for s, i, j in np.ndindex(3, 3, 3):
        left, right = a[s, :, i] if transpose_a else a[s, i], b[s, j] if transpose_b else b[s, :, j]
        total = sum(x * y for x, y in zip(left, right, strict=True))
        assert found[s, i, j] == pytest.approx(0.5 * total * row[i] + bias[j] - gate[s, j])


def test_a_new_field_changes_no_key_while_it_has_its_default():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Later(cg.Gemm):
        gated: bool = False

    sizes = {"m": 8, "n": 16, "k": 32}
    assert Later(**sizes).key == cg.Gemm(**sizes).key != Later(**sizes, gated=True).key
