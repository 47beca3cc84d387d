import itertools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cutlass_gen as cg
from cutlass_gen import graph as G
from cutlass_gen import ops
from cutlass_gen.core.target import parse_arch
from cutlass_gen.ops.config_parsing import legal_config
from cutlass_gen.workload import parse_inline
from tests.support import cubins_of

FIELDS = {"batch": 2, "height": 9, "width": 11, "in_channels": 16, "out_channels": 24, "kernel": 3}


def pairs(lowest, highest):
    return st.tuples(st.integers(lowest, highest), st.integers(lowest, highest))


@st.composite
def convolutions(draw, most_channels):
    kernel, dilation = draw(pairs(1, 3)), draw(pairs(1, 3))
    height, width = (draw(st.integers(1, 5)) + (k - 1) * d for k, d in zip(kernel, dilation, strict=True))
    in_channels, out_channels = draw(pairs(1, most_channels))
    sizes = {"height": height, "width": width, "in_channels": in_channels, "out_channels": out_channels}
    return cg.Conv2d(
        batch=2, **sizes, kernel=kernel, dilation=dilation, stride=draw(pairs(1, 3)), padding=draw(pairs(0, 2))
    )


@settings(max_examples=30)
@given(convolutions(3))
def test_the_reference_is_the_definition(op):
    x, w = (np.random.default_rng(0).normal(size=tensor.shape) for tensor in op.tensors[:2])
    (down, across), expected = op.window_axes, np.zeros(op.out.shape)
    for p, q, r, s in itertools.product(*map(range, (*op.out.shape[1:3], *w.shape[1:3]))):
        row = p * down.stride - down.padding + r * down.dilation
        column = q * across.stride - across.padding + s * across.dilation
        if 0 <= row < op.height and 0 <= column < op.width:
            expected[:, p, q] += x[:, row, column] @ w[:, r, s].T
    np.testing.assert_allclose(op.reference(x=x, w=w), expected, atol=1e-12)


@settings(max_examples=30)
@given(convolutions(70), st.sampled_from([75, 80, 86, 89, 90]), st.data())
def test_every_convolution_has_candidates_that_survive_json(op, arch, data):
    assert ops.from_dict(json.loads(json.dumps(op.to_dict()))) == op
    config = data.draw(st.sampled_from(cg.candidates(op, arch)))
    assert legal_config(op, parse_arch(arch), json.loads(json.dumps(config))) == config


def test_shapes_and_parameters():
    fields = {"batch": "images=1..8", "height": 224, "width": 200, "in_channels": 3, "out_channels": 45}
    op = cg.Conv2d(**fields, kernel=7, stride=2, padding=3, epilogue="acc * mask + residual", operands={"mask": "m"})
    shapes = [(5, 224, 200, 3), (45, 7, 7, 3), (5, 112, 100), (5, 112, 100, 45), (5, 112, 100, 45)]
    assert [tensor.shape for tensor in op.at([5]).tensors] == shapes
    assert cg.emit(op, "sm_80").arguments[:-3] == ["x", "w", "mask", "residual", "out", "images"]


@pytest.mark.parametrize("text", ["3x0", "3 X 0", "3,0", "(3, 0)", "[3,0]"])
def test_spellings_of_pairs(text):
    words = ["conv2d", *(f"{name}={value}" for name, value in (FIELDS | {"padding": text, "stride": "2x2"}).items())]
    assert parse_inline(words) == cg.Conv2d(**FIELDS, padding=[3, 0], stride=2)


def test_an_open_batch_ends_where_pixels_outgrow_32_bits():
    op = cg.Conv2d(**FIELDS | {"batch": "?", "height": 1024, "width": 1024, "padding": 1})
    assert "batch: from 0 to 2047" in cg.emit(op, "sm_90a").header


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kernel": 10}, "kernel: spans 10 pixels, but the height with its padding is only 9"),
        ({"dilation": (1, 6)}, "kernel: spans 13 pixels, but the width"),
        ({"stride": 0}, "stride: must be from 1"),
        ({"padding": "same"}, "padding: expected a whole number, or two"),
        ({"kernel": (3, 3, 3)}, "kernel: expected a whole number, or two"),
        ({"height": "1..9"}, "height: expected a whole number"),
        ({"dtype": "int8"}, "dtype: 'int8' is not one of"),
        ({"epilogue": "acc + w", "operands": {"w": "n"}}, "epilogue: 'w' is taken"),
        ({"batch": "x=1..4"}, "batch: 'x' is already a parameter"),
        ({"batch": 2**30}, "batch: must be from 0 to"),
        ({"height": 2**14, "width": 2**14}, "height, width, in_channels: an image may have at most"),
    ],
)
def test_bad_fields_are_named(change, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        cg.Conv2d(**FIELDS | change)


@pytest.mark.parametrize(
    ("change", "backend", "cause"),
    [
        ({"in_channels": 64, "dtype": "float32"}, "direct", "not dtype float32"),
        ({"in_channels": 128, "out_channels": 128, "groups": 2, "stride": 9}, "direct", "stride of at most 8"),
        ({"in_channels": 128, "out_channels": 128, "groups": 2, "padding": 16}, "direct", "at most 15"),
        ({}, "collective", "no collective kernels for conv2d"),
    ],
)
def test_a_rejection_names_the_back_ends_that_can(change, backend, cause):
    with pytest.raises(ValueError, match=f"^backend: .*{cause}.*Use classic"):
        cg.emit(cg.Conv2d(**FIELDS | change), "sm_90a", backend)


def test_convolutions_of_other_shapes_share_one_kernel():
    pair = [cg.Conv2d(**FIELDS), cg.Conv2d(**FIELDS | {"height": 20, "stride": 2, "padding": 1})]
    source = cg.emit(pair, "sm_90a", config=cg.candidates(pair[0], "sm_90a")[0])
    assert len(cubins_of(source)) == 1


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "cause"),
    [
        ((2, 9, 9), "float16", {}, "expected NHWC"),
        ((2, 9, 9, 4), "float16", {}, "the same last axis"),
        ((2, 9, 9, 8), "float32", {}, "types float32 and float16 differ"),
        ((2, cg.Dim("rows", 3, 9), 9, 8), "float16", {}, "only the batch may be a range"),
        ((2, 9, 9, 8), "float16", {"stride": 0}, "stride: must be from 1"),
    ],
)
def test_a_graph_refuses_a_bad_convolution_where_it_is_written(shape, dtype, options, cause):
    g = G.Graph("net")
    with pytest.raises(ValueError, match=f"^conv2d: .*{cause}"):
        G.conv2d(g.input("x", shape, dtype), g.input("w", (4, 3, 3, 8), "float16"), **options)
