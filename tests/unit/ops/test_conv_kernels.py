"""Which kernel a convolution gets, and what each refuses."""

import dataclasses
import json
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cutlass_gen as cg
from cutlass_gen.core.target import parse_arch
from cutlass_gen.ops.config_parsing import legal_config

conv = partial(cg.Conv2d, batch=24, height=60, width=60, kernel=3, padding=1)
STEM = conv(height=200, width=200, in_channels=3, out_channels=48, kernel=5, stride=2, padding=2)
PATCHES = conv(height=240, width=240, in_channels=3, out_channels=640, kernel=12, stride=12, padding=0)
DEPTHWISE = conv(in_channels=80, out_channels=80, groups=80, kernel=5, padding=2)
NARROW_GROUPS = conv(in_channels=96, out_channels=96, groups=12)


def first(op, form, arch="sm_90a"):
    return next(config for config in cg.candidates(op, arch) if config.form == form)


def forms(op, arch="sm_90a"):
    return {config.form for config in cg.candidates(op, arch)}


@pytest.mark.parametrize(
    ("op", "arch", "form"),
    [
        (STEM, "sm_90a", "halo"),
        (STEM, "sm_80", "halo"),
        (STEM, "sm_75", "classic"),
        (PATCHES, "sm_90a", "repacked"),
        (conv(in_channels=150, out_channels=256), "sm_90a", "repacked"),
        (DEPTHWISE, "sm_90a", "depthwise"),
        (DEPTHWISE, "sm_75", "depthwise"),
        (conv(in_channels=80, out_channels=80, groups=80, dtype="float32", dilation=9), "sm_86", "depthwise"),
        (conv(in_channels=80, out_channels=80, groups=80, kernel=31, padding=15), "sm_90a", "depthwise"),
        (NARROW_GROUPS, "sm_90a", "halo"),
        (conv(in_channels=384, out_channels=384, groups=3), "sm_90a", "tiled"),
    ],
)
def test_the_best_guess(op, arch, form):
    assert cg.candidates(op, arch)[0].form == form


def test_an_ordinary_convolution_has_no_more_to_tune():
    assert forms(conv(in_channels=64, out_channels=64)) == {"tiled", "swapped", "classic"}


@pytest.mark.parametrize(
    ("fields", "refused"),
    [
        ({"in_channels": 24, "out_channels": 32, "groups": 2}, {"tiled", "swapped"}),
        ({"in_channels": 32, "out_channels": 32, "groups": 2, "dilation": 8}, {"tiled", "swapped", "repacked"}),
    ],
)
def test_tma_refuses_groups_that_it_cannot_address(fields, refused):
    assert not forms(conv(**fields)) & refused


def test_the_workspace_holds_only_what_is_repacked():
    def size(op):
        return first(op, "repacked").plan(op, parse_arch(90)).workspace_size

    assert size(PATCHES) == 2 * 448 * (24 * 20 * 20 + 640)
    assert (
        size(conv(height=64, width=64, in_channels=3, out_channels=512, kernel=16, stride=16, padding=0))
        == 2 * 768 * 24 * 16
    )


@pytest.mark.parametrize("op", [STEM, PATCHES, DEPTHWISE, NARROW_GROUPS])
@pytest.mark.parametrize("batch", ["images=0..64", "?"])
def test_a_ranged_batch(op, batch):
    assert cg.emit(dataclasses.replace(op, batch=batch), "sm_90a").code


@pytest.mark.parametrize(
    ("op", "form", "change", "cause"),
    [
        (DEPTHWISE, "depthwise", {"vector": 3}, "vector of 1, 2, 4 or 8"),
        (DEPTHWISE, "depthwise", {"columns": 0}, "at least one column"),
        (DEPTHWISE, "depthwise", {"columns": 50}, "registers"),
        (DEPTHWISE, "depthwise", {"lanes": 0}, "from 1 to 32 lanes"),
        (DEPTHWISE, "depthwise", {"rows": 0}, "from 1 to 1024 rows"),
        (STEM, "halo", {"tile_width": 0}, "a tile of from 1"),
        (STEM, "halo", {"warp_n": 0}, "warp_n out of"),
        (STEM, "halo", {"pass_groups": 0}, "at least one pass"),
        (STEM, "halo", {"tile_n": 100}, "whole passes"),
        (STEM, "halo", {"tile_n": 9600}, "shared memory"),
        (NARROW_GROUPS, "halo", {"tile_groups": 4, "pass_groups": 4, "warp_n": 16, "tile_n": 16}, "fit in warp_n"),
        (PATCHES, "repacked", {"unfolds": False}, "stride of at most 8"),
        (conv(in_channels=200, out_channels=64, groups=2), "repacked", {"unfolds": True}, "cannot unfold groups"),
    ],
)
def test_a_bad_configuration_is_refused(op, form, change, cause):
    with pytest.raises(ValueError, match=f"^config: .*{cause}"):
        cg.emit(op, "sm_90a", config=first(op, form) | change)


@settings(max_examples=40)
@given(*[st.integers(1, most) for most in (6, 12, 20, 9, 10, 3)], st.sampled_from([75, 86, 90]), st.data())
def test_every_candidate_is_legal(groups, inputs, outputs, kernel, stride, dilation, arch, data):
    channels = {"groups": groups, "in_channels": groups * inputs, "out_channels": groups * outputs}
    op = conv(**channels, kernel=kernel, stride=stride, dilation=dilation)
    config = data.draw(st.sampled_from(cg.candidates(op, arch)))
    assert legal_config(op, parse_arch(arch), json.loads(json.dumps(config))) == config
