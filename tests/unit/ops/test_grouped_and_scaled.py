"""Descriptions of grouped and block-scaled products, and the kernels for those and for 4-bit weights."""

import dataclasses
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cutlass_gen as cg
from cutlass_gen import ops

SCALED = {"dtype": "float8_e4m3", "scaling": "block"}
GROUPED = {"groups": 4, "m": 9, "n": 8, "k": 16}


def test_each_run_of_rows_meets_its_own_weights_and_bias():
    op, random = cg.GemmGrouped(**GROUPED, epilogue="acc + bias + residual"), np.random.default_rng(0)
    given = {tensor.name: random.normal(size=tensor.shape) for tensor in op.inputs} | {"offsets": [1, 3, 3, 4, 7]}
    expected = np.full((9, 8), np.nan)
    for row, group in {1: 0, 2: 0, 3: 2, 4: 3, 5: 3, 6: 3}.items():
        expected[row] = given["b"][group] @ given["a"][row] + given["bias"][group] + given["residual"][row]
    np.testing.assert_allclose(op.reference(**given), expected)


def test_gathered_rows_are_read_as_take_reads_them():
    op = cg.GemmGrouped(groups=1, m=5, n=8, k=8, gather=True)
    a = np.arange(24.0).reshape(3, 8)
    found = op.reference(a=a, b=np.eye(8)[None], offsets=[0, 5], a_index=[2, -3, 3, -4, 2])
    np.testing.assert_array_equal(found, [a[2], a[0], 0 * a[0], 0 * a[0], a[2]])
    assert op.signature.parameters == ["a", "b", "a_index", "offsets", "out", "a_rows"]


