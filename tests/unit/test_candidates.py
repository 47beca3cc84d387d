import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cutlass_gen as cg
from cutlass_gen.ops.candidates import ranked
from cutlass_gen.ops.reading import legal_config
from cutlass_gen.profiler.shortlist import shortlist
from cutlass_gen.target import HOPPER, parse_arch

LAYER = cg.Gemm(m=1820, n=768, k=768)
SHARED_KILOBYTES = {"sm_75": 64, "sm_80": 163, "sm_86": 99, "sm_89": 99}
sizes = st.integers(0, 70) | st.integers(1, 2000).map(lambda size: 8 * size)


@settings(max_examples=40)
@given(sizes, sizes, sizes, st.sampled_from(["float16", "float32", "int8"]), st.booleans(), st.booleans(), st.data())
def test_every_gemm_has_candidates_that_survive_json(m, n, k, dtype, transpose_a, transpose_b, data):
    op = cg.Gemm(m=m, n=n, k=k, dtype=dtype, transpose_a=transpose_a, transpose_b=transpose_b)
    arch = data.draw(st.sampled_from([75, 80, 86, 89, 90, 100]))
    config = data.draw(st.sampled_from(cg.candidates(op, arch)))
    assert legal_config(op, parse_arch(arch), json.loads(json.dumps(config))) == config


@pytest.mark.parametrize("arch", SHARED_KILOBYTES)
def test_classic_tiles_fit_each_architecture(arch):
    needs = [c.stages * (c.tile_m + c.tile_n) * c.tile_k * 2 / 1024 for c in cg.candidates(LAYER, arch)]
    assert SHARED_KILOBYTES[arch] / 2 < max(needs) <= SHARED_KILOBYTES[arch]


def test_hopper_offers_every_style_of_direct_kernel():
    tiled = [config for config in cg.candidates(cg.Gemm(m=4096, n=3072, k=768)) if config.form == "tiled"]
    assert {config.pingpong for config in tiled} == {False, True}
    assert {(config.cluster_m, config.cluster_n) for config in tiled} == {(1, 1), (1, 2), (2, 1)}
    assert {96, 160, 192} <= {config.tile_n for config in tiled}
    few_rows = cg.candidates(cg.Gemm(m=8, n=1024, k=8192))[0]
    assert few_rows.form == "swapped" and few_rows.splits > 1


def test_an_odd_m_rules_nothing_out():
    op = cg.Gemm(m=1471, n=256, k=512)
    assert cg.candidates(op)[0].backend == "direct"
    assert {(c.align_a, c.align_b, c.align_out) for c in cg.candidates(op, "sm_80")} == {(8, 8, 8)}


def test_classic_serves_what_the_copy_engine_cannot_address():
    op = cg.Gemm(m=1, n=105, k=107)
    assert {config.backend for config in cg.candidates(op)} == {"classic"}
    with pytest.raises(ValueError, match=r"^backend: .*strides of a.*Use classic"):
        cg.candidates(op, backend="direct")


def test_a_type_that_the_architecture_lacks_is_refused():
    with pytest.raises(ValueError, match=r"^arch: .*bfloat16"):
        cg.candidates(cg.Gemm(m=8, n=8, k=8, dtype="bfloat16"), "sm_75")


def test_architecture_spellings():
    assert {parse_arch(name) for name in (90, "sm90", "9.0", "sm_90", "SM_90a")} == {HOPPER}
    with pytest.raises(ValueError, match=r"^arch: 'sm_70' is not one of"):
        parse_arch("sm_70")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tile_m": "128; exit(1)"}, "tile_m: expected a whole number"),
        ({"stages": 60}, "shared memory"),
        ({"tile_n": 100}, "multiple of 16"),
        ({"form": "../other"}, "backend and form"),
        ({"flags": 1}, "'flags' is not one of"),
    ],
)
def test_a_bad_configuration_is_refused_before_any_source(change, cause):
    with pytest.raises(ValueError, match=f"^config: .*{cause}"):
        cg.emit(LAYER, config=cg.candidates(LAYER)[0] | change)


def test_a_wider_effort_covers_more():
    estimates = ranked(LAYER, HOPPER)
    default, widest = (
        [
            config
            for contender in shortlist(LAYER, HOPPER, estimates, effort)
            for group in contender.groups
            for config in group
        ]
        for effort in ("default", "max")
    )
    assert default[0] == next(iter(estimates))
    assert set(default) < set(widest) == set(cg.candidates(LAYER, 90))
