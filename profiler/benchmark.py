"""Compares tuned kernels with their peers and prints Markdown: python -m profiler.benchmark WORKLOAD..."""

import importlib.metadata
import itertools
import math
import operator
import random
import statistics
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import cutlass_gen as cg
from cutlass_gen.ops.config import Config
from cutlass_gen.ops.intervals import FINE, intervals
from cutlass_gen.ops.operation import Operation
from cutlass_gen.ops.ranged import RangedConfig, Sizes
from cutlass_gen.runtime.kernel import Kernel
from cutlass_gen.toolchain.discovery import find_nvcc
from profiler import attention_peers, conv_peers, gemm_peers
from profiler.gemm_peers import Arguments, Contender

OURS = "cutlass-gen"
FAMILIES: dict[str, Any] = {"gemm": gemm_peers, "attention": attention_peers, "conv": conv_peers}
ROUNDS = 15
SIZES_IN_A_RANGE = 12
SAMPLE_MICROSECONDS = 20_000
LAUNCHES_IN_A_GRAPH = 32
HOPELESS = 1.5  # A peer that is this much slower than another is not timed again.
# Datasheet rates, in bytes and in dense 16-bit operations per microsecond.
PEAKS = {"NVIDIA H100 80GB HBM3": (3.35e6, 989e6), "NVIDIA H200": (4.8e6, 989e6)}


def with_spread(samples: Sequence[float]) -> str:
    lower, median, upper = statistics.quantiles(samples, n=4)
    return f"{median:.1f} ±{(upper - lower) / 2:.1f}"


@dataclass(frozen=True)
class Row:
    name: str
    op: Operation  # Of fixed sizes.
    config: Config
    samples: Mapping[str, Sequence[float]]

    def median(self, contender: str) -> float:
        return statistics.median(self.samples[contender])

    @property
    def peer(self) -> str:
        return min((name for name in self.samples if name != OURS), key=self.median)

    @property
    def speedup(self) -> float:
        return self.median(self.peer) / self.median(OURS)

    def markdown(self) -> str:
        op, peaks = self.op, PEAKS.get(torch.cuda.get_device_name())
        half_operations = op.flops * op.tensors[0].dtype.bytes / 2  # The rate goes with the inputs' width.
        floor = f"{max(op.bytes_moved / peaks[0], half_operations / peaks[1]):.1f}" if peaks else ""
        sizes = FAMILIES[op.family].sizes(op)
        times = (with_spread(self.samples[OURS]), with_spread(self.samples[self.peer]))
        cells = (self.name, sizes, floor, *times, f"**{self.speedup:.2f}**", self.peer, self.config.label)
        return f"| {' | '.join(cells)} |"


def operand_sets(op: Operation) -> list[Arguments]:
    """Normal random operands that add up to three times L2."""

    def fill(tensor: Any, magnitude: float) -> Any:
        values = torch.randn(tensor.span, device="cuda").mul_(magnitude).to(getattr(torch, tensor.dtype.array_name))
        return values.as_strided(tensor.shape, tensor.strides)

    count = max(2, math.ceil(3 * torch.cuda.get_device_properties().L2_cache_size / op.bytes_moved))
    scalars = dict.fromkeys(op.scalars, 0.75)
    return [{t.name: fill(t, op.typical_magnitude(t)) for t in op.tensors} | scalars for _ in range(count)]


def measure(
    contenders: Mapping[str, Contender],
    sets: Sequence[Arguments],
    calls: int = LAUNCHES_IN_A_GRAPH,
    keep_all: bool = False,
) -> dict[str, list[float]]:
    launches = len(sets) * math.ceil(calls / len(sets))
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

    first = {name: sample(name, 1) for name in graphs}
    replays = math.ceil(SAMPLE_MICROSECONDS / (min(first.values()) * launches))
    fastest_peer = min(time for name, time in first.items() if name != OURS)
    if not keep_all:
        graphs = {
            name: graph for name, graph in graphs.items() if name == OURS or first[name] < HOPELESS * fastest_peer
        }
    samples: dict[str, list[float]] = {name: [] for name in graphs}
    order = random.Random(0)
    for _ in range(ROUNDS):
        for name in order.sample(list(graphs), len(graphs)):
            samples[name].append(sample(name, replays))
    return samples


