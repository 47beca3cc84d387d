import dataclasses
import random
from functools import partial

import pytest

import cutlass_gen as cg
from cutlass_gen.core.sizes import round_up
from tests.gpu.harness import Library
from tests.gpu.sweep import assert_chain_needs_no_waits, compiling_sweeps, distinct_binaries, reschedule_product
from tests.support import build_each

SHAPES_PER_KIND = 50
ALL_OPERANDS = {"epilogue": "acc * row + bias + residual", "operands": {"row": "bm:float32", "bias": "bn"}}
DIRECT = {"tiled": 18, "swapped": 6, "split": 2}
FEW = {"tiled": 6, "swapped": 2, "split": 2}
SCALES = {"epilogue": "acc * rows * columns", "operands": {"rows": "m:float32", "columns": "n:float32"}}
GATED_OPERANDS = ALL_OPERANDS | {"epilogue": "gelu(gate + bias) * up * row + residual"}
KINDS = {
    "plain": ({"dtype": "bfloat16"}, {"tiled": 48, "swapped": 12, "split": 8, "classic": 3, "collective": 13}),
    "choice": (
        {"epilogue": "where(acc > bias or residual == 0, cos(acc), -1) + (acc < 0)"},
        {"tiled": 2, "swapped": 1},
    ),
    "gelu": ({"epilogue": "bias_gelu", "transpose_b": False}, DIRECT | {"classic": 3}),
    "float32_out": ({"out_dtype": "float32", "transpose_a": True, **ALL_OPERANDS}, DIRECT | {"collective": 1}),
    "operands": ({"transpose_a": True, "transpose_b": False, **ALL_OPERANDS}, DIRECT | {"classic": 3, "collective": 2}),
    "float32": ({"dtype": "float32", "transpose_a": True}, FEW | {"classic": 3}),
    "tf32": ({"dtype": "float32", "math": "tf32"}, FEW | {"classic": 3, "collective": 2}),
    "3xtf32": ({"dtype": "float32", "math": "3xtf32", "transpose_b": False}, FEW | {"classic": 2}),
    "int8": ({"dtype": "int8"}, FEW | {"classic": 3, "collective": 2}),
    "int8_out": ({"dtype": "int8", "out_dtype": "int8", "transpose_b": False, "epilogue": "acc / 64"}, FEW),
    "int8_scaled": ({"dtype": "int8", "out_dtype": "bfloat16", **SCALES}, FEW),
    "gated": ({"gated": True}, DIRECT),
    "gated_columns": ({"gated": True, "transpose_b": False, **GATED_OPERANDS}, FEW | {"tiled": 12}),
    "gated_operands": ({"gated": True, "dtype": "bfloat16", **GATED_OPERANDS}, FEW | {"tiled": 12}),
    "gated_float8": ({"gated": True, "dtype": "float8_e4m3", "epilogue": "gate - 2 * up"}, FEW),
    "gated_float32": ({"gated": True, "dtype": "float32"}, FEW),
    "float8": ({"dtype": "float8_e4m3", **SCALES}, DIRECT | {"collective": 2}),
    "float8_fast": ({"dtype": "float8_e4m3", "math": "fast", **SCALES}, DIRECT | {"collective": 2}),
}
UNALIGNED_KINDS = {
    "operands": (ALL_OPERANDS, FEW | {"tiled": 12}),
    "transposed": ({"dtype": "bfloat16", "out_dtype": "float32", "transpose_a": True, "transpose_b": False}, FEW),
    "gated": ({"gated": True, **GATED_OPERANDS}, FEW),
    "gated_columns": ({"gated": True, "dtype": "float32", "transpose_b": False}, FEW),
    "float32": ({"dtype": "float32"}, FEW),
    "tf32": ({"dtype": "float32", "math": "tf32", "transpose_a": True}, FEW),
    "int8": ({"dtype": "int8", "out_dtype": "int8", "epilogue": "acc / 64"}, FEW),
    "float8": ({"dtype": "float8_e4m3", "transpose_a": True, **SCALES}, FEW),
}


def ragged(fields, chance, row_multiple=16):
    """Sizes are often no multiple of anything; strides keep their alignment, so that the same binaries apply."""
    multiples = chance.choice(((16,), (1, 8, 8))) if row_multiple > 1 else (1,)

    def size(most):
        multiple = chance.choice(multiples)
        return multiple * chance.randint(1, min(most, chance.choice((40, 300, most, most))) // multiple)

    batch = chance.choice((1, 1, 2, 5, 150))
    most = 200 if batch > 5 else 3000
    op = cg.GemmBatched(batch=batch, m=size(most), n=size(most), k=size(chance.choice((1200, 1200, 4000))), **fields)
    padded = [round_up(matrix.shape[-1], row_multiple) + chance.choice((0, 0, 32)) for matrix in op.matrices]
    shared = chance.choice((None, None, "a", "b"))
    return dataclasses.replace(op, lda=padded[0], ldb=padded[1], ldd=padded[2], broadcast=shared)


def seeds(fields, less=0):
    return [
        cg.GemmBatched(batch=2, m=m - less, n=2048 - less, k=2048 - less, **fields) for m in (16, 48, 96, 416, 4096)
    ]


@pytest.fixture(scope="module")
def sweep_of():
    with compiling_sweeps(KINDS, seeds) as sweeps:
        yield sweeps


@pytest.mark.parametrize("kind", KINDS)
def test_random_candidates_on_ragged_shapes(sweep_of, kind):
    sweep_of(kind).run(SHAPES_PER_KIND, ragged, reschedule_product)


@pytest.fixture(scope="module")
def unaligned_sweep_of():
    with compiling_sweeps(UNALIGNED_KINDS, partial(seeds, less=1)) as sweeps:
        yield sweeps


@pytest.mark.parametrize("kind", UNALIGNED_KINDS)
def test_random_candidates_on_unaligned_rows(unaligned_sweep_of, kind):
    unaligned_sweep_of(kind).run(SHAPES_PER_KIND, partial(ragged, row_multiple=1), reschedule_product)


def test_each_launch_of_a_chain_sees_the_previous_output(tmp_path):
    chance, configs = random.Random(0), {}
    usual, packed = {"tiled": 6, "swapped": 3, "classic": 1}, {"tiled": 2, "swapped": 1, "split": 2}
    for m, width, dtype, counts in (
        (24, 1024, "float16", usual | {"split": 2}),
        (520, 520, "float16", usual),
        (3000, 1024, "float16", usual),
        (200, 1001, "float16", packed),
        (200, 520, "float32", packed),
    ):
        op = cg.Gemm(m=m, n=width, k=width, dtype=dtype, epilogue="tanh(acc + bias - residual)")
        for config in distinct_binaries([op], counts, chance):
            chosen = chance.choice(
                [c for c in cg.candidates(op) if c.compiled_fields == config.compiled_fields and c.get("overlap", 1)]
            )
            configs[dataclasses.replace(op, name=f"chain{len(configs)}")] = chosen
    library = Library(build_each(configs, "chains"), tmp_path)
    for name in library.module:
        assert_chain_needs_no_waits(
            library.call(name),
            ("a", "out", "residual"),
            lambda previous, out, older: {"a": previous, "bias": previous, "residual": older, "out": out},
        )
