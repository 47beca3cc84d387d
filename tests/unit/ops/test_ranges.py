import dataclasses
import itertools
import json
import pickle
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cutlass_gen as cg
from cutlass_gen import ops
from cutlass_gen.core.sizes import evaluate, expression
from cutlass_gen.core.target import parse_arch
from cutlass_gen.ops.config_parsing import legal_config
from cutlass_gen.ops.intervals import COARSE, FINE, best_guess, intervals
from cutlass_gen.ops.ranged import cases
from tests.support import cubins_of

TOKENS = cg.Dim("tokens", 1, 8192)
LAYER = cg.Gemm(m=TOKENS, n=4096, k=4096, name="layer")
HEADS = {"heads": 8, "kv_heads": 2, "head_dim": 256}
RANGED = [
    LAYER,
    cg.Gemm(m="1..300", n=64, k=8191),
    cg.Gemm(m="0..500", n="0..500", k="0..3000", transpose_a=True, epilogue="bias"),
    cg.Gemm(m=8, n="5..77", k="?", dtype="int8"),
    cg.GemmBatched(batch="?", m="size=1..600", n="size=1..600", k=64, transpose_b=False),
    cg.Attention(batch="1..9", seq_q="1..40", seq_kv="0..5000", **HEADS, bias="bhqk", causal="bottom_right"),
]


def size_parameters(op):
    return cg.emit(op).arguments[len(op.tensors) : -3]


@given(st.integers(0, 50), st.integers(0, 50), st.integers(-9, 9))
def test_sums_and_products_of_sizes(m, n, constant):
    size = (cg.Dim("m") + constant) * (cg.Dim("n") - 1) * cg.Dim("m") + 3
    assert evaluate(size, {"m": m, "n": n}) == eval(expression(size)) == (m + constant) * (n - 1) * m + 3


def test_ranges_in_text():
    spellings = ("tokens=1..8192", " tokens = 1 .. 8192", "1..8192", "?")
    expected = [TOKENS, TOKENS, cg.Dim("m", 1, 8192), cg.Dim("m")]
    assert [cg.Gemm(m=text, n=8, k=8).m for text in spellings] == expected


