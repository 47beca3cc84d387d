import dataclasses
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cutlass_gen as cg
from cutlass_gen.core.target import ARCHS, HOPPER, Gpu, parse_arch
from cutlass_gen.ops.candidates import ranked
from cutlass_gen.ops.config_parsing import legal_config
from cutlass_gen.profiler.plan import plan_search
from tests.support import SHARED_KILOBYTES

LAYER = cg.Gemm(m=1820, n=768, k=768)

sizes = st.integers(0, 70) | st.integers(1, 2000).map(lambda size: 8 * size)


@settings(max_examples=40)
@given(sizes, sizes, sizes, st.sampled_from(["float16", "float32", "int8"]), st.booleans(), st.booleans(), st.data())
def test_every_gemm_has_candidates_that_survive_json(m, n, k, dtype, transpose_a, transpose_b, data):
    op = cg.Gemm(m=m, n=n, k=k, dtype=dtype, transpose_a=transpose_a, transpose_b=transpose_b)
    arch = data.draw(st.sampled_from([arch.name for arch in ARCHS]))
    config = data.draw(st.sampled_from(cg.candidates(op, arch)))
    assert legal_config(op, parse_arch(arch), json.loads(json.dumps(config))) == config


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_86", "sm_87", "sm_89", "sm_120"])
def test_classic_tiles_fit_each_architecture(arch):
    needs = [c.stages * (c.tile_m + c.tile_n) * c.tile_k * 2 / 1024 for c in cg.candidates(LAYER, arch, "classic")]
    assert SHARED_KILOBYTES[arch] / 2 < max(needs) <= SHARED_KILOBYTES[arch]


def test_hopper_offers_every_style_of_direct_kernel():
    tiled = [config for config in cg.candidates(cg.Gemm(m=4096, n=3072, k=768)) if config.form == "tiled"]
    assert {config.pingpong for config in tiled} == {False, True}
    assert {(config.cluster_m, config.cluster_n) for config in tiled} == {(1, 1), (1, 2), (2, 1)}
    assert {96, 160, 192} <= {config.tile_n for config in tiled}
    few_rows = cg.candidates(cg.Gemm(m=8, n=1024, k=8192))[0]
    assert few_rows.form == "swapped" and few_rows.splits > 1


