"""Descriptions of gated products."""

import dataclasses
import json
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cutlass_gen as cg
from cutlass_gen import ops
from cutlass_gen.core.target import parse_arch
from cutlass_gen.workload import parse_inline

FIELDS = {"m": 5, "n": 200, "k": 64, "gated": True}
SIZES = st.fixed_dictionaries({"m": st.integers(1, 40), "n": st.integers(1, 40), "k": st.integers(0, 40)})


@settings(max_examples=30)
@given(SIZES, st.booleans(), st.booleans())
def test_the_reference_is_two_products(sizes, transpose_a, transpose_b):
    op = cg.GemmBatched(batch=2, **sizes, transpose_a=transpose_a, transpose_b=transpose_b, gated=True)
    random = np.random.default_rng(0)
    x, w1, w3 = (random.normal(size=(2, rows, op.k)) for rows in (op.m, op.n, op.n))
    a, b = x.mT if transpose_a else x, np.concatenate([w1, w3], 1)
    b = b if transpose_b else b.mT
    assert [tensor.shape for tensor in op.tensors] == [a.shape, b.shape, (2, op.m, op.n)]
    gate = x @ w1.mT
    np.testing.assert_allclose(op.reference(a=a, b=b), gate / (1 + np.exp(-gate)) * (x @ w3.mT), atol=1e-12)


def test_integers_stay_exact():
    op = cg.Gemm(m=1, n=1, k=1, dtype="int8", gated=True, epilogue="gate * 100000 - up")
    assert op.fused.is_integer and op.reference(a=[[3]], b=[[5], [7]]) == [[1499979]]


def test_it_counts_both_halves_and_has_a_key_of_its_own():
    op, plain = cg.Gemm(**FIELDS), cg.Gemm(m=5, n=400, k=64)
    assert op.flops == plain.flops and op.key["gated"] and "gated" not in plain.key
    assert ops.from_dict(json.loads(json.dumps(op.to_dict()))) == pickle.loads(pickle.dumps(op)) == op
    assert op == cg.Gemm(**FIELDS, epilogue="silu(gate) * up")


def test_without_it_gate_and_up_are_ordinary_operands():
    op = cg.Gemm(m=5, n=8, k=8, epilogue="acc * gate + up", operands={"gate": "n", "up": "m"})
    assert [tensor.name for tensor in op.tensors] == ["a", "b", "gate", "up", "out"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"epilogue": "acc"}, "epilogue: 'acc' reads acc, but a gated product has gate and up"),
        ({"epilogue": "bias_relu"}, r"epilogue: 'relu\(acc \+ bias\)' reads acc"),
        ({"epilogue": "gate * down"}, "epilogue: 'down' is not gate, up, bias"),
        ({"operands": {"up": "n"}}, "operands: 'up' is supplied by the kernel"),
        ({"gated": 1}, "gated: expected true or false"),
        ({"gated": False, "epilogue": "gate * up"}, "epilogue: 'gate' is not acc.*gated=True"),
        ({"n": 2**30}, "n: must be from 0 to 1073741311"),
        ({"transpose_b": False, "ldb": 399}, "ldb: must be from 400"),
        ({"transpose_b": False, "ldb": 400, "n": "?"}, "ldb: a fixed stride needs a bound on n"),
    ],
)
def test_bad_fields_are_named(change, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        cg.Gemm(**FIELDS | change)


def test_collective_refuses_it_by_name():
    with pytest.raises(ValueError, match=r"^backend: .*collective does not take gated=True"):
        cg.emit(cg.Gemm(**FIELDS), "sm_90a", "collective")


@settings(max_examples=30)
@given(SIZES, st.sampled_from(["float16", "float32", "int8"]), st.sampled_from([75, 80, 86, 89, 90, 100]))
def test_no_classic_access_straddles_the_halves(sizes, dtype, arch):
    op = cg.Gemm(**sizes, dtype=dtype, transpose_b=False, ldb=96, gated=True)
    assert all(op.n % config.align_b == 0 for config in cg.candidates(op, arch, "classic"))


def test_classic_needs_a_workspace_only_to_split_k():
    op, arch = cg.Gemm(**FIELDS | {"k": 4096}), parse_arch(80)
    needs = {config.splits: config.plan(op, arch).workspace_size for config in cg.candidates(op, 80)}
    assert (needs[1], needs[4]) == (0, 4 * 5 * 400 * 4)


def test_every_size_may_be_open():
    op = cg.Gemm(m="?", n="?", k="?", transpose_b=False, gated=True)
    assert "n: from 0 to 1073741311" in cg.emit(op, "sm_80").header
    assert op.signature.at({"a": (3, 7), "b": (7, 10)}, {})[1] == [3, 5, 7]


def test_in_workloads(tmp_path):
    op = cg.Gemm(**FIELDS)
    assert parse_inline(["gemm", "m=5", "n=200", "k=64", "gated=true"]) == op
    (tmp_path / "w.csv").write_text("m,n,k,epilogue,Gated\n5,200,64,,yes\n5,200,64,GELU(Gate) * Up,1\n5,200,64,,\n")
    expected = [op, dataclasses.replace(op, epilogue="gelu(gate) * up"), cg.Gemm(m=5, n=200, k=64)]
    assert [own.key for own in cg.read_workload(tmp_path / "w.csv")] == [own.key for own in expected]
