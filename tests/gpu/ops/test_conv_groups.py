"""Convolutions with groups, on every kernel form that takes them."""

import dataclasses
from functools import partial

import numpy as np
import pytest

import cutlass_gen as cg
from tests.gpu.harness import Libraries, assert_close, random_arguments
from tests.gpu.ops import test_conv_sweep
from tests.gpu.sweep import compiling_sweeps, reschedule_product
from tests.support import kernels_of, on_hopper_and_mma

grouped = partial(cg.Conv2d, batch=2, height=9, width=11, kernel=3, padding=1)
CONFIGS = on_hopper_and_mma(
    [
        grouped(in_channels=24, out_channels=24, groups=24, kernel=7, padding=3, name="depthwise"),
        grouped(in_channels=5, out_channels=15, groups=5, stride=2, name="multiplier"),
        grouped(in_channels=21, out_channels=3, groups=3, dilation=2, name="one_output_each"),
        grouped(in_channels=288, out_channels=272, groups=2, name="wide"),
        grouped(in_channels=32, out_channels=48, groups=2, kernel=1, padding=0, name="pointwise"),
        grouped(in_channels=32, out_channels=32, groups=8, name="poisoned_narrow"),
        grouped(in_channels=80, out_channels=16, groups=2, name="poisoned_wide"),
        grouped(in_channels=16, out_channels=16, groups=2, epilogue="relu(acc + bias) + residual", name="in_place"),
    ]
)
# Each group's channels are multiples of `multiple`, so that the same binaries apply.
KINDS = {
    "aligned": ({"multiple": 8, **test_conv_sweep.RESIDUAL}, {"classic": 4}),
    "even": ({"multiple": 2, "dtype": "bfloat16"}, {"classic": 2}),
    "odd": ({"multiple": 1, **test_conv_sweep.RESIDUAL}, {"classic": 3}),
    "float32": ({"multiple": 1, "dtype": "float32", "epilogue": "bias"}, {"classic": 2}),
}


def in_groups(op, groups, each_in, each_out):
    return dataclasses.replace(op, groups=groups, in_channels=groups * each_in, out_channels=groups * each_out)


def ragged(fields, chance):
    widths = (fields["multiple"] * chance.choice((1, 1, 2, 3, 9, 17)) for _ in range(2))
    return in_groups(test_conv_sweep.ragged(fields, chance), chance.choice((2, 3, 8)), *widths)


def seeds(fields):
    return [in_groups(op, 2, op.in_channels, op.out_channels) for op in test_conv_sweep.seeds(fields)]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return Libraries(CONFIGS, "groups", tmp_path_factory.mktemp("groups"))


@pytest.fixture(scope="module")
def sweep_of():
    with compiling_sweeps(KINDS, seeds) as sweeps:
        yield sweeps


@pytest.mark.parametrize("op", CONFIGS, ids=lambda op: op.name)
def test_matches_float64(library, op):
    library.call(op.name).assert_right()


@pytest.mark.parametrize("name", kernels_of("poisoned", CONFIGS))
def test_a_nan_stays_in_its_group(library, name):
    op = library.module[name].op
    arguments = random_arguments(op)
    arguments["x"][0, 5, 5, op.group_channels] = np.nan
    call = library.call(name, arguments)
    assert np.isnan(call.result()).sum() == 9 * op.n
    call.assert_right()


@pytest.mark.parametrize("name", kernels_of("in_place", CONFIGS))
def test_residual_may_be_the_output(library, name):
    library.call(name).assert_right_in_place("residual")


def test_a_ranged_batch():
    kernel = cg.build(grouped(batch="?", in_channels=6, out_channels=9, groups=3, epilogue="bias"), tune=False)
    for size in (0, 1, 7, 40):
        arguments = random_arguments(op := kernel.op.at([size]))
        assert_close(op, kernel(**arguments), arguments)


@pytest.mark.parametrize("kind", KINDS)
def test_random_candidates_on_ragged_shapes(sweep_of, kind):
    sweep_of(kind).run(50, ragged, reschedule_product)
