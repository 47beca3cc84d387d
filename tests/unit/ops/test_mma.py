import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cutlass_gen as cg
from cutlass_gen.core.target import parse_arch
from cutlass_gen.profiler.plan import plan_search
from tests.support import SHARED_KILOBYTES, WITHOUT_WGMMA

sizes = st.integers(1, 9000)
products = st.builds(
    cg.Gemm,
    m=sizes,
    n=sizes,
    k=sizes,
    dtype=st.sampled_from(["float16", "bfloat16", "int8"]),
    transpose_a=st.booleans(),
    transpose_b=st.booleans(),
)
attentions = st.builds(
    cg.Attention,
    batch=st.integers(1, 9),
    seq_q=sizes,
    seq_kv=sizes,
    heads=st.sampled_from([2, 6, 128]),
    kv_heads=st.just(2),
    head_dim=st.integers(1, 32).map(lambda eighths: 8 * eighths),
    bias=st.sampled_from([None, "bhqk", "bk"]),
)


@settings(max_examples=40)
@given(products | attentions, st.sampled_from(WITHOUT_WGMMA), st.data())
def test_candidates_fit_the_card(op, arch, data):
    config = data.draw(st.sampled_from(cg.candidates(op, arch, "direct")))
    constants = config.plan(op, parse_arch(arch)).constants
    assert config.form == "mma"
    assert constants["resident"] * (constants["shared_memory"].size + 1024) <= (SHARED_KILOBYTES[arch] + 1) * 1024
    assert 0 < constants["resident"] * constants["threads"] <= 1536


@settings(max_examples=60)
@given(st.data())
def test_any_field_is_taken_or_refused_with_a_reason(data):
    ops = [cg.Gemm(m=99, n=512, k=512, gated=True), cg.Attention(batch=1, seq_q=99, heads=2, head_dim=64)]
    config = cg.candidates(op := data.draw(st.sampled_from(ops)), "sm_86", "direct")[0]
    name = data.draw(st.sampled_from([name for name, value in config.items() if type(value) is int]))
    value = data.draw(st.sampled_from([0, 1, 3, 7, 48, 4096]))
    try:
        code = cg.emit(op, "sm_86", config=config | {name: value}).code
    except ValueError as error:
        assert str(error).startswith("config: ")
    else:
        assert dataclasses.replace(config, **{name: value}).label in code


@pytest.mark.parametrize(
    "op",
    [
        cg.Gemm(m=4096, n=4096, k=4096),
        cg.Gemm(m=4, n=4096, k=4096),
        cg.Conv2d(batch=8, height=28, width=28, in_channels=128, out_channels=128, kernel=3),
        cg.Attention(batch=2, seq_q=2048, heads=8, head_dim=128),
    ],
    ids=lambda op: op.kind,
)
def test_the_stock_kernels_stay_in_the_race(op):
    (plan,) = plan_search(op, parse_arch("sm_80"), None, "default", None).values()
    assert {candidate.best_guess.form for candidate in plan.candidates} >= {"mma", "classic"}
    assert {config.form for config in cg.candidates(op, "sm_75")} == {"classic"}


def test_decoding_shares_keys_within_a_group_and_splits_them():
    op = cg.Attention(batch=1, seq_q=1, seq_kv=32768, heads=32, kv_heads=8, head_dim=128)
    best = cg.candidates(op, "sm_89")[0]
    assert (best.form, best.pack) == ("mma", 4) and best.splits > 8


def test_float8_needs_a_card_that_has_it():
    op = cg.Gemm(m=64, n=64, k=64, dtype="float8_e4m3")
    assert cg.candidates(op, "sm_89")[0].form == "mma"
    with pytest.raises(ValueError, match=r"^arch: .*needs sm_89 or later"):
        cg.emit(op, "sm_86,sm_89")


@pytest.mark.parametrize(("arch", "has_tcgen05_int8"), [("sm_100a", True), ("sm_103a", False), ("sm_110a", True)])
def test_blackwell_races_every_back_end_that_has_the_instruction(arch, has_tcgen05_int8):
    (plan,) = plan_search(cg.Gemm(m=64, n=512, k=512, dtype="int8"), parse_arch(arch), None, "default", None).values()
    raced = {candidate.best_guess.backend for candidate in plan.candidates}
    assert raced == {"direct", "classic", *["collective"] * has_tcgen05_int8}


@pytest.mark.parametrize("arch", WITHOUT_WGMMA)
def test_untuned_attention_is_direct(arch):
    ops = (cg.Attention(batch=1, seq_q=length, heads=8, head_dim=128, causal=True) for length in (1, 512, 2048))
    assert {cg.candidates(op, arch)[0].form for op in ops} == {"mma"}


@pytest.mark.parametrize("m", [128, 1024, "1..1024"])
@pytest.mark.parametrize("k", [1028, 8192])
def test_the_kernel_for_cards_with_less_shared_memory_asks_no_more_of_the_caller(m, k):
    fixed = cg.Gemm(m=1024, n=1024, k=k)
    stock = (config for config in cg.candidates(fixed, "sm_80", "classic") if config.splits == 1)
    widest = max(stock, key=lambda config: config.stages * config.tile_k * (config.tile_m + config.tile_n))
    op = dataclasses.replace(fixed, m=m)
    source = cg.emit(op, "sm_80", config=[[[1024], widest]] if op.dims else widest)
    assert "choose_variant" in source.code and source.workspace_size == 0
    assert f"strides [{k}, 1], aligned to {2 * widest.align_a} bytes" in source.header
