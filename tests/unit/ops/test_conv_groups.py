"""Descriptions of convolutions with groups."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cutlass_gen as cg
from cutlass_gen import graph as G
from cutlass_gen.workload import parse_inline
from tests import graphs

FIELDS = {"batch": 2, "height": 7, "width": 6, "in_channels": 16, "out_channels": 24, "kernel": 3}


@st.composite
def convolutions(draw):
    groups, each_in, each_out = (draw(st.integers(1, 9)) for _ in range(3))
    fields = FIELDS | {"in_channels": groups * each_in, "out_channels": groups * each_out, "groups": groups}
    return cg.Conv2d(**fields, stride=draw(st.integers(1, 2)), padding=draw(st.integers(0, 2)), epilogue="bias")


@settings(max_examples=30)
@given(convolutions())
def test_the_reference_is_one_convolution_for_each_group(op):
    x, w, bias = (np.random.default_rng(0).normal(size=tensor.shape) for tensor in op.inputs)
    assert w.shape == (op.out_channels, 3, 3, op.in_channels // op.groups)
    expected = graphs.conv2d(x, w, op.stride, op.padding, op.groups) + bias
    np.testing.assert_allclose(op.reference(x=x, w=w, bias=bias), expected, atol=1e-12)
    assert op.flops == 2 * expected.size * w[0].size


@settings(max_examples=30)
@given(convolutions(), st.sampled_from([75, 80, 86, 89, 90, 100]))
def test_no_classic_access_straddles_two_groups(op, arch):
    for config in cg.candidates(op, arch, "classic"):
        assert op.group_channels % config.align_a == op.group_channels % config.align_b == op.n % config.align_out == 0


def test_one_group_changes_no_key():
    assert "groups" not in cg.Conv2d(**FIELDS, groups=1).key
    words = ["conv2d", *(f"{name}={value}" for name, value in FIELDS.items()), "groups=8"]
    assert parse_inline(words).key["groups"] == 8


@pytest.mark.parametrize(
    ("groups", "message"),
    [(3, "3 does not divide in_channels"), (16, "16 does not divide out_channels"), (0, "must be from 1")],
)
def test_bad_groups_are_named(groups, message):
    with pytest.raises(ValueError, match=f"^groups: {message}"):
        cg.Conv2d(**FIELDS, groups=groups)


def test_a_graph_refuses_weights_of_another_group_width():
    g = G.Graph("net")
    with pytest.raises(ValueError, match=r"^conv2d: with groups=2, w needs the same last axis as a group of x, 4"):
        G.conv2d(g.input("x", (2, 9, 9, 8)), g.input("w", (4, 3, 3, 8)), groups=2)
