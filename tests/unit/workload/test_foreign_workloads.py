"""The files that cutlass_profiler and PyTorch's TunableOp write."""

import dataclasses

import numpy as np
import pytest

import cutlass_gen as cg
from tests.support import NO_GPU, run_cli

COMMON = {"Problem": 1, "Provider": "CUTLASS", "Operation": "one", "alpha": 1, "beta": 0, "op_class": "tensorop"}
GEMM = COMMON | {"OperationKind": "gemm", "gemm_kind": "universal", "m": 64, "n": 32, "k": 16, "batch_count": 1}
GEMM |= {"A": "f16:row", "B": "f16:column", "C": "f16:row", "D": "f16:row", "accum": "f32"}
CONV = COMMON | {"OperationKind": "conv2d", "conv_kind": "fprop", "n": 8, "h": 20, "w": 30, "c": 16, "k": 24}
CONV |= {"r": 3, "s": 5, "p": 10, "q": 30, "g": 1, "pad_h": 1, "pad_w": 2, "stride_h": 2, "stride_w": 1}
CONV |= {"dilation_h": 1, "dilation_w": 1, "Activation": "f16:nhwc", "Filter": "f16:nhwc", "Output": "f32:nhwc"}
CONV |= {"conv_mode": "cross"}


@pytest.fixture
def table(tmp_path):
    def write(*rows):
        lines = [",".join(rows[0]), *(",".join(str(row[column]) for column in rows[0]) for row in rows)]
        (tmp_path / "w.csv").write_text("\n".join(lines))
        return tmp_path / "w.csv"

    return write


def test_each_gemm_problem_once(table):
    other = {"A": "tf32:row", "B": "tf32:row", "C": "void:row", "D": "f32:column", "alpha": 2, "beta": 1}
    rows = GEMM, GEMM | {"Provider": "cuBLAS", "op_class": "simt"}, GEMM | other | {"batch_count": 3}
    plain, transposed = cg.read_workload(table(*rows))
    batched = {"batch": 3, "m": 32, "n": 64, "k": 16, "dtype": "float32", "math": "tf32", "transpose_a": True}
    assert plain == cg.Gemm(m=64, n=32, k=16)
    assert transposed.key == cg.GemmBatched(**batched, epilogue="alpha * acc + beta * residual").key
    # The same memory gives the column-major product.
    a, b = np.arange(3 * 64 * 16).reshape(3, 64, 16), np.arange(3 * 16 * 32).reshape(3, 16, 32)
    np.testing.assert_array_equal(transposed.reference(a=b, b=a, alpha=1, beta=0, residual=(a @ b).mT).mT, a @ b)


def test_the_residual_has_the_type_of_c(table):
    (op,) = cg.read_workload(table(GEMM | {"C": "f32:row", "beta": 1}))
    assert (op.out_dtype, op.operands) == ("float16", {"residual": "mn:float32"})


def test_a_convolution(table):
    sizes = {"batch": 8, "height": 20, "width": 30, "in_channels": 16, "out_channels": 24}
    expected = cg.Conv2d(**sizes, kernel=(3, 5), padding=(1, 2), stride=(2, 1), out_dtype="float32")
    assert cg.read_workload(table(CONV, CONV)) == [expected]
    assert cg.read_workload(table(CONV | {"g": 4})) == [dataclasses.replace(expected, groups=4)]


