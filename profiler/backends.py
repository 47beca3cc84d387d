"""Compares `direct` with `collective`, in speed and compile time: python -m profiler.backends WORKLOAD"""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

import cutlass_gen as cg
from profiler.benchmark import describe_machine
from profiler.race import PEER, race
from profiler.rows import with_spread
from profiler.tables import table

BACKENDS = ("direct", "collective")
BUILD_ONE = """
import resource, sys, time, cutlass_gen as cg
op, start = cg.read_workload(sys.argv[1])[0], time.monotonic()
cg.build(op, backend=sys.argv[2], tune=False)
print(f"{time.monotonic() - start:.0f} s | {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20:.1f} GB")
"""


def compile_cost(workload: str, backend: str) -> str:
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-c", BUILD_ONE, workload, backend]
        return subprocess.check_output(command, env={**os.environ, "CUTLASS_GEN_CACHE": cache}, text=True).strip()


def main(write: Callable[[str], None], workload: str) -> None:
    torch.manual_seed(0)
    ops = cg.read_workload(workload)
    for backend in BACKENDS:
        cg.profile(ops, backend=backend)
    with ThreadPoolExecutor() as pool:
        costs = [pool.submit(compile_cost, workload, backend) for backend in BACKENDS]
        modules = dict(zip(BACKENDS, pool.map(lambda backend: cg.build(ops, backend=backend), BACKENDS), strict=True))

    write(f"{describe_machine()} Timed apart.\n")
    write("| Name | cuBLAS, µs | `direct`, µs | `collective`, µs | `direct` is faster by | Best `collective` |")
    write("|---|--:|--:|--:|--:|---|")
    medians = []
    for op in ops:
        kernels = {backend: module[op.name] for backend, module in modules.items()}
        samples = race(op, kernels, ways=["apart"]).samples["apart"]
        medians.append(own := {name: statistics.median(times) for name, times in samples.items()})
        times = " | ".join(with_spread(samples[name]) for name in (PEER, *BACKENDS))
        label = modules["collective"][op.name].config.label
        write(f"| {op.name} | {times} | **{own['collective'] / own['direct']:.2f}** | {label} |")

    write("\n| Back end | Against cuBLAS | Worst row | One kernel compiles in | Memory |\n|---|--:|--:|--:|--:|")
    for backend, cost in zip(BACKENDS, costs, strict=True):
        ratios = [own[PEER] / own[backend] for own in medians]
        write(f"| `{backend}` | {statistics.geometric_mean(ratios):.3f} | {min(ratios):.3f} | {cost.result()} |")


if __name__ == "__main__":
    with table("backends") as write:
        main(write, sys.argv[1])
