import dataclasses
import random

import pytest

import cutlass_gen as cg
from tests.gpu.harness import Library
from tests.gpu.sweep import assert_chain_needs_no_waits, compiling_sweeps, distinct_binaries, reschedule_product
from tests.support import build_each

SHAPES_PER_KIND = 50
ALL_OPERANDS = {"epilogue": "acc * row + bias + residual", "operands": {"row": "bm:float32", "bias": "bn"}}
DIRECT = {"tiled": 18, "swapped": 6}
SCALES = {"epilogue": "acc * rows * columns", "operands": {"rows": "m:float32", "columns": "n:float32"}}
KINDS = {
    "plain": ({"dtype": "bfloat16"}, {"tiled": 48, "swapped": 12, "classic": 3, "collective": 13}),
    "choice": (
        {"epilogue": "where(acc > bias or residual == 0, cos(acc), -1) + (acc < 0)"},
        {"tiled": 2, "swapped": 1},
    ),
    "gelu": ({"epilogue": "bias_gelu", "transpose_b": False}, DIRECT | {"classic": 3}),
    "float32_out": ({"out_dtype": "float32", "transpose_a": True, **ALL_OPERANDS}, DIRECT | {"collective": 1}),
    "operands": ({"transpose_a": True, "transpose_b": False, **ALL_OPERANDS}, DIRECT | {"classic": 3, "collective": 2}),
    "float32": ({"dtype": "float32", "transpose_a": True}, {"classic": 3}),
    "tf32": ({"dtype": "float32", "math": "tf32"}, {"classic": 3, "collective": 2}),
    "3xtf32": ({"dtype": "float32", "math": "3xtf32", "transpose_b": False}, {"classic": 2}),
    "int8": ({"dtype": "int8"}, {"classic": 3, "collective": 2}),
    "float8": ({"dtype": "float8_e4m3", **SCALES}, DIRECT | {"collective": 2}),
    "float8_fast": ({"dtype": "float8_e4m3", "math": "fast", **SCALES}, DIRECT | {"collective": 2}),
}


def ragged(fields, chance):
    """Sizes are often no multiple of anything; strides stay aligned, so that the same binaries apply."""
    multiples = chance.choice(((16,), (1, 8, 8)))

    def size(most):
        multiple = chance.choice(multiples)
        return multiple * chance.randint(1, min(most, chance.choice((40, 300, most, most))) // multiple)

    batch = chance.choice((1, 1, 2, 5, 150))
    most = 200 if batch > 5 else 3000
    op = cg.GemmBatched(batch=batch, m=size(most), n=size(most), k=size(chance.choice((1200, 1200, 4000))), **fields)
    padded = [-(-matrix.shape[-1] // 16) * 16 + chance.choice((0, 0, 32)) for matrix in op.matrices]
    shared = chance.choice((None, None, "a", "b"))
    return dataclasses.replace(op, lda=padded[0], ldb=padded[1], ldd=padded[2], broadcast=shared)


def seeds(fields):
    return [cg.GemmBatched(batch=2, m=m, n=4096, k=1024, **fields) for m in (16, 48, 96, 416, 4096)]


@pytest.fixture(scope="module")
def sweep_of():
    with compiling_sweeps(KINDS, seeds) as sweeps:
        yield sweeps


@pytest.mark.parametrize("kind", KINDS)
def test_random_candidates_on_ragged_shapes(sweep_of, kind):
    sweep_of(kind).run(SHAPES_PER_KIND, ragged, reschedule_product)


def test_each_launch_of_a_chain_sees_the_previous_output(tmp_path):
    chance, configs = random.Random(0), {}
    for m, width in ((24, 1024), (520, 520), (3000, 1024)):
        op = cg.Gemm(m=m, n=width, k=width, epilogue="tanh(acc + bias - residual)")
        for config in distinct_binaries([op], {"tiled": 6, "swapped": 3, "classic": 1}, chance):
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
