"""The sweeps of Hopper's kernels, for those on mma.sync."""

import dataclasses
import random
from functools import partial

import pytest

import cutlass_gen as cg
from cutlass_gen.core.target import parse_arch
from tests.gpu.harness import Libraries
from tests.gpu.ops import test_attention_sweep as attention
from tests.gpu.ops import test_conv_groups as groups
from tests.gpu.ops import test_conv_sweep as conv
from tests.gpu.ops import test_gemm_sweep as gemm
from tests.gpu.sweep import assert_chain_needs_no_waits, compiling_sweeps, distinct_binaries, reschedule_product
from tests.support import MMA_ARCH

SHAPES_PER_KIND = 50


def drawing(kinds, usual, **counts):
    """Those that have no float32 inputs, each with how many candidates to draw."""
    taken = {kind: fields for kind, (fields, _) in kinds.items() if fields.get("dtype") != "float32"}
    return {
        kind: (fields, {"mma": counts.get(kind, usual)}) for kind, fields in taken.items() if counts.get(kind, usual)
    }


PRODUCT = gemm.seeds, gemm.ragged, reschedule_product
UNALIGNED = partial(gemm.seeds, less=1), partial(gemm.ragged, row_multiple=1), reschedule_product
ATTENTION = attention.seeds, attention.ragged, attention.reschedule
DECODING = lambda fields: [cg.Attention(batch=2, seq_q=3, seq_kv=1024, heads=4, **fields)], *ATTENTION[1:]
# Each has its architecture, its kinds, and how to seed, to draw shapes and to draw schedules.
GROUPS = {
    "gemm": (MMA_ARCH, drawing(gemm.KINDS, 6, plain=40, gelu=16, operands=16, gated=12, choice=2), *PRODUCT),
    "gemm_163_kb": ("sm_80", drawing(gemm.KINDS, 0, plain=12), *PRODUCT),
    "unaligned": (MMA_ARCH, drawing(gemm.UNALIGNED_KINDS, 5), *UNALIGNED),
    "conv": (
        MMA_ARCH,
        drawing(conv.KINDS, 0, plain=16, residual=6, pointwise=3),
        conv.seeds,
        conv.ragged,
        conv.reschedule,
    ),
    "groups": (MMA_ARCH, drawing(groups.KINDS, 0, aligned=6), groups.seeds, groups.ragged, conv.reschedule),
    "attention": (MMA_ARCH, drawing(attention.KINDS, 6, plain=14, causal=14), *ATTENTION),
    "attention_163_kb": ("sm_80", drawing(attention.KINDS, 0, causal=4, cache=4), *ATTENTION),
    "decoding": (MMA_ARCH, drawing(attention.KINDS, 3, stacked=0), *DECODING),
}


@pytest.fixture(scope="module")
def sweep_of(request):
    arch, kinds, seeds, *_ = GROUPS[request.param]
    with compiling_sweeps(kinds, seeds, parse_arch(arch)) as sweeps:
        yield sweeps


CASES = [(group, group, kind) for group, (_, kinds, *_) in GROUPS.items() for kind in kinds]


@pytest.mark.parametrize(("sweep_of", "group", "kind"), CASES, indirect=["sweep_of"], scope="module")
def test_random_candidates_on_ragged_shapes(sweep_of, group, kind):
    sweep_of(kind).run(SHAPES_PER_KIND, *GROUPS[group][3:])


def chained(ops, schedules):
    chance, configs = random.Random(0), {}
    for op in ops:
        for config in distinct_binaries([op], {"mma": 2}, chance, parse_arch(MMA_ARCH)):
            for schedule in schedules:
                configs[dataclasses.replace(op, name=f"chain{len(configs)}")] = config | schedule | {"overlap": True}
    return configs


def test_each_product_of_a_chain_sees_the_previous_output(tmp_path):
    sizes = ((24, 2048), (520, 1032), (3000, 1024), (200, 1001))
    ops = [cg.Gemm(m=m, n=width, k=width, epilogue="tanh(acc + bias - residual)") for m, width in sizes]
    library = Libraries(chained(ops, ({"splits": 1}, {"splits": 3})), "chains", tmp_path)
    for name in library.module:
        assert_chain_needs_no_waits(
            library.call(name),
            ("a", "out", "residual"),
            lambda previous, out, older: {"a": previous, "bias": previous, "residual": older, "out": out},
        )


def test_each_attention_of_a_chain_sees_the_previous_output(tmp_path):
    op = cg.Attention(batch=5, seq_q=600, heads=8, head_dim=64, causal=True)
    library = Libraries(chained([op], ({"splits": 1}, {"splits": 3})), "chains", tmp_path)
    for name in library.module:
        assert_chain_needs_no_waits(
            library.call(name), ("q", "out", "k"), lambda previous, out, older: {"q": previous, "k": older, "out": out}
        )
