"""Gated products on every kernel form that takes them."""

import random
from functools import partial

import pytest

import cutlass_gen as cg
from tests.gpu.harness import Libraries, assert_close, random_arguments
from tests.gpu.ops.test_gemm_sweep import ragged, seeds
from tests.gpu.sweep import compiling_sweeps, reschedule_product
from tests.support import kernels_of, on_hopper_and_mma

gated = partial(cg.Gemm, m=150, n=200, k=264, gated=True)
CASES = [
    gated(name="ragged"),
    gated(m=3, k=4096, name="long_k"),
    gated(m=1, n=1, k=8, name="one"),
    gated(k=0, epilogue="gate * up + bias", name="no_depth"),
    gated(n=67, k=99, transpose_a=True, transpose_b=False, name="odd"),
    gated(n=100, transpose_b=False, ldb=208, ldd=104, name="up_misaligned"),
    gated(dtype="float32", name="float32"),
    gated(dtype="int8", k=272, epilogue="max(gate, 0) - 2 * up", name="int8"),
    gated(dtype="float8_e4m3", k=272, epilogue="max(gate, 0) - up", name="float8"),
    gated(epilogue="relu(gate + bias) * up + residual", name="in_place"),
]
# With and without splits, the halves meet in different kernels.
UNSPLIT = {
    op: next(config for config in cg.candidates(op, "sm_90a", "classic") if config.splits == 1)
    for op in CASES
    if op.dtype != "float8_e4m3"
}
CONFIGS = on_hopper_and_mma(CASES) | UNSPLIT
RANGED = [gated(m="?", name="any_rows"), gated(m=9, n="0..300", k="0..300", transpose_b=False, name="any_weights")]

OPERANDS = {"epilogue": "silu(gate * row + bias) * up + residual", "operands": {"row": "bm:float32", "bias": "bn"}}
KINDS = {
    "swiglu": ({"gated": True, "dtype": "bfloat16"}, {"classic": 4}),
    "operands": ({"gated": True, "transpose_a": True, "transpose_b": False, **OPERANDS}, {"classic": 2}),
    "float32": ({"gated": True, "dtype": "float32", "transpose_b": False}, {"classic": 2}),
    "tf32": ({"gated": True, "dtype": "float32", "math": "tf32"}, {"classic": 1}),
    "3xtf32": ({"gated": True, "dtype": "float32", "math": "3xtf32"}, {"classic": 1}),
    "int8": ({"gated": True, "dtype": "int8", "epilogue": "max(gate, 0) - up"}, {"classic": 2}),
}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return Libraries(CONFIGS, "gated", tmp_path_factory.mktemp("gated"))


@pytest.fixture(scope="module")
def sweep_of():
    with compiling_sweeps(KINDS, seeds) as sweeps:
        yield sweeps


@pytest.mark.parametrize("op", CONFIGS, ids=lambda op: op.name)
def test_matches_float64(library, op):
    library.call(op.name).assert_right()


@pytest.mark.parametrize("name", ["in_place", *kernels_of("in_place", CONFIGS)])
def test_residual_may_be_the_output(library, name):
    library.call(name).assert_right_in_place("residual")


@pytest.mark.parametrize("op", RANGED, ids=lambda op: op.name)
def test_ranged_sizes(op):
    kernel, chance = cg.build(op, tune=False), random.Random(op.name)
    for step in (1, 1, 2, 4, 8, 8) * 3:
        fixed = op.at([chance.randint(8, 300) // step * step for _ in op.dims])
        arguments = random_arguments(fixed)
        assert_close(fixed, kernel(**arguments), arguments)


@pytest.mark.parametrize("kind", KINDS)
def test_random_candidates_on_ragged_shapes(sweep_of, kind):
    sweep_of(kind).run(40, ragged, reschedule_product)


@pytest.mark.parametrize("features", [400, 70])
def test_a_gated_layer_stands_in_for_swiglu(features):
    """The second half of a bias of 70 is not aligned."""
    torch = pytest.importorskip("torch")
    original = torch.nn.Linear(64, features, device="cuda", dtype=torch.float16)
    layer = cg.torch.Linear.from_linear(original, tokens=16, gated=True, tune=False)
    x = torch.randn(2, 5, 64, device="cuda", dtype=torch.float16)
    with torch.no_grad():
        gate, up = (x.double() @ original.weight.double().T + original.bias.double()).chunk(2, -1)
        torch.testing.assert_close(layer(x).double(), torch.nn.functional.silu(gate) * up, rtol=2e-3, atol=2e-3)
