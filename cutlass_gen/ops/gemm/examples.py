"""Awkward GEMMs: ragged sizes, every layout and type, and every kind of operand."""

import itertools

from cutlass_gen.ops.gemm.description import Gemm, GemmBatched
from cutlass_gen.ops.gemm.grouped_description import GemmGrouped
from cutlass_gen.ops.operation import Operation


def examples() -> list[Operation]:
    layouts = itertools.product((False, True), repeat=2)
    scales = {"rows": "m:float32", "columns": "n:float32"}
    return [
        *(Gemm(m=200, n=328, k=136, dtype="bfloat16", transpose_a=a, transpose_b=b) for a, b in layouts),
        Gemm(m=70, n=50, k=99, lda=104, ldb=104, ldd=56, epilogue="bias"),
        Gemm(m=1, n=105, k=107, epilogue="bias_relu"),
        Gemm(m=77, n=51, k=264, out_dtype="float32", epilogue="alpha * acc + beta * residual"),
        Gemm(m=130, n=72, k=40, lda=48, ldb=64, ldd=80, out_dtype="float32", epilogue="gelu(acc + bias) - residual"),
        GemmBatched(
            batch=3,
            m=70,
            n=88,
            k=520,
            broadcast="b",
            ldd=264,
            batch_stride_d=88,
            epilogue="clamp(silu(acc) * gate + shift, -2, 2.5) / (1 + abs(row)) + tanh(one * each) + table * gain",
            operands={
                "gate": "bn:float32",
                "shift": "bm",
                "row": "m:int8",
                "one": ":float32",
                "each": "b",
                "table": "mn:bfloat16",
                "gain": "scalar",
            },
        ),
        Gemm(m=65, n=33, k=99, dtype="float32", epilogue="sigmoid(acc) + exp(min(acc, 1))"),
        Gemm(m=100, n=60, k=300, dtype="float32", math="tf32", transpose_b=False, epilogue="gelu_tanh(acc)"),
        Gemm(m=100, n=61, k=301, dtype="float32", math="3xtf32", transpose_a=True, out_dtype="float16"),
        Gemm(m=50, n=48, k=1056, dtype="int8", epilogue="max(acc + bias, -9)", operands={"bias": "n:int32"}),
        Gemm(
            m=50,
            n=47,
            k=107,
            dtype="int8",
            out_dtype="int8",
            epilogue="acc * scale / 64",
            operands={"scale": "n:float32"},
        ),
        Gemm(m=33, n=70, k=90, dtype="int8", transpose_b=False, out_dtype="bfloat16"),
        Gemm(m=70, n=136, k=1200, dtype="float8_e4m3", epilogue="acc * rows * columns", operands=scales),
        Gemm(
            m=72, n=64, k=64, epilogue="where(bias > 0 and not residual <= 0, acc, rsqrt(1 + acc * acc)) + (bias != 0)"
        ),
        Gemm(m=9, n=24, k=0, epilogue="bias"),
        Gemm(m=70, n=200, k=520, gated=True),
        GemmBatched(
            batch=2,
            m=33,
            n=44,
            k=72,
            dtype="bfloat16",
            transpose_b=False,
            gated=True,
            epilogue="gelu(gate + bias) * (up - row) + residual",
            operands={"row": "bm:float32"},
        ),
        Gemm(m=50, n=47, k=272, dtype="int8", gated=True, epilogue="max(gate, 0) - 2 * up"),
        Gemm(m=3, n=200, k=416, b_dtype="int4", group_size=32, zero_points=True, epilogue="bias"),
        Gemm(m=150, n=72, k=640, dtype="bfloat16", b_dtype="int4", gated=True),
        Gemm(m=20, n=51, k=200, b_dtype="int4", group_size=200, out_dtype="float32"),
        Gemm(
            m=70, n=328, k=720, dtype="float8_e4m3", scaling="block", epilogue="acc * rows * columns", operands=scales
        ),
        GemmGrouped(groups=5, m=300, n=136, k=200, epilogue="relu(acc + bias) * row", operands={"row": "m:float32"}),
        GemmGrouped(groups=40, m=50, n=200, k=136, dtype="bfloat16", gated=True, gather=True),
        GemmGrouped(groups=3, m=400, n=200, k=272, dtype="float8_e4m3", scaling="block", gated=True),
    ]