@pytest.mark.parametrize("gated", [False, True])
def test_scales_multiply_blocks_of_128(gated):
    op = cg.Gemm(m=2, n=200, k=300, gated=gated, epilogue="gate - up" if gated else "acc", **SCALED)
    given = {tensor.name: np.random.default_rng(0).normal(size=tensor.shape) for tensor in op.inputs}
    assert (given["a_scale"].shape, given["b_scale"].shape) == ((2, 3), (4 if gated else 2, 3))
    rows, k = np.arange(len(given["b"]))[:, None], np.arange(300)
    sums = (given["a"] * given["a_scale"][:, k // 128]) @ (given["b"] * given["b_scale"][rows // 128, k // 128]).T
    np.testing.assert_allclose(op.reference(**given), sums[:, :200] - sums[:, 200:] if gated else sums)


def test_bias_and_scales_gain_an_axis_of_groups():
    op = cg.GemmGrouped(groups=5, m="0..99", n=576, k=320, epilogue="bias", operands={"bias": "gn:float32"}, **SCALED)
    assert op.signature.parameters == ["a", "b", "a_scale", "b_scale", "bias", "offsets", "out", "m"]
    assert [tensor.shape for tensor in op.at([7]).inputs] == [
        (7, 320),
        (5, 576, 320),
        (7, 3),
        (5, 5, 3),
        (5, 576),
        (6,),
    ]
    assert ops.from_dict(json.loads(json.dumps(op.to_dict()))) == op


def test_it_is_timed_on_uneven_groups_and_counts_only_the_weights_that_those_use():
    op = cg.GemmGrouped(groups=128, m=32768, n=64, k=64)
    counts = np.diff(op.sample_indices(np.random.default_rng(3))["offsets"])
    assert counts.sum() == 32768 and counts.max() > 2 * 256 > 4 * counts.min()
    few = dataclasses.replace(op, m=8)
    used = np.count_nonzero(np.diff(few.sample_indices(np.random.default_rng(0))["offsets"]))
    assert (few.bytes_moved, few.flops) == (2 * 64 * (16 + 64 * used) + 4 * 129, 2 * 8 * 64 * 64)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"groups": 0}, "groups: "),
        ({"groups": "1..4"}, "groups: "),
        ({"k": "16..32"}, "k: with groups it must be a number"),
        ({"m": 2**28 + 1}, "m: "),
        ({"dtype": "float32"}, "dtype: "),
        ({"transpose_a": True}, "transpose_a: "),
        ({"gather": "yes"}, "gather: "),
        ({"epilogue": "acc * x", "operands": {"x": "gm"}}, "operands: x has both g and m"),
        ({"epilogue": "acc * offsets", "operands": {"offsets": "m"}}, "epilogue: 'offsets' is taken"),
        ({"gather": True, "m": "a_rows=1..9"}, "m: 'a_rows' is already a parameter"),
        ({"scaling": "block"}, "scaling: applies to float8_e4m3"),
        (SCALED | {"scaling": "row"}, "scaling: "),
        (SCALED | {"math": "fast"}, "math: "),
    ],
)
def test_bad_fields_are_named(change, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        cg.GemmGrouped(**GROUPED | change)


@pytest.mark.parametrize(
    ("op", "arch", "backend", "message"),
    [
        (cg.GemmGrouped(**GROUPED), "sm_90a", "classic", "classic takes no groups.* Use direct"),
        (cg.GemmGrouped(**GROUPED), "sm_75", None, "cannot run gemm_grouped on sm_75"),
        (cg.GemmGrouped(**GROUPED | {"k": 20}), "sm_90a", None, "multiples of 16 bytes"),
        (cg.Gemm(m=8, n=8, k=128, **SCALED), "sm_89", None, "block scales only with WGMMA"),
    ],
)
def test_what_no_kernel_takes_is_refused_with_the_reason(op, arch, backend, message):
    with pytest.raises(ValueError, match=message):
        cg.emit(op, arch, backend)


def test_a_configuration_of_another_kind_of_product_is_refused():
    sizes = {"m": 64, "n": 256, "k": 512}
    kinds = cg.Gemm(**sizes), cg.Gemm(**sizes, b_dtype="int4"), cg.GemmGrouped(groups=2, **sizes)
    for op, other in ((op, other) for op in kinds for other in kinds if op != other):
        for config in {config.form: config for config in cg.candidates(other, "sm_90a", "direct")}.values():
            with pytest.raises(ValueError, match=r"^config: cannot run"):
                cg.emit(op, "sm_90a", config=config)


@settings(max_examples=40)
@given(st.data())
def test_any_aligned_product_has_a_kernel_for_every_size(data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    fields = draw(
        {"b_dtype": "int4", "group_size": 32},
        {"b_dtype": "int4", "group_size": 32, "groups": 7},
        SCALED,
        {"groups": 300},
        SCALED | {"groups": 2, "gather": True},
        {"groups": 1, "gather": True},
    )
    is_scaled = "scaling" in fields
    n = draw(8, 200, 4096) if is_scaled and "groups" in fields else draw(1, 8, 77, 200, 4096)
    fields = fields | {
        "m": draw(1, 33, 5000, "0..300", "?"),
        "n": n,
        "k": draw(32, 96, 4096),
        "gated": draw(False, True),
    }
    op = (cg.GemmGrouped if "groups" in fields else cg.Gemm)(**fields, out_dtype=draw(None, "float32"))
    assert f"int {op.name}(" in cg.emit(op, draw("sm_90a", "sm_90a" if is_scaled else "sm_86")).header


@pytest.mark.parametrize("sizes", [{"m": 0, "n": 64}, {"m": 8, "n": 0}])
@pytest.mark.parametrize("fields", [{"groups": 3}, {"b_dtype": "int4"}, SCALED])
def test_an_empty_output_launches_nothing(sizes, fields):
    op = (cg.GemmGrouped if "groups" in fields else cg.Gemm)(k=128, **sizes, **fields)
    code = "".join(cg.emit(op, "sm_90a").files.values())
    assert "return _cg::kSuccess;  // The output is empty." in code


def test_workloads_take_the_new_fields_as_people_type_them(tmp_path):
    rows = [
        "Name;Groups;M;N;K;DType;B dtype;Group size;Zero points;Scaling;Gather",
        "up;8;1..4096;64;256;BF16;;;;;yes",
        "q;;1;64;256;fp16;I4;64;TRUE;;",
        "s;;4;64;256;fp8;e4m3;;;Block;",
    ]
    (tmp_path / "layers.csv").write_text("\n".join(rows))
    sizes = {"n": 64, "k": 256}
    assert cg.read_workload(tmp_path / "layers.csv") == [
        cg.GemmGrouped(name="up", groups=8, m="1..4096", dtype="bfloat16", gather=True, **sizes),
        cg.Gemm(name="q", m=1, b_dtype="int4", group_size=64, zero_points=True, **sizes),
        cg.Gemm(name="s", m=4, **SCALED, **sizes),
    ]