@settings(max_examples=25)
@given(st.integers(1, 3000), st.booleans())
def test_transposed_tiles_share_the_rows_evenly(m, transpose_a):
    op = cg.Gemm(m=m, n=2048, k=512, transpose_a=transpose_a, lda=3008)
    heights = {config.tile_m for config in cg.candidates(op, 90) if config.get("transposed")}
    assert heights and all(-m % height < 16 * -(-m // height) for height in heights)
    assert not transpose_a or all(height % 16 == 0 for height in heights)


def test_only_a_single_wave_leaves_room_for_the_next_kernel():
    def halves(op):
        tiled = (config for config in cg.candidates(op, 90) if config.form == "tiled")
        return [config for config in tiled if config.shared_memory(op).size < HOPPER.shared_memory / 2]

    assert halves(cg.Gemm(m=512, n=512, k=512))[0].early
    assert not halves(cg.Gemm(m=8192, n=8192, k=512))


def test_an_odd_m_rules_nothing_out():
    op = cg.Gemm(m=1471, n=256, k=512)
    assert cg.candidates(op)[0].backend == "direct"
    assert {(c.align_a, c.align_b, c.align_out) for c in cg.candidates(op, "sm_80", "classic")} == {(8, 8, 8)}


@pytest.mark.parametrize(
    ("fields", "packed", "plain_stores"),
    [
        ({}, "", False),
        ({"k": 1001}, "ab", False),
        ({"k": 1001, "lda": 1008}, "b", False),
        ({"n": 1003}, "", True),
        ({"n": 1003, "transpose_b": False}, "b", True),
        ({"m": 1001, "transpose_a": True}, "a", False),
        ({"n": 1004, "gated": True, "out_dtype": "float32"}, "b", False),
        ({"dtype": "int8", "transpose_b": False}, "b", False),
        ({"dtype": "float8_e4m3", "transpose_a": True}, "a", False),
        ({"dtype": "float32", "math": "tf32"}, "", False),
        ({"dtype": "float32", "transpose_a": True}, "b", False),
    ],
)
def test_only_what_tma_cannot_address_takes_a_detour(fields, packed, plain_stores):
    op = cg.Gemm(**{"m": 2000, "n": 1024, "k": 1024} | fields)
    assert cg.candidates(op, 90)[0].backend == "direct"
    config = next(config for config in cg.candidates(op, 90) if config.form == "tiled")
    assert ("a" * config.pack_a + "b" * config.pack_b, config.plain_stores) == (packed, plain_stores)
    least = sum(matrix.dtype.bytes_for(matrix.size) for matrix in op.matrices if matrix.name in set(packed))
    assert least <= cg.emit(op, 90, config=config).workspace_size <= 1.6 * least
    for field in [f"pack_{name}" for name in packed] + ["plain_stores"] * plain_stores:
        with pytest.raises(ValueError, match=f"^config: .*{field}"):
            cg.emit(op, 90, config=config | {field: False})


def test_few_tiles_and_a_long_k_fill_the_card():
    op = cg.Gemm(m=96, n=320, k=150_000)
    best = cg.candidates(op, 90)[0]
    assert best.form == "split" and 100 < -(-op.m // best.tile_m) * -(-op.n // best.tile_n) * best.splits <= 132


@pytest.mark.parametrize(
    "op",
    [
        cg.Gemm(m="?", n=1003, k=1001),
        cg.Gemm(m="1..1000000", n=1003, k=1001),
        cg.Gemm(m="1..65536", n=4096, k="1..65536"),
        cg.Gemm(m="1..2000000000", n=1024, k=1001),
        cg.GemmBatched(batch="1..65536", m=512, n=512, k=512, dtype="float32"),
        cg.GemmBatched(batch="?", m=512, n=512, k=77),
        cg.GemmBatched(batch=4096, m=512, n=8, k=1001, batch_stride_a=1001),
        cg.Conv2d(batch="1..4096", height=224, width=224, in_channels=3, out_channels=768, kernel=14, stride=14),
    ],
    ids=lambda op: op.summary,
)
def test_copies_of_inputs_never_make_the_workspace_huge(op):
    assert cg.emit(op, 90).workspace_size < 2**28 + 2**23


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
        ({"tile_n": 100, "transposed": False}, "multiple of 16"),
        ({"tile_n": 100, "transposed": True}, "a tile_n of 64, 128, 192 or 256"),
        ({"form": "../other"}, "backend and form"),
        ({"flags": 1}, "'flags' is not one of"),
    ],
)
def test_a_bad_configuration_is_refused_before_any_source(change, cause):
    with pytest.raises(ValueError, match=f"^config: .*{cause}"):
        cg.emit(LAYER, config=cg.candidates(LAYER)[0] | change)


def searched(op, effort, backend=None):
    plans = plan_search(op, HOPPER, backend, effort, None).values()
    return [config for plan in plans for each in plan.candidates for group in each.groups for config in group]


def test_a_wider_effort_covers_more():
    default, widest = searched(LAYER, "default"), searched(LAYER, "max")
    assert default[0] == cg.candidates(LAYER, 90)[0]
    assert set(default) < set(widest) == set(cg.candidates(LAYER, 90))


@pytest.mark.parametrize("m", [4096, "4000..4096"])
@pytest.mark.parametrize(
    "fields", [{}, {"dtype": "float8_e4m3"}, {"dtype": "int8"}, {"dtype": "float32", "math": "tf32"}]
)
def test_collective_does_not_compete_by_default_on_hopper(m, fields):
    op = cg.Gemm(m=m, n=4096, k=4096, **fields)
    assert "collective" not in {config.backend for config in searched(op, "default")}
    assert "collective" in {config.backend for config in searched(op, "max")}
    assert {config.backend for config in searched(op, "default", "collective")} == {"collective"}
    assert "CollectiveBuilder" not in cg.emit(op, "sm_90a").code
    assert "CollectiveBuilder" in cg.emit(op, "sm_100a").code


def test_collective_offers_every_schedule():
    found = cg.candidates(cg.GemmBatched(batch=2, m=256, n=512, k=8192), "sm_90a", "collective")
    assert {(c.pingpong, c.stream_k, c.splits > 1) for c in found} == {(1, 0, 0), (0, 0, 0), (0, 1, 0), (0, 1, 1)}
    assert {(c.cluster_m, c.cluster_n) for c in found} == {(1, 1), (2, 1), (1, 2)}


@pytest.mark.parametrize(
    ("fields", "backend", "message"),
    [
        ({"k": 0}, "direct", "backend: .*every size to be from 1.* Use classic"),
        ({"dtype": "float32"}, "collective", "backend: .*only with math tf32. Use classic"),
        ({"dtype": "int8", "transpose_b": False}, "collective", "backend: .*transpose_b=True.*Use classic"),
        ({"n": 61, "ldd": 64}, "collective", "backend: .*rows of out.*Use classic or direct"),
        ({"dtype": "float8_e4m3"}, "classic", "backend: .*float8_e4m3. Use collective or direct"),
        ({"dtype": "float8_e4m3", "k": 40}, "collective", "backend: .*strides of a to be multiples of 16.*Use direct"),
        ({"dtype": "float8_e4m3", "k": "0..64", "lda": 64, "ldb": 64}, None, "arch: .*every size to be from 1"),
    ],
)
def test_a_rejection_names_the_back_ends_that_can(fields, backend, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        cg.emit(cg.Gemm(**{"m": 64, "n": 64, "k": 64} | fields), "sm_90a", backend)


def test_the_search_fills_the_multiprocessors_that_the_card_has():
    op = cg.Attention(batch=1, seq_q=1, seq_kv=65536, heads=2, head_dim=128)
    for count in (16, 78, 114, 132):
        best = next(iter(ranked(op, Gpu(0, "Part of a card", 90, 0, count, (13, 0)).arch)))
        assert best.splits * op.heads % count == 0


@pytest.mark.parametrize("multiprocessors", [8, 14, 16])
def test_a_small_part_of_a_card_has_candidates(multiprocessors):
    assert ranked(LAYER, dataclasses.replace(HOPPER, multiprocessors=multiprocessors), "direct")


def test_wide_reads_are_tried_only_where_b_is_one_long_stream():
    def tried(**sizes):
        op = cg.Gemm(**sizes, k=2048)
        first = next(config for config in cg.candidates(op, 90) if config.form == "tiled")
        variants = list(first.variants(op, HOPPER))
        assert list(variants[-1].variants(op, HOPPER)) == variants
        assert len({config.compiled_fields for config in variants}) == 1
        return [config.label for config in variants if config.get("wide_reads")]

    (label,) = tried(m=4, n=100_000)
    assert label.endswith(", wide reads")
    assert tried(m=4, n=2048) == tried(m=5000, n=100_000) == []


def test_each_long_interval_of_a_range_times_tiles_shared_and_taken_in_turns():
    plans = plan_search(cg.Gemm(m="2000..7000", n=5120, k=3584), HOPPER, None, "default", None)
    for plan in plans.values():
        assert {own.best_guess.get("pingpong") for own in plan.candidates} >= {False, True}
