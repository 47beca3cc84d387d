import dataclasses
import random

import pytest

import cutlass_gen as cg
from tests.gpu.harness import Library
from tests.gpu.sweep import assert_chain_needs_no_waits, compiling_sweeps, distinct_binaries, reschedule_product
from tests.support import build_each

SHAPES_PER_KIND = 60
RESIDUAL = {"epilogue": "relu(relu(acc + bias) * residual) + pixel", "operands": {"pixel": "m"}}
# Channels are multiples of `multiple`, so that the same binaries apply.
KINDS = {
    "plain": ({"multiple": 8, "dtype": "bfloat16"}, {"tiled": 30, "swapped": 8, "classic": 5}),
    "residual": ({"multiple": 8, **RESIDUAL}, {"tiled": 12, "swapped": 4, "classic": 2}),
    "pointwise": ({"multiple": 8, "pointwise": True, "epilogue": "bias_relu"}, {"tiled": 6, "swapped": 2}),
    "odd_channels": ({"multiple": 1, "epilogue": "bias"}, {"classic": 5}),
    "even_channels": ({"multiple": 2}, {"classic": 3}),
    "float32": ({"multiple": 1, "dtype": "float32"}, {"classic": 3}),
    "tf32": ({"multiple": 4, "dtype": "float32", "math": "tf32"}, {"classic": 2}),
    "3xtf32": ({"multiple": 1, "dtype": "float32", "math": "3xtf32"}, {"classic": 2}),
}


def convolution(fields, batch, lengths, channels, **windows):
    own = {name: value for name, value in fields.items() if name not in ("multiple", "pointwise")}
    sizes = dict(zip(("height", "width", "in_channels", "out_channels"), (*lengths, *channels), strict=True))
    return cg.Conv2d(batch=batch, **sizes, **({"kernel": 1} if "pointwise" in fields else windows), **own)


def ragged(fields, chance):
    def pair(*choices):
        return chance.choice(choices), chance.choice(choices)

    windows = {"kernel": pair(1, 2, 3, 3, 5), "stride": pair(1, 1, 1, 2, 3, 8), "dilation": pair(1, 1, 2, 4)}
    windows["padding"] = pair(0, 1, 1, 2, 7)
    if windows["kernel"] == windows["stride"] == (1, 1):
        windows["stride"] = 2
    reaches = ((kernel - 1) * dilation for kernel, dilation in zip(windows["kernel"], windows["dilation"], strict=True))
    lengths = [
        max(1, reach + 1 - 2 * padding) + chance.randrange(chance.choice((1, 8, 60)))
        for reach, padding in zip(reaches, windows["padding"], strict=True)
    ]
    channels = [fields["multiple"] * chance.randint(1, most // fields["multiple"]) for most in pair(8, 70, 330)]
    return convolution(fields, chance.choice((1, 2, 7, 40)), lengths, channels, **windows)


def seeds(fields):
    channels = (fields["multiple"] * 21, fields["multiple"] * 65)
    return [convolution(fields, batch, (7, 7), channels, kernel=3, padding=1) for batch in (1, 2, 8, 400)]


@pytest.fixture(scope="module")
def sweep_of():
    with compiling_sweeps(KINDS, seeds) as sweeps:
        yield sweeps


@pytest.mark.parametrize("kind", KINDS)
def test_random_candidates_on_ragged_shapes(sweep_of, kind):
    sweep_of(kind).run(SHAPES_PER_KIND, ragged, reschedule_product)


def test_each_launch_of_a_chain_sees_the_previous_output(tmp_path):
    op = convolution({"epilogue": "tanh(acc - residual)"}, 9, (20, 20), (128, 128), kernel=3, padding=1)
    drawn = distinct_binaries([op], {"tiled": 4, "swapped": 2}, random.Random(0))
    configs = {
        dataclasses.replace(op, name=f"chain{index}"): dataclasses.replace(config, overlap=True, prefetch=4)
        for index, config in enumerate(drawn)
    }
    library = Library(build_each(configs, "chains"), tmp_path)
    for name in library.module:
        assert_chain_needs_no_waits(
            library.call(name),
            ("x", "out", "residual"),
            lambda previous, out, older: {"x": previous, "residual": older, "out": out},
        )