@pytest.mark.parametrize("op", RANGED)
def test_descriptions_and_configurations_survive_json(op):
    assert ops.from_dict(json.loads(json.dumps(op.to_dict()))) == op == pickle.loads(pickle.dumps(op))
    config = cg.candidates(op, 90)[0]
    assert legal_config(op, parse_arch(90), json.loads(json.dumps(config))) == config == json.loads(json.dumps(config))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"m": "many"}, "m: expected a whole number, a range"),
        ({"m": "tokens=9..3"}, "m: tokens: high: must be from 9"),
        ({"m": "a b;=1..2"}, "m: name: .* C identifier"),
        ({"m": "out=1..2"}, "m: 'out' is already a parameter"),
        ({"m": "size=1..2", "n": "size=1..3"}, "m: size is one size"),
        ({"k": "1..100", "lda": 64}, "lda: must be from 100"),
        ({"k": "?", "lda": 64}, "lda: .* give it a range"),
    ],
)
def test_a_bad_range_is_named(fields, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        cg.Gemm(**{"m": 8, "n": 8, "k": 8} | fields)


def test_size_parameters_come_in_the_documented_order():
    assert size_parameters(cg.GemmBatched(batch="z=1..2", m="s=1..8", n="?", k="s=1..8")) == ["z", "s", "n"]
    assert size_parameters(cg.Attention(batch=1, seq_q="?", heads=1, head_dim=8, causal=True)) == ["seq_q"]
    packed = cg.Attention(batch="?", seq_q="?", seq_kv="?", heads=1, head_dim=8, varlen=True)
    assert size_parameters(packed) == ["batch", "seq_q", "seq_kv", "total_q", "total_kv"]


@pytest.mark.parametrize(("op", "arch"), list(itertools.product(RANGED, (80, 90))))
def test_every_size_reaches_a_kernel_that_takes_it_within_the_stated_workspace(op, arch):
    arch = parse_arch(arch)
    config = best_guess(op, arch, None)
    found, stated = cases(op, config, arch), cg.emit(op, arch.name, config=config).workspace_size

    @settings(max_examples=60)
    @given(st.tuples(*(st.integers(dim.low, dim.high or 20000) for dim in op.dims)), st.sampled_from([1, 2, 4, 8, 16]))
    def check(drawn, multiple):
        sizes = [max(low, size - size % multiple) for low, size in zip(op.smallest_sizes, drawn, strict=True)]
        limits = ((case, zip(sizes, case.lowest, case.highest, case.multiples, strict=True)) for case in found)
        case = next(case for case, each in limits if all(low <= s <= high and s % m == 0 for s, low, high, m in each))
        fixed = op.at(sizes)
        assert case.config.rejection(fixed, arch) is None
        plan = case.config.plan(fixed, arch)
        assert plan.workspace_size <= stated
        assert all(plan.alignments[name] >= needed for name, needed in case.plan.alignments.items())

    check()


def test_the_guess_for_few_rows_is_the_swapped_kernel():
    config = cg.candidates(LAYER, 90)[0]
    assert (config[0][1].form, config[-1][1].form, config[-1][0]) == ("swapped", "tiled", [8192])


def test_the_need_for_workspace_can_grow_as_the_shape_shrinks():
    op = cg.Gemm(m="?", n=1024, k=16384)
    assert cg.emit(op.at([16384]), "sm_80").workspace_size == 0 < cg.emit(op, "sm_80").workspace_size < 2**30


def test_empty_sizes_cost_no_slow_kernel_and_no_workspace():
    for op in (cg.Gemm(m="?", n=768, k=768), cg.Attention(batch="?", seq_q="?", seq_kv="?", **HEADS)):
        assert cg.candidates(op, 90)[0].backend == "direct"
        assert cg.emit(op, 90).workspace_size < 2**26


def test_an_unaligned_bound_keeps_the_splits():
    config = cg.candidates(cg.Gemm(m=64, n=64, k="1..4100"), 80)[0]
    assert next(own for upper, own in config if upper == [4100]).splits > 1


def test_a_workspace_without_bound_asks_for_a_range():
    with pytest.raises(ValueError, match=r"^seq_q: the workspace .* give a range"):
        cg.emit(cg.Attention(batch=1, seq_q="?", **HEADS), "sm_80", "classic")


def test_a_configuration_must_cover_its_range():
    config = cg.candidates(LAYER, 90)[0]
    with pytest.raises(ValueError, match=r"^config: its last entry must take every size"):
        cg.emit(LAYER, 90, config=config[:-1])
    assert len(cubins_of(cg.emit(LAYER, 90, config=config[-1][1]))) == 1


def test_kernels_are_compiled_once_in_a_module():
    twin = dataclasses.replace(LAYER, m="rows=1..8192", name="twin")
    fixed = dataclasses.replace(LAYER, m=8, name="fixed")
    assert cubins_of(cg.emit([LAYER, twin, fixed], 90)) == cubins_of(cg.emit(LAYER, 90))


def test_the_names_of_ranges_are_not_part_of_a_winners_key():
    assert LAYER.key == dataclasses.replace(LAYER, m="rows=1..8192").key != dataclasses.replace(LAYER, m="1..8191").key
    assert cg.Gemm(m="s=1..9", n="s=1..9", k=8).key != cg.Gemm(m="1..9", n="1..9", k=8).key


def test_sizes_come_from_shapes_or_by_name():
    op = cg.Attention(batch="1..9", seq_q="longest=1..99", heads=2, head_dim=8, varlen=True)
    shapes = {"q": (50, 2, 8), "k": (70, 2, 8), "v": (70, 2, 8), "offsets_kv": (4,), "offsets_q": (4,)}
    assert op.signature.at(shapes, {})[1] == [3, 99, 50, 70]
    tensors, sizes = op.signature.at(shapes, {"longest": 20})
    assert (tensors[-1].shape, sizes) == ((50, 2, 8), [3, 20, 50, 70])
    with pytest.raises(ValueError, match=r"^tokens: must be from 1 to 8192, got 8193"):
        LAYER.signature.at({"a": (8193, 4096), "b": (4096, 4096)}, {})


@pytest.mark.parametrize("low", [0, 1, 16, 17, 128])
def test_float8_needs_no_other_back_end_for_a_ranged_n(low):
    assert f"n: from {low} to 4096" in cg.emit(cg.Gemm(m=64, n=f"{low}..4096", k=256, dtype="float8_e4m3"), 90).header


def test_a_kernel_that_serves_several_intervals_is_scheduled_for_each():
    op, arch = cg.Gemm(m="1..8192", n=4096, k=4096), parse_arch("sm_90a")
    for upper, config in best_guess(op, arch, None):
        assert config in config.variants(op.typical_up_to(upper), arch)


@pytest.mark.parametrize(
    "op",
    [
        cg.Gemm(m="1..99", n="?", k="0..64", transpose_a=True, epilogue="acc + bias + residual"),
        cg.GemmBatched(batch="0..9", m="s=1..50", n="s=1..50", k=8, broadcast="b", ldd=64),
        cg.Attention(batch="1..9", seq_q="1..99", seq_kv="0..99", heads=4, head_dim=8, layout="bhsd", bias="bqk"),
        cg.Attention(batch="?", seq_q="1..99", heads=4, kv_heads=2, head_dim=8, layout="stacked", kv_lengths=True),
        cg.Conv2d(batch="0..9", height=5, width=6, in_channels=3, out_channels=8, kernel=3),
    ],
)
def test_a_signature_gives_the_tensors_of_the_operation_at_those_sizes(op):
    chance = random.Random(op.name)
    for _ in range(20):
        sizes = [chance.randint(dim.low, min(dim.largest, dim.low + 300)) for dim in op.signature.dims]
        fixed = op.at(sizes)
        assert op.signature.at({t.name: t.shape for t in fixed.inputs}, {}) == (list(fixed.tensors), sizes)


@pytest.mark.parametrize("n", [768, 4096, 6144, 11008, 14336, 28672])
def test_fine_intervals_end_at_every_power_of_two(n):
    op = cg.Gemm(m="1..16384", n=n, k=4096)
    assert set(intervals(op, COARSE)) <= set(intervals(op, FINE))
