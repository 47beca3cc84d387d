"""Compares tuned kernels with their peers and prints Markdown: python -m profiler.benchmark WORKLOAD..."""

import importlib.metadata
import math
import random
import statistics
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import cutlass_gen as cg
from cutlass_gen.ops.gemm.description import Matmul
from cutlass_gen.runtime.kernel import Kernel
from cutlass_gen.toolchain.discovery import find_nvcc
from profiler.peers import Arguments, Contender, float64_result, peers

OURS = "cutlass-gen"
ROUNDS = 15
SAMPLE_MICROSECONDS = 20_000
LAUNCHES_IN_A_GRAPH = 32
# Datasheet rates, in bytes and in dense 16-bit operations per microsecond.
PEAKS = {"NVIDIA H100 80GB HBM3": (3.35e6, 989e6), "NVIDIA H200": (4.8e6, 989e6)}


@dataclass(frozen=True)
class Row:
    kernel: Kernel
    samples: Mapping[str, Sequence[float]]

    def median(self, contender: str) -> float:
        return statistics.median(self.samples[contender])

    @property
    def peer(self) -> str:
        return min((name for name in self.samples if name != OURS), key=self.median)

    @property
    def speedup(self) -> float:
        return self.median(self.peer) / self.median(OURS)

    def time_with_spread(self, contender: str) -> str:
        lower, median, upper = statistics.quantiles(self.samples[contender], n=4)
        return f"{median:.1f} ±{(upper - lower) / 2:.1f}"

    def markdown(self) -> str:
        op, peaks = self.kernel.op, PEAKS.get(torch.cuda.get_device_name())
        floor = f"{max(op.bytes_moved / peaks[0], op.flops / peaks[1]):.1f}" if peaks else ""
        sizes = ", ".join(map(str, op.sizes.values()))
        times = (self.time_with_spread(OURS), self.time_with_spread(self.peer))
        cells = (op.name, sizes, floor, *times, f"**{self.speedup:.2f}**", self.peer, self.kernel.config.label)
        return f"| {' | '.join(cells)} |"


def operand_sets(op: Matmul) -> list[Arguments]:
    """Normal random operands that add up to three times L2."""

    def fill(tensor: Any, magnitude: float) -> Any:
        values = torch.randn(tensor.span, device="cuda").mul_(magnitude).to(getattr(torch, tensor.dtype.name))
        return values.as_strided(tensor.shape, tensor.strides)

    count = max(2, math.ceil(3 * torch.cuda.get_device_properties().L2_cache_size / op.bytes_moved))
    scalars = dict.fromkeys(op.scalars, 0.75)
    return [{t.name: fill(t, op.typical_magnitude(t)) for t in op.tensors} | scalars for _ in range(count)]


def check(op: Matmul, contenders: Mapping[str, Contender], arguments: Arguments) -> None:
    expected = float64_result(op, arguments)
    for name, contender in contenders.items():
        arguments["out"].fill_(math.nan)
        found: Any = contender(arguments)
        # Peers round between their steps, and may add split sums in 16 bits.
        tolerance = torch.finfo(found.dtype).eps * (0.6 if name == OURS else 8)
        torch.testing.assert_close(found.double(), expected, rtol=tolerance, atol=max(tolerance, 2e-4))


def measure(contenders: Mapping[str, Contender], sets: Sequence[Arguments]) -> dict[str, list[float]]:
    launches = len(sets) * math.ceil(LAUNCHES_IN_A_GRAPH / len(sets))
    graphs = {name: torch.cuda.CUDAGraph() for name in contenders}
    for name, graph in graphs.items():
        with torch.cuda.graph(graph):
            for index in range(launches):
                contenders[name](sets[index % len(sets)])

    def sample(name: str, replays: int) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graphs[name].replay()  # Keeps the card busy while the timed replays are queued.
        start.record()
        for _ in range(replays):
            graphs[name].replay()
        end.record()
        end.synchronize()
        return 1000 * float(start.elapsed_time(end)) / (replays * launches)

    replays = math.ceil(SAMPLE_MICROSECONDS / (min(sample(name, 1) for name in graphs) * launches))
    samples: dict[str, list[float]] = {name: [] for name in graphs}
    order = random.Random(0)
    for _ in range(ROUNDS):
        for name in order.sample(list(graphs), len(graphs)):
            samples[name].append(sample(name, replays))
    return samples


def compare(kernel: Kernel) -> Row:
    op = kernel.op
    assert isinstance(op, Matmul)
    workspace = torch.empty(kernel.workspace_size, dtype=torch.uint8, device="cuda")
    contenders: dict[str, Contender] = {OURS: lambda arguments: kernel(**arguments, workspace=workspace), **peers(op)}
    sets = operand_sets(op)
    check(op, contenders, sets[0])
    return Row(kernel, measure(contenders, sets))


def report(workload: Path) -> None:
    print(f"\n### {workload.name}\n")
    print("| Name | batch, m, n, k | Floor, µs | Ours, µs | Peer, µs | Speed-up | Fastest peer | Winner |")
    print("|---|---|--:|--:|--:|--:|---|---|")
    rows = []
    for kernel in cg.build(cg.read_workload(workload), name=workload.stem).values():
        rows.append(compare(kernel))
        print(rows[-1].markdown(), flush=True)
    worst, mean = min(rows, key=lambda row: row.speedup), statistics.geometric_mean(row.speedup for row in rows)
    print(f"\nGeometric mean **{mean:.3f}**; worst row {worst.speedup:.3f} (`{worst.kernel.name}`).")


def main(workloads: Sequence[str]) -> None:
    torch.manual_seed(0)
    packages = (package for package in importlib.metadata.distributions() if package.name.startswith("nvidia-cublas"))
    cublas = next((package.version for package in packages), "of the system")
    print(f"{torch.cuda.get_device_name()}, nvcc {find_nvcc().version}, PyTorch {torch.__version__}, cuBLAS {cublas}.")
    for workload in workloads:
        report(Path(workload))


if __name__ == "__main__":
    main(sys.argv[1:])
