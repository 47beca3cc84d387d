"""Measures the host's time for one Python call, beside torch.mm: python -m profiler.call_time"""

import importlib.util
import statistics
import time
from collections.abc import Callable

import torch

import cutlass_gen as cg
from cutlass_gen import graph as G
from profiler.tables import table

CALLS = 500  # Few enough that the driver's queue never fills and makes the host wait.
ROUNDS = 21
SIZE = 256


def microseconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS * 1e6


def main(write: Callable[[str], None]) -> None:
    fixed, ranged = (cg.build(cg.Gemm(m=m, n=SIZE, k=SIZE), tune=False) for m in (SIZE, cg.Dim("tokens", 1, SIZE)))
    a, b, out = (torch.randn(SIZE, SIZE, dtype=torch.float16, device="cuda") for _ in range(3))
    g, stream = G.Graph(), torch.cuda.Stream()
    g.output("y", g.input("a", (cg.Dim("tokens", 1, SIZE), SIZE)) @ g.input("b", (SIZE, SIZE)).T)
    model, outputs = cg.build(g, tune=False), {"y": out}
    calls = {
        "`torch.mm(a, b, out=out)`": lambda: torch.mm(a, b, out=out),
        "`kernel(a, b, out=out)`": lambda: fixed(a, b, out=out),
        "The same with a range": lambda: ranged(a, b, out=out),
        "The same with `stream=`": lambda: fixed(a, b, out=out, stream=stream),
        "The same as a graph's model": lambda: model(a, b, out=outputs),
        "`torch.mm(a, b)`": lambda: torch.mm(a, b),
        "`kernel(a, b)`": lambda: fixed(a, b),
        "`kernel(a, b, stream=stream)`": lambda: fixed(a, b, stream=stream),
        "`model(a, b)`": lambda: model(a, b),
    }
    if importlib.util.find_spec("cupy"):
        x, w, y = map(importlib.import_module("cupy").from_dlpack, (a, b, out))
        calls |= {"CuPy, with `out=`": lambda: fixed(x, w, out=y), "CuPy, without": lambda: fixed(x, w)}
    rounds = [[microseconds(call) for call in calls.values()] for _ in range(ROUNDS)]
    medians = [statistics.median(samples) for samples in zip(*rounds, strict=True)]
    write("| Call | Host time, µs | Relative |\n|---|--:|--:|")
    for name, median in zip(calls, medians, strict=True):
        write(f"| {name} | {median:.1f} | {median / medians[0]:.2f} |")


if __name__ == "__main__":
    with table("call_time") as write:
        main(write)