def unmeasured_sizes(op: Operation) -> list[Sizes]:
    """Spread evenly over the logarithm of each range, and never where the profiler measures."""
    if not op.dims:
        return [()]
    measured, chance = {op.typical_sizes(upper) for upper in intervals(op, FINE)}, random.Random(op.name)
    limits = [(max(1, dim.low), high) for dim, high in zip(op.dims, op.typical_sizes(op.largest_sizes), strict=True)]
    found: list[Sizes] = []
    for part in range(SIZES_IN_A_RANGE):
        shares = ((part + chance.random()) / SIZES_IN_A_RANGE for _ in range(100))
        draws = (tuple(round(low * (high / low) ** share) for low, high in limits) for share in shares)
        found += itertools.islice((sizes for sizes in draws if sizes not in measured and sizes not in found), 1)
    return found


def _call(kernel: Kernel) -> Contender:
    workspace = torch.empty(kernel.workspace_size, dtype=torch.uint8, device="cuda")
    return lambda arguments: kernel(**arguments, workspace=workspace)


def race(op: Operation, kernels: Mapping[str, Kernel], keep_all: bool = False) -> dict[str, list[float]]:
    """Checks the kernels and their peers, then times them all."""
    family, sets = FAMILIES[op.family], operand_sets(op)
    contenders = {name: _call(kernel) for name, kernel in kernels.items()} | family.peers(op, sets[0])
    for name, contender in contenders.items():
        sets[0]["out"].fill_(math.nan)
        family.check(op, sets[0], contender(sets[0]), is_peer=name not in kernels)
    return measure(contenders, sets, keep_all=keep_all)


def compare(kernel: Kernel, sizes: Sizes) -> Row:
    op = kernel.op.at(sizes)
    config = kernel.config
    if isinstance(config, RangedConfig):
        config = next(own for upper, own in config if all(map(operator.le, sizes, upper)))
    return Row(kernel.name, op, config, race(op, {OURS: kernel}))


def report(workload: Path) -> None:
    print(f"\n### {workload.name}\n")
    ops = cg.read_workload(workload)
    sizes = FAMILIES[ops[0].family].SIZES
    print(f"| Name | {sizes} | Floor, µs | Ours, µs | Peer, µs | Speed-up | Fastest peer | Winner |")
    print("|---|---|--:|--:|--:|--:|---|---|")
    rows = []
    for kernel in cg.build(ops, name=workload.stem).values():
        for unmeasured in unmeasured_sizes(kernel.op):
            rows.append(compare(kernel, unmeasured))
            print(rows[-1].markdown(), flush=True)
    worst, mean = min(rows, key=lambda row: row.speedup), statistics.geometric_mean(row.speedup for row in rows)
    print(f"\nGeometric mean **{mean:.3f}**; worst row {worst.speedup:.3f} (`{worst.name}`).")


def describe_machine() -> str:
    packages = (package for package in importlib.metadata.distributions() if package.name.startswith("nvidia-cublas"))
    cublas = next((package.version for package in packages), "of the system")
    peers = f"PyTorch {torch.__version__}, cuBLAS {cublas}, cuDNN {torch.backends.cudnn.version()}"
    return f"{torch.cuda.get_device_name()}, nvcc {find_nvcc().version}, {peers}."


def main(workloads: Sequence[str]) -> None:
    torch.manual_seed(0)
    print(describe_machine())
    for workload in workloads:
        report(Path(workload))


if __name__ == "__main__":
    main(sys.argv[1:])
