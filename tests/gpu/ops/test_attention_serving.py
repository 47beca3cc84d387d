"""Paged and float8 caches, score expressions, sinks and lse, on every kernel that takes them."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

import cutlass_gen as cg
from cutlass_gen.runtime import driver
from tests.gpu.harness import GUARD, Guarded, Libraries, assert_close, random_arguments, spoil_unused_slots
from tests.support import kernels_of, on_hopper_and_mma

HEADS = {"heads": 6, "kv_heads": 2, "head_dim": 64}
FLOAT8 = {"kv_dtype": "float8_e4m3"}
ALIBI = {"score": "score + slope * (k_index - q_index)", "operands": {"slope": "h:float32"}}
SCORES = {"capped": {"score": "2 * tanh(score / 2)"}, "alibi": ALIBI}
EVERY_OPERAND = {
    "score": "where(k_index <= q_index + 100, cap * tanh(score / cap), lift * k_index / 512) + each - one * shift",
    "operands": {"cap": "scalar", "lift": "b", "each": "bh:float32", "one": ":float16", "shift": "h:bfloat16"},
}
MIXED = {"batch": 5, "seq_q": 700, "seq_kv": 40000, "causal": "bottom_right", "varlen": True, "pages": "1..4000"}


def cases():
    cache = {"batch": 6, "seq_q": 2, "seq_kv": 1100, "lse": True, **HEADS}
    for size in (2**power for power in range(10)):
        layout = ("bshd", "bhsd")[size.bit_length() % 2]
        yield cg.Attention(**cache, page_size=size, layout=layout, name=f"pages{size}")
    yield cg.Attention(**cache, page_size=16, page_stride=2 * 16 * 136, ldk=136, name="pages_of_a_pool")
    yield cg.Attention(**cache, page_size=16, dtype="float32", sinks=True, name="pages_float32")
    for dtype in ("float16", "bfloat16"):
        yield cg.Attention(**cache, page_size=16, dtype=dtype, **FLOAT8, name=f"pages_float8_{dtype}")
        one_key = {"batch": 4, "seq_q": 1, "heads": 1, "head_dim": 64, "scale": 1, "lse": True}
        yield cg.Attention(**one_key, dtype=dtype, **FLOAT8, name=f"values_{dtype}")
    for window in (None, 300):
        yield cg.Attention(**MIXED, **HEADS, page_size=16, window=window, lse=True, name=f"mixed_{window}")
    yield cg.Attention(**MIXED | {"pages": "?"}, **HEADS, page_size=4, window=300, **FLOAT8, name="mixed_float8")
    for name, score in SCORES.items():
        yield cg.Attention(**cache, page_size=16, causal="bottom_right", bias="bk", **score, name=f"hidden_{name}")
    yield cg.Attention(**cache | {"seq_q": 150}, kv_lengths=True, causal="bottom_right", sinks=True, name="sinks")
    yield cg.Attention(batch=3, seq_q=90, seq_kv=300, **HEADS, **EVERY_OPERAND, lse=True, name="operands")
    yield cg.Attention(**cache | {"batch": 300, "seq_kv": 2000}, page_size=8, pages=900, name="many")
    for size in (1, 16):
        yield cg.Attention(**cache, page_size=size, pages="?", name=f"huge_{size}")


CONFIGS = on_hopper_and_mma(cases())
# As stored winners have it, with the same splits for every sequence.
CONFIGS |= {
    dataclasses.replace(op, name=f"{op.name}_evenly"): dataclasses.replace(config, balanced=False, splits=3)
    for op, config in CONFIGS.items()
    if op.name.startswith(("pages16", "pages2_", "sinks", "mixed_300")) and config.get("balanced")
}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return Libraries(CONFIGS, "attention_serving", tmp_path_factory.mktemp("serving"))


def with_lengths(op, keys, queries=None, seed=0):
    """Pages are shuffled, and all else in the pool and the table is NaN and -1."""
    random, arguments = np.random.default_rng(seed), random_arguments(op, seed)
    for role in "kv":
        arguments[role][...] = random.normal(size=arguments[role].shape)
    arguments["lengths_kv"] = np.int32(keys)
    if op.is_paged:
        table = arguments["page_table"]
        is_used = np.arange(table.shape[1]) * op.page_size < arguments["lengths_kv"][:, None]
        table[...], table[is_used] = -1, np.resize(random.permutation(len(arguments["k"])), is_used.sum())
    if queries:
        arguments |= {"offsets_q": np.cumsum([0, *queries], dtype=np.int32), "q": arguments["q"][: sum(queries)]}
    spoil_unused_slots(op, arguments)
    return arguments


def test_the_direct_kernels_split_these_caches():
    direct = (config for op, config in CONFIGS.items() if op.has_lengths and config.backend == "direct")
    assert all(config.form == "clustered" or config.splits > 1 for config in direct)


@pytest.mark.parametrize("name", [op.name for op in CONFIGS if op.name.startswith("pages")])
def test_shuffled_and_shared_pages_at_the_edges_of_lengths(library, name):
    op = library.module[name].op
    arguments = with_lengths(op, [0, 1, op.page_size, op.page_size + 1, 1100, 1])
    arguments["page_table"][5], arguments["lengths_kv"][5] = arguments["page_table"][4], 777
    library.call(name, arguments).assert_right()


@pytest.mark.parametrize("name", kernels_of("values", CONFIGS))
def test_every_float8_is_read_exactly(library, name):
    op = library.module[name].op
    cached = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).reshape(4, 1, 1, 64)
    cached = np.where(np.isnan(cached), 0, cached).astype(cached.dtype)
    scales = {"k_scale": np.array(0.5, np.float32), "v_scale": np.array(-2, np.float32)}
    call = library.call(name)
    for column in range(64):
        q = np.broadcast_to(np.arange(64) == column, cached.shape).astype(op.element_type.numpy)
        call.set_arguments({"q": q, "k": cached, "v": cached, **scales})
        out, lse = call.result()
        np.testing.assert_allclose(lse.ravel(), 0.5 * cached[..., column].astype(float).ravel(), rtol=0, atol=1e-4)
        np.testing.assert_array_equal(out.astype(float), -2 * cached.astype(float))


@pytest.mark.parametrize("name", kernels_of("mixed", CONFIGS))
def test_prefill_and_decoding_in_one_launch(library, name):
    op = library.module[name].op
    arguments = with_lengths(op, [5000, 1, 700, 9, 40000], queries=[1, 1, 700, 0, 3])
    if op.window:  # A server frees the pages that a window has left.
        arguments["page_table"][4, : (40000 - 3 - 299) // op.page_size] = -1
        freed = arguments["page_table"][0, : (5000 - 300) // op.page_size]
        arguments["k"][freed] = arguments["v"][freed] = np.nan
    call = library.call(name, arguments)
    call.assert_right()
    from_python = library.module[name](**arguments)
    np.testing.assert_array_equal(*(own[-1] if op.lse else own for own in (from_python, call.outputs())))


@pytest.mark.parametrize("name", kernels_of("mixed_None", CONFIGS))
def test_one_captured_graph_serves_every_batch(library, name):
    op, stream = library.module[name].op, driver.new_stream()
    batches = (
        ([700, 30, 2000, 0, 64], [700, 1, 1, 0, 18]),
        ([1, 40000, 16, 17, 5000], [1, 1, 16, 2, 700]),
        ([3000, 3000, 3000, 3000, 3000], [144, 144, 144, 144, 144]),
    )
    call = library.call(name, with_lengths(op, *batches[0]))
    graph = driver.CudaGraph(stream, lambda: call.launch(stream))
    for seed, batch in enumerate(batches):
        call.set_arguments(with_lengths(op, *batch, seed=seed))
        graph.replay()
        assert_close(op, call.outputs(stream), call.arguments)


@pytest.mark.parametrize("name", kernels_of("hidden", CONFIGS))
def test_hidden_keys_stay_hidden_and_halves_merge_by_lse(library, name):
    op = library.module[name].op
    arguments = with_lengths(op, [1100, 1, 2, 500, 900, 64])
    arguments |= {"slope": np.float32(2) ** -np.arange(3, 9, dtype=np.float32)} if op.operands else {}
    whole, whole_lse = library.call(name, arguments).result()
    assert_close(op, (whole, whole_lse), arguments)
    is_early = np.arange(1100) < 450
    halves = [
        library.call(name, arguments | {"bias": np.where(is_shown, arguments["bias"], -np.inf)}).result()
        for is_shown in (is_early, ~is_early)
    ]
    assert np.isneginf(halves[1][1][[1, 2, 5]]).all() and not halves[1][0][[1, 2, 5]].any()
    np.testing.assert_allclose(np.logaddexp(halves[0][1], halves[1][1]), whole_lse, atol=1e-4)
    shares = (np.exp(lse - np.nan_to_num(whole_lse)).mT[..., None] for _, lse in halves)
    np.testing.assert_allclose(
        sum(out * share for (out, _), share in zip(halves, shares, strict=True)), whole, atol=4e-3
    )


@pytest.mark.parametrize("name", kernels_of("sinks", CONFIGS))
def test_a_sink_counts_once_and_is_all_that_an_empty_row_has(library, name):
    arguments = with_lengths(library.module[name].op, [1100, 0, 100, 150, 700, 1])
    arguments["sinks"] = np.float32([7, -np.inf, 0, 200, -200, 3])
    call = library.call(name, arguments)
    call.assert_right()
    out, lse = call.outputs()
    assert not out[1].any() and not out[2, :50].any()
    np.testing.assert_array_equal(lse[1].T, np.tile(arguments["sinks"], (150, 1)))


@pytest.mark.parametrize("name", [*kernels_of("operands", CONFIGS), *kernels_of("many", CONFIGS)])
def test_every_kind_of_operand_and_many_sequences(library, name):
    op = library.module[name].op
    skewed = [2000 if index % 97 == 96 else index % 11 for index in range(op.batch)]
    library.call(name, with_lengths(op, skewed) if op.is_paged else None).assert_right()


@pytest.mark.parametrize("name", kernels_of("huge", CONFIGS))
def test_the_last_pages_of_a_pool_of_over_two_billion_elements(library, name):
    op = library.module[name].op
    arguments = with_lengths(op, [1100] * 6)  # Which takes every page.
    call, used = library.call(name, arguments), len(arguments["k"])
    pages = 2**31 // arguments["k"][0].size + used
    pools = {role: Guarded(pages * arguments[role][0].nbytes) for role in "kv"}
    for role, pool in pools.items():
        pool.buffer.upload(arguments[role].reshape(-1).view(np.uint8), 0, GUARD + pool.size - arguments[role].nbytes)
    call.memory["page_table"].write(arguments["page_table"] + pages - used)
    assert call.launch(pages=pages, **{role: pool.pointer for role, pool in pools.items()}) == 0
    assert_close(op, call.outputs(), arguments)


def garbage(op, arguments, random):
    """Anything at all in every index."""
    extremes = np.int32([-(2**31), -1, 0, 1, 7, 600, len(arguments["k"]), 2**30, 2**31 - 1])
    names = op.sample_indices(random)
    return arguments | {name: random.choice(extremes, arguments[name].shape) for name in names}


@pytest.mark.parametrize("name", [op.name for op in CONFIGS if op.name.startswith(("pages16", "pages1_", "mixed"))])
def test_garbage_on_the_device_stays_within_the_tensors(library, name):
    op, random = library.module[name].op, np.random.default_rng(0)
    arguments = with_lengths(op, [1] * op.batch)
    arguments |= {role: np.ones_like(arguments[role]) for role in "kv"}
    call = library.call(name, arguments)
    for _ in range(8):
        call.set_arguments(garbage(op, arguments, random))
        call.out.write(0)
        found = call.result()  # Guards hold NaN, so a stray read would show.
        assert np.isfinite((found[0] if op.lse else found).astype(float)).all()


@pytest.mark.parametrize("name", kernels_of("pages16", CONFIGS))
def test_garbage_in_one_sequence_spares_the_others(library, name):
    op = library.module[name].op
    arguments = with_lengths(op, [1100, 5, 700, 0, 16, 900])
    spoilt = {name: arguments[name].copy() for name in ("page_table", "lengths_kv")}
    spoilt["page_table"][2], spoilt["lengths_kv"][2] = 2**31 - 1, 2**31 - 1
    found, expected = library.call(name, arguments | spoilt).result()[0], op.reference(**arguments)[0]
    np.testing.assert_allclose(np.delete(found, 2, axis=0), np.delete(expected, 2, axis=0), atol=3e-3)
