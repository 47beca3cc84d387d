import dataclasses
import random

import pytest

import cutlass_gen as cg
from tests.gpu.harness import Library
from tests.gpu.sweep import assert_chain_needs_no_waits, compiling_sweeps, distinct_binaries
from tests.support import build_each, first_of_each_kernel

SHAPES_PER_KIND = 40
BOTH = {"tiled": 8, "classic": 1}
SERVING = {"causal": "bottom_right", "varlen": True, "lse": True, "dtype": "bfloat16"}
ALIBI = {"score": "score + slope * (k_index - q_index) / 16", "operands": {"slope": "bh:float32"}}
FLOAT8, CAPPED = {"kv_dtype": "float8_e4m3"}, {"score": "3 * tanh(score / 3)"}
KINDS = {
    "plain": ({"head_dim": 64, "dtype": "bfloat16"}, {"tiled": 18, "classic": 1}),
    "causal": ({"head_dim": 128, "causal": "top_left", "layout": "bhsd"}, {"tiled": 18}),
    "window": ({"head_dim": 80, "head_dim_v": 136, "causal": "bottom_right", "window": 1, "bias": "bhqk"}, BOTH),
    "packed": ({"head_dim": 40, "causal": "bottom_right", "varlen": True, "bias": "bhk"}, BOTH),
    "cache": ({"head_dim": 256, "causal": "bottom_right", "kv_lengths": True, "scale": -0.05}, {"tiled": 6}),
    "stacked": ({"head_dim": 96, "layout": "stacked", "varlen": True, "kv_lengths": True}, {"tiled": 6}),
    "shared_bias": ({"head_dim": 32, "bias": "qk", "dtype": "bfloat16"}, {"tiled": 6}),
    "float32": ({"head_dim": 72, "dtype": "float32", "causal": "top_left", "window": 1}, {"classic": 2}),
    "pages": ({"head_dim": 128, "page_size": 16, "sinks": True, **SERVING}, BOTH),
    "long_pages": ({"head_dim": 64, "page_size": 256, "layout": "bhsd", "bias": "hqk", **CAPPED}, {"tiled": 5}),
    "token_pages": ({"head_dim": 72, "head_dim_v": 200, "page_size": 1, "window": 1, **SERVING, **ALIBI}, {"tiled": 5}),
    "float8_pages": ({"head_dim": 128, "page_size": 4, **SERVING, **FLOAT8}, {"tiled": 6}),
    "float8": ({"head_dim": 176, "head_dim_v": 48, "bias": "bk", "sinks": True, **FLOAT8, **CAPPED}, {"tiled": 4}),
}


def seeds(fields):
    return [cg.Attention(batch=2, seq_q=1024, heads=4, **fields)]


def ragged(fields, chance):
    """Many tiles to a block with very few keys is as likely as the reverse."""
    batch, kv_heads, group = chance.choice((1, 2, 5, 60)), chance.choice((1, 3)), chance.choice((1, 1, 3, 4, 32, 71))
    most = 300 if batch * group > 20 else 1500
    seq_q, seq_kv = (chance.randint(1, chance.choice((3, 70, most, most))) for _ in range(2))
    seq_kv = seq_q if fields.get("layout") == "stacked" else -(-seq_kv // 8) * 8 if "bias" in fields else seq_kv
    sizes = {"batch": batch, "seq_q": seq_q, "seq_kv": seq_kv, "heads": kv_heads * group, "kv_heads": kv_heads}
    window = {"window": chance.randint(1, chance.choice((5, most)))} if "window" in fields else {}
    return cg.Attention(**sizes, **fields | window)


def reschedule(op, config, chance):
    choices = {"pack": [min(op.group, pack) for pack in (1, 2, 3, 4, 16, 64)], "splits": (1, 1, 1, 2, 11)}
    choices |= {"splits": (1, 2, 7, 132, 132, 1000)} if config.get("balanced") else {}
    choices |= {"section": (1, 2, 7, 1000), "counter": (False, True), "overlap": (False, True)}
    choices["cluster"] = (1, 2, 4, 8)
    return dataclasses.replace(config, **{name: chance.choice(choices[name]) for name in config.run_time_fields})


@pytest.fixture(scope="module")
def sweep_of():
    with compiling_sweeps(KINDS, seeds) as sweeps:
        yield sweeps


@pytest.mark.parametrize("kind", KINDS)
def test_random_candidates_on_ragged_shapes(sweep_of, kind):
    sweep_of(kind).run(SHAPES_PER_KIND, ragged, reschedule)


DECODING = {
    kind: (fields, {"clustered": 1 if kind == "cache" else 2})
    for kind, (fields, _) in KINDS.items()
    if kind not in ("stacked", "float32")
}


@pytest.fixture(scope="module")
def decoding_sweep_of():
    def seeds(fields):
        return [cg.Attention(batch=2, seq_q=3, seq_kv=1024, heads=4, **fields)]

    with compiling_sweeps(DECODING, seeds) as sweeps:
        yield sweeps


@pytest.mark.parametrize("kind", DECODING)
def test_random_clusters_on_ragged_shapes(decoding_sweep_of, kind):
    decoding_sweep_of(kind).run(SHAPES_PER_KIND, ragged, reschedule)


def test_each_launch_of_a_chain_sees_the_previous_output(tmp_path):
    chance, op = random.Random(0), cg.Attention(batch=5, seq_q=600, heads=8, head_dim=64, causal=True)
    schedules = ({}, {"counter": True}, {"splits": 3}, {"splits": 2, "counter": True})
    configs = {}
    for config in distinct_binaries([op], {"tiled": 2}, chance):
        for schedule in schedules:
            plain = {"splits": 1, "counter": False, "overlap": True}
            configs[dataclasses.replace(op, name=f"chain{len(configs)}")] = config | plain | schedule
    few = cg.Attention(batch=2, seq_q=16, heads=8, head_dim=64, causal=True, name="clustered")
    configs[few] = first_of_each_kernel(few)["clustered"]
    library = Library(build_each(configs, "attention_chains"), tmp_path)
    for name in library.module:
        assert_chain_needs_no_waits(
            library.call(name), ("q", "out", "k"), lambda previous, out, older: {"q": previous, "k": older, "out": out}
        )
