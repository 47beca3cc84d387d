"""The scheduler of examples/continuous_batching.py, over a graph on the CPU."""

import numpy as np
import pytest

import cutlass_gen as cg
from cutlass_gen import graph as G
from examples import continuous_batching as example


def test_a_served_batch_matches_its_requests_run_one_at_a_time():
    g, shapes = G.Graph("step"), example.empty_batch()
    names = ("q", "offsets_q", "lengths_kv", "page_table")
    inputs = {name: g.input(name, shapes[name].shape, shapes[name].dtype.name) for name in names}
    cache = g.input("pool", example.POOL, "float16")
    g.output("out", G.attention(k=cache[:, 0], v=cache[:, 1], causal="bottom_right", **inputs))
    model, pool, counts = cg.build(g, "cpu"), np.full(example.POOL, np.nan, np.float16), []

    def step(batch):
        counts.append(np.diff(batch["offsets_q"]))
        pool[batch["page"], :, batch["slot"]] = batch["kv"]
        return model(pool=pool, **{name: batch[name] for name in names})["out"]

    requests = example.drawn_requests(10)
    assert example.serve(requests, step) == len(counts)
    example.check(requests)
    assert any(1 in own and own.max() > 1 for own in counts), "no step mixed decoding with a prompt"
    assert sum(len(request.pages) for request in requests) > example.PAGES, "no page was used again"
    requests[-1].out[-1] = requests[-1].out[-2]
    with pytest.raises(AssertionError):
        example.check(requests)
