"""Exact float32 on tensor cores is as accurate as float32 arithmetic, whatever the magnitudes."""

import itertools

import numpy as np
import pytest

import cutlass_gen as cg
from tests.gpu.harness import Library, random_arguments
from tests.support import build_each, kernels_of, on_every_kernel

M, N = 72, 200
DEPTHS = {"short": 24, "long": 4100}
LAYOUTS = {"rows": {}, "columns": {"transpose_a": True, "transpose_b": False}}
CASES = [
    *(
        cg.Gemm(m=M, n=N, k=k, dtype="float32", **fields, name=f"{depth}_{layout}")
        for depth, k in DEPTHS.items()
        for layout, fields in LAYOUTS.items()
    ),
    cg.Gemm(m=M, n=N, k=512, dtype="float32", gated=True, epilogue="gate + 0.5 * up", name="gated"),
    cg.Gemm(m=M, n=N, k=512, dtype="float32", math="tf32", name="tf32"),
]
CONFIGS = {op: config for op, config in on_every_kernel(CASES).items() if config.backend == "direct"}
EXACT = [name for depth in DEPTHS for name in kernels_of(depth, CONFIGS)]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return Library(build_each(CONFIGS, "float32"), tmp_path_factory.mktemp("float32"))


def multiply(library, name, a, b):
    """`a` is [m, k] and `b` is [n, k], however the kernel takes them."""
    op = library.module[name].op
    return library.call(name, {"a": a.T if op.transpose_a else a, "b": b if op.transpose_b else b.T}).result()


def one_by_one(a, b):
    """With one rounding for each term, as a loop of fmaf has."""
    sums = np.zeros((len(a), len(b)), np.float32)
    with np.errstate(all="ignore"):
        for left, right in zip(a.T.astype(np.float64), b.T.astype(np.float64), strict=True):
            sums = (sums + np.outer(left, right)).astype(np.float32)
    return sums


def normal(library, name, seed=0):
    random, op = np.random.default_rng(seed), library.module[name].op
    return [random.normal(size=(rows, op.k)).astype(np.float32) for rows in (M, N * op.sums_per_output)]


def assert_as_accurate(found, a, b):
    wide_a, wide_b = a.astype(np.float64), b.astype(np.float64)
    exact, scale = wide_a @ wide_b.T, np.abs(wide_a) @ np.abs(wide_b).T + 2.0**-126
    ours, theirs = (np.abs(sums - exact) / scale for sums in (found, one_by_one(a, b)))
    assert np.sqrt(np.mean(ours**2)) <= max(1.25 * np.sqrt(np.mean(theirs**2)), 2**-23)
    assert ours.max() <= max(1.25 * theirs.max(), 2**-21)


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("powers", [(0, 0), (-140, 100), (100, -140), (-70, -70), (-120, 0), (50, 50), (120, -10)])
def test_every_magnitude(library, name, powers):
    a, b = (np.ldexp(own, power) for own, power in zip(normal(library, name), powers, strict=True))
    assert_as_accurate(multiply(library, name, a, b), a, b)


@pytest.mark.parametrize("name", EXACT)
def test_terms_of_one_sign_and_of_mixed_magnitudes(library, name):
    a, b = normal(library, name)
    assert_as_accurate(multiply(library, name, abs(a), abs(b)), abs(a), abs(b))
    powers = np.random.default_rng(1).integers(-100, 100, a.shape[1], np.int32)
    a, b = np.ldexp(a, powers), np.ldexp(b, -powers)
    assert_as_accurate(multiply(library, name, a, b), a, b)


@pytest.mark.parametrize("name", EXACT)
def test_choosing_by_ones_keeps_every_bit(library, name):
    random, k = np.random.default_rng(0), library.module[name].op.k
    values = random.integers(0, 2**32, (N, k), np.uint32).view(np.float32)
    values[~np.isfinite(values)] = 0
    values[N // 2 :] = np.ldexp(np.frexp(values[N // 2 :])[0], random.integers(-149, 40, (N // 2, k), np.int32))
    chosen = random.integers(0, k, N)
    ones = np.eye(k, dtype=np.float32)[chosen]
    np.testing.assert_array_equal(multiply(library, name, ones[:M], values), values[:, chosen[:M]].T)
    np.testing.assert_array_equal(multiply(library, name, values[-M:], ones), values[-M:, chosen])


@pytest.mark.parametrize("name", [*EXACT, *kernels_of("gated", CONFIGS)])
def test_infinities_and_nan_reach_what_they_would_in_float32(library, name):
    a, b = normal(library, name)
    a[1, 3], a[2, -1], a[3, :2], a[4, 5], a[5, 7], a[-1, 0] = np.inf, np.nan, (np.inf, -np.inf), 3e38, 1e-45, -np.inf
    b[0, 3], b[9, 7], b[-1, 2], b[:, 5] = 0, np.inf, np.nan, np.where(np.arange(len(b)) % 2, 0.25, 4)
    expected = one_by_one(a, b)
    if library.module[name].op.gated:
        with np.errstate(all="ignore"):
            expected = expected[:, :N] + np.float32(0.5) * expected[:, N:]
    assert np.isposinf(expected).any() and np.isneginf(expected).any() and np.isnan(expected).any()
    np.testing.assert_allclose(multiply(library, name, a, b), expected, rtol=1e-5, atol=1e-3, equal_nan=True)


@pytest.mark.parametrize("name", kernels_of("tf32", CONFIGS))
def test_tf32_rounds_its_inputs_to_the_nearest(library, name):
    a, b = map(abs, normal(library, name))
    errors = multiply(library, name, a, b) / (a.astype(np.float64) @ b.T.astype(np.float64)) - 1
    assert abs(errors.mean()) < 2**-15  # Cutting bits off would lose about 2^-10.


def test_a_slow_block_does_not_hang_the_corner_of_a_cluster(tmp_path):
    """Mending delays one block of four, and the output ends before the others have anything to send it."""
    op = cg.GemmBatched(batch=200, m=72, n=72, k=1024, dtype="float32", name="corner")
    shape = {
        "tile_m": 64,
        "tile_n": 64,
        "cluster_m": 2,
        "cluster_n": 2,
        "pingpong": False,
        "stages": 3,
        "store_bytes": 128,
    }
    config = next(config for config in cg.candidates(op, 90) if config.form == "tiled") | shape
    library = Library(build_each({op: config}, "corners"), tmp_path)
    for row, column in itertools.product((0, -1), repeat=2):
        arguments = random_arguments(op)
        arguments["a"][:, row, 0] = arguments["b"][:, column, 0] = 2.0**45
        found = library.call("corner", arguments).result()
        np.testing.assert_allclose(found, op.reference(**arguments), rtol=1e-5, atol=1e-4)
