"""examples/continuous_batching.py on the GPU."""

import pytest

from examples import continuous_batching as example

pytest.importorskip("torch")


def test_one_captured_graph_serves_every_batch():
    step = example.CapturedStep(tune=False)
    for seed in range(2):
        requests = example.drawn_requests(16, seed)
        example.serve(requests, step)
        example.check(requests)
