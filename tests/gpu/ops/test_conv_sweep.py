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


def fixed(groups, inputs, outputs, *window, **fields):
    """Choices of groups, one group's inputs, choices of its outputs, then the kernel, stride, dilation and padding."""
    window = dict(zip(("kernel", "stride", "dilation", "padding"), window, strict=False))
    return {"groups": groups, "each": (inputs, outputs), "window": window, **fields}


# These kernels compile in some of their sizes. The first choices are the ones that they are compiled for.
FIXED_KINDS = {
    "stem": (fixed([1], 3, [64, 8, 136], 7, 2, 1, epilogue="bias_relu"), {"halo": 5, "repacked": 3}),
    "one_channel": (fixed([1], 1, [45, 1, 7], (3, 5), (1, 3), (2, 1), **RESIDUAL), {"halo": 4}),
    "thin": (fixed([1], 22, [40, 4, 100], 3, 1, 1, dtype="bfloat16", out_dtype="float32"), {"halo": 3}),
    "groups_of_4": (fixed([32, 2, 6], 4, [4], 3, 1, 1, **RESIDUAL), {"halo": 5}),
    "groups_of_6": (fixed([7, 3, 12], 6, [3, 1], (2, 3), 1, 1, epilogue="bias"), {"halo": 4}),
    "groups_of_12": (fixed([5, 3, 9], 12, [24, 8], 3, 1, 2), {"halo": 4, "repacked": 2}),
    "wide_groups": (fixed([2, 3, 5], 72, [136, 8, 64], **RESIDUAL), {"tiled": 10, "swapped": 3}),
    "pointwise_groups": (fixed([2, 5], 40, [136, 8], pointwise=True, epilogue="bias"), {"tiled": 3, "swapped": 1}),
    "padded": (fixed([1], 101, [136, 8, 64], **RESIDUAL), {"repacked": 4}),
    "patches": (fixed([1], 3, [136, 8, 64], 14, 14, 1, (0, 2), even_width=True), {"repacked": 3}),
    "dilated_patches": (fixed([1], 10, [136, 8], 3, (9, 2), (1, 5)), {"repacked": 2}),
    "depthwise_3": (fixed([72], 1, [1], 3, 1, 1, **RESIDUAL), {"depthwise": 8}),
    "depthwise_7": (fixed([46], 1, [1], 7, 1, 1, epilogue="bias", dtype="bfloat16"), {"depthwise": 4}),
    "depthwise_strided": (fixed([24], 1, [1], (5, 3), 2, 1, out_dtype="float32"), {"depthwise": 5}),
    "depthwise_dilated": (fixed([12], 1, [1], (3, 2), (2, 3), (6, 4), dtype="float32"), {"depthwise": 4}),
    "depthwise_large": (fixed([11], 1, [3], 13, 1, 1, epilogue="bias"), {"depthwise": 2}),
}
_NOT_FIELDS = ("multiple", "pointwise", "groups", "each", "window", "even_width")


def convolution(fields, batch, lengths, channels, groups=1, **windows):
    own = {name: value for name, value in fields.items() if name not in _NOT_FIELDS}
    sizes = dict(zip(("height", "width", "in_channels", "out_channels"), (*lengths, *channels), strict=True))
    return cg.Conv2d(
        batch=batch, **sizes, groups=groups, **({"kernel": 1} if "pointwise" in fields else windows), **own
    )


def ragged(fields, chance):
    def pair(*choices):
        return chance.choice(choices), chance.choice(choices)

    windows = {"kernel": pair(1, 2, 3, 3, 5), "stride": pair(1, 1, 1, 2, 3, 8), "dilation": pair(1, 1, 2, 4)}
    windows["padding"] = pair(0, 1, 1, 2, 7)
    windows |= {
        name: both if isinstance(both, tuple) else (both, both) for name, both in fields.get("window", {}).items()
    }
    if windows["kernel"] == windows["stride"] == (1, 1):
        windows["stride"] = 2
    reaches = ((kernel - 1) * dilation for kernel, dilation in zip(windows["kernel"], windows["dilation"], strict=True))
    lengths = [
        max(1, reach + 1 - 2 * padding) + chance.randrange(chance.choice((1, 8, 60)))
        for reach, padding in zip(reaches, windows["padding"], strict=True)
    ]
    lengths[1] += "even_width" in fields and lengths[1] % 2
    if "each" in fields:
        groups, (inputs, outputs) = chance.choice(fields["groups"]), fields["each"]
        channels, windows["groups"] = (groups * inputs, groups * chance.choice(outputs)), groups
    else:
        channels = [fields["multiple"] * chance.randint(1, most // fields["multiple"]) for most in pair(8, 70, 330)]
    return convolution(fields, chance.choice((1, 2, 7, 40)), lengths, channels, **windows)


def seeds(fields):
    if "each" in fields:
        groups, (inputs, outputs) = fields["groups"][0], fields["each"]
        windows = {"kernel": 3, "padding": 1} | fields["window"]
        channels = (groups * inputs, groups * outputs[0])
        return [convolution(fields, 8, (length, length), channels, groups, **windows) for length in (14, 70)]
    channels = (fields["multiple"] * 21, fields["multiple"] * 65)
    return [convolution(fields, batch, (7, 7), channels, kernel=3, padding=1) for batch in (1, 2, 8, 400)]


def reschedule(op, config, chance):
    if config.form != "depthwise":
        return reschedule_product(op, config, chance)
    choices = {"lanes": (1, 5, 16, 32), "rows": (1, 2, 5, 100), "prefetch": (0, 3)}
    choices |= {"overlap": (False, True), "early": (False, True)}
    return dataclasses.replace(config, **{name: chance.choice(own) for name, own in choices.items()})


@pytest.fixture(scope="module")
def sweep_of():
    with compiling_sweeps(KINDS | FIXED_KINDS, seeds) as sweeps:
        yield sweeps


@pytest.mark.parametrize("kind", KINDS | FIXED_KINDS)
def test_random_candidates_on_ragged_shapes(sweep_of, kind):
    sweep_of(kind).run(SHAPES_PER_KIND, ragged, reschedule)


def test_each_launch_of_a_chain_sees_the_previous_output(tmp_path):
    configs = {}
    for channels, groups, counts in (
        (128, 1, {"tiled": 4, "swapped": 2}),
        (24, 1, {"repacked": 2, "halo": 2}),
        (96, 96, {"depthwise": 2}),
    ):
        op = convolution(
            {"epilogue": "tanh(acc - residual)"}, 9, (20, 20), (channels,) * 2, groups, kernel=3, padding=1
        )
        for config in distinct_binaries([op], counts, random.Random(0)):
            eager = {"overlap": True, "prefetch": 4, "early": config.form != "tiled"}
            start = {name: value for name, value in eager.items() if name in config}
            configs[dataclasses.replace(op, name=f"chain{len(configs)}")] = dataclasses.replace(config, **start)
    library = Library(build_each(configs, "chains"), tmp_path)
    for name in library.module:
        assert_chain_needs_no_waits(
            library.call(name),
            ("x", "out", "residual"),
            lambda previous, out, older: {"x": previous, "residual": older, "out": out},
        )