@pytest.mark.parametrize(
    ("row", "change", "message"),
    [
        (CONV, {"h": 224, "pad_h": 0, "p": 112}, "p: is 112, but equal padding on both sides gives 111"),
        (CONV, {"q": 29}, "q: is 29"),
        (CONV, {"g": 5}, "groups: 5 does not divide"),
        (CONV, {"conv_kind": "dgrad"}, "conv_kind: "),
        (CONV, {"conv_mode": "conv"}, "conv_mode: "),
        (CONV, {"Filter": "f16:c32rsk32"}, "filter: "),
        (GEMM, {"gemm_kind": "planar_complex"}, "gemm_kind: "),
        (GEMM, {"op_class": "sptensorop"}, "op_class: "),
        (GEMM, {"accum": "f64"}, "accum: "),
        (GEMM, {"C": "f16:column", "beta": 1}, "c: has another layout"),
        (GEMM, dict.fromkeys("ABCD", "cf32:row"), "dtype: 'cf32'"),
    ],
)
def test_a_row_that_is_another_problem_is_refused_or_skipped(table, row, change, message):
    path = table(row, row | change, row | change)
    with pytest.raises(ValueError, match=f"line 3: {message}.*\\nTo read its other 1 problem.*--skip-unsupported"):
        cg.read_workload(path)
    with pytest.warns(UserWarning, match=f"skipped .*line 3: {message}") as caught:
        assert cg.read_workload(path, skip_unsupported=True) == cg.read_workload(table(row))
    assert len(caught) == 1


def test_the_command_says_what_it_skipped_and_never_skips_a_users_mistake(table, tmp_path):
    done = run_cli("candidates", table(GEMM, GEMM | {"A": "cf32:row"}), "--limit=1", "--skip-unsupported", env=NO_GPU)
    assert done.returncode == 0 and "Warning: skipped" in done.stderr and "line 3" in done.stderr
    (tmp_path / "mine.csv").write_text("m,n,k\n8,8,8\n8,8,x")
    assert run_cli("candidates", tmp_path / "mine.csv", "--skip-unsupported").returncode == 2


def test_tunableop_results(tmp_path):
    (tmp_path / "tunableop_results0.csv").write_text(
        """Validator,PT_VERSION,2.11.0
        GemmTunableOp_Half_TN,tn_3072_512_768_ld_768_768_3072,Default,0.01
        GemmAndBiasTunableOp_BFloat16_TN,tn_64_32_16_ld_16_48_64,Default,0.01
        GemmStridedBatchedTunableOp_tf32_NN,nn_64_32_16_B_12_ld_64_16_64,Default,0.01
        Validator,PT_VERSION,2.2.0
        GemmTunableOp_float_NT,nt_64_32_16
        ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_BFloat16_TN,tn_64_32_16_ld_16_16_64_rw_1_bias_BFloat16,Default,1
        GemmTunableOp_c10::complex<float>_NN,nn_8_8_8_ld_8_8_8,Default,0.01"""
    )
    sizes, scales = {"m": 32, "n": 64, "k": 16}, {"scale_a": "m:float32", "scale_b": "n:float32", "bias": "n:bfloat16"}
    with pytest.warns(UserWarning, match="line 8: dtype: 'c10::complex<float>'"):
        assert cg.read_workload(tmp_path / "tunableop_results0.csv", skip_unsupported=True) == [
            cg.Gemm(m=512, n=3072, k=768),
            cg.Gemm(**sizes, dtype="bfloat16", lda=48, epilogue="acc + bias"),
            cg.GemmBatched(batch=12, **sizes, dtype="float32", math="tf32", transpose_b=False),
            cg.Gemm(**sizes, dtype="float32", transpose_a=True, transpose_b=False),
            cg.Gemm(**sizes, dtype="float8_e4m3", epilogue="acc * scale_a * scale_b + bias", operands=scales),
        ]


@pytest.mark.parametrize(("first", "second"), ["nn", "nt", "tn", "tt"])
def test_a_tunableop_row_computes_the_blas_product_on_the_same_memory(tmp_path, first, second):
    a, b = np.arange(2 * 5).reshape(2, 5), np.arange(5 * 3).reshape(5, 3)
    memory = [(x if layout == "n" else x.T).ravel("F") for x, layout in ((a, first), (b, second))]
    (tmp_path / "w.csv").write_text(f"GemmTunableOp_Half_{first}{second},{first}{second}_2_3_5")
    (op,) = cg.read_workload(tmp_path / "w.csv")
    found = op.reference(a=memory[1].reshape(op.tensors[0].shape), b=memory[0].reshape(op.tensors[1].shape))
    np.testing.assert_array_equal(found.ravel(), (a @ b).ravel("F"))
