"""One attention layer of a server: requests come and go, and every step is a replay of one CUDA graph. Needs PyTorch.

A step mixes chunks of prompts with decoding. Random q, k and v stand in for the rest of the model.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

import cutlass_gen as cg

HEADS, KV_HEADS, WIDTH = 8, 2, 64
PAGES, PAGE_SIZE = 64, 16
SEQUENCES, TOKENS, LONGEST = 6, 128, 512  # The most in a step, and the most keys in a sequence.
SPARE_PAGE = 0  # A step's unused tokens are written there.
POOL = (PAGES, 2, PAGE_SIZE, KV_HEADS, WIDTH)  # FlashInfer's layout: a page's keys, then its values.

Array = NDArray[Any]
Step = Callable[[dict[str, Array]], Array]  # Stores a batch's k and v in the pool, and gives its attention.

ATTENTION = cg.Attention(
    batch=SEQUENCES,
    seq_q=TOKENS,
    seq_kv=LONGEST,
    heads=HEADS,
    kv_heads=KV_HEADS,
    head_dim=WIDTH,
    causal="bottom_right",
    varlen=True,
    page_size=PAGE_SIZE,
    pages=PAGES,
    page_stride=2 * PAGE_SIZE * KV_HEADS * WIDTH,
)


@dataclass
class Request:
    arrival: int  # A step's number.
    prompt: int  # Its first tokens. The others are decoded one at a time.
    q: Array
    kv: Array
    pages: list[int] = field(default_factory=list)
    out: list[Array] = field(default_factory=list)  # For each token so far.


def drawn_requests(count: int, seed: int = 0) -> list[Request]:
    random, requests = np.random.default_rng(seed), []
    for arrival in sorted(random.integers(4 * count, size=count).tolist()):
        prompt, answer = random.integers(1, (LONGEST - 40, 40)).tolist()
        q, kv = (random.normal(size=(prompt + answer, *heads, WIDTH)) for heads in ((HEADS,), (2, KV_HEADS)))
        requests.append(Request(arrival, prompt, q.astype(np.float16), kv.astype(np.float16)))
    return requests


def empty_batch() -> dict[str, Array]:
    """Shapes never change. Unused sequences have no queries and no keys."""
    return {
        "q": np.zeros((TOKENS, HEADS, WIDTH), np.float16),
        "kv": np.zeros((TOKENS, 2, KV_HEADS, WIDTH), np.float16),
        "page": np.full(TOKENS, SPARE_PAGE),  # Where each token's k and v go.
        "slot": np.zeros(TOKENS, int),
        "offsets_q": np.zeros(SEQUENCES + 1, np.int32),
        "lengths_kv": np.zeros(SEQUENCES, np.int32),
        "page_table": np.full((SEQUENCES, LONGEST // PAGE_SIZE), -1, np.int32),
    }


def next_batch(running: list[Request]) -> dict[str, Array]:
    """Each request gets one token, and prompts take what is left, in the order of arrival."""
    batch, start, spare = empty_batch(), 0, TOKENS - len(running)
    for index, request in enumerate(running):
        done = len(request.out)
        count = int(np.clip(request.prompt - done, 1, 1 + spare))
        positions, rows = np.arange(done, done + count), slice(start, start + count)
        batch["q"][rows], batch["kv"][rows] = request.q[positions], request.kv[positions]
        batch["page"][rows], batch["slot"][rows] = np.take(request.pages, positions // PAGE_SIZE), positions % PAGE_SIZE
        batch["page_table"][index, : len(request.pages)] = request.pages
        batch["lengths_kv"][index] = done + count
        start, spare = start + count, spare - (count - 1)
        batch["offsets_q"][index + 1 :] = start
    return batch


def serve(requests: Iterable[Request], step: Step) -> int:
    """Fills in each request's `out`, and returns the number of steps."""
    waiting, running, free, now = deque(requests), list[Request](), list(range(SPARE_PAGE + 1, PAGES)), 0
    while waiting or running:
        # A request reserves all its pages as it starts, so none has to be evicted.
        while waiting and waiting[0].arrival <= now and len(running) < SEQUENCES:
            if (needed := -(-len(waiting[0].q) // PAGE_SIZE)) > len(free):
                break
            running.append(waiting.popleft())
            running[-1].pages = [free.pop() for _ in range(needed)]
        batch = next_batch(running)
        for request, rows in zip(running, np.split(step(batch), batch["offsets_q"][1:]), strict=False):
            request.out.extend(rows)
            if len(request.out) == len(request.q):
                free += request.pages
        running, now = [request for request in running if len(request.out) < len(request.q)], now + 1
    return now


class CapturedStep:
    """The kernel reads the table, the lengths and the offsets as it runs, so nothing is planned on the host."""

    def __init__(self, tune: bool = True) -> None:
        import torch

        self.kernel, self.graph = cg.build(ATTENTION, tune=tune), torch.cuda.CUDAGraph()
        self.pool = torch.full(POOL, torch.nan, dtype=torch.float16, device="cuda")  # Unused slots may hold anything.
        self.batch = {name: torch.tensor(array, device="cuda") for name, array in empty_batch().items()}
        self.launch(**self.batch)  # What is loaded on first use must not be captured.
        with torch.cuda.graph(self.graph):
            self.out = self.launch(**self.batch)

    def launch(self, q: Any, kv: Any, page: Any, slot: Any, **indices: Any) -> Any:
        self.pool[page, :, slot] = kv
        return self.kernel(q, self.pool[:, 0], self.pool[:, 1], **indices)

    def __call__(self, batch: dict[str, Array]) -> Array:
        for name, tensor in self.batch.items():
            tensor.copy_(tensor.new_tensor(batch[name]))
        self.graph.replay()
        return np.asarray(self.out.cpu())


def alone(request: Request) -> Array:
    """Causal attention over the whole request in float64, with no pages, chunks or batch."""
    q, (k, v) = request.q.astype(float), np.repeat(request.kv.astype(float), HEADS // KV_HEADS, 2).swapaxes(0, 1)
    weights = np.tril(np.exp(np.einsum("qhd,khd->hqk", q, k, optimize=True) / np.sqrt(WIDTH)))
    return np.asarray(np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v, optimize=True))


def check(requests: Iterable[Request]) -> None:
    for request in requests:
        np.testing.assert_allclose(np.array(request.out), alone(request), rtol=2e-3, atol=2e-3)


def main() -> None:
    requests = drawn_requests(24)
    steps = serve(requests, CapturedStep())
    check(requests)
    print(f"{len(requests)} requests in {steps} replays of one graph match the same requests run one at a time.")


if __name__ == "__main__":
    main()
