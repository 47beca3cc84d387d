"""Compares tuned kernels with their peers: python -m profiler.benchmark WORKLOAD..."""

import importlib.metadata
import itertools
import math
import operator
import random
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

import cutlass_gen as cg
from cutlass_gen.core.target import HOPPER
from cutlass_gen.ops.config import Config
from cutlass_gen.ops.intervals import FINE, intervals
from cutlass_gen.ops.operation import Operation
from cutlass_gen.ops.ranged import RangedConfig, Sizes
from cutlass_gen.profiler.peers.comparison import OURS, measure, operand_sets, peers_of, with_workspace
from cutlass_gen.profiler.timing import Round
from cutlass_gen.report.rates import rates_of
from cutlass_gen.runtime.module import Kernel
from cutlass_gen.toolchain.discovery import find_nvcc
from profiler.checks import CHECKS
from profiler.tables import table

PUBLISHED = Round(25, 20_000)
SIZES_IN_A_RANGE = 12
# The fields that a row shows, by their headings.
COLUMNS = {
    "gemm": {field: field for field in ("batch", "m", "n", "k")},
    "attention": {
        "batch": "batch",
        "queries": "seq_q",
        "keys": "seq_kv",
        "heads": "heads",
        "key heads": "kv_heads",
        "width": "head_dim",
    },
    "conv": {
        "batch": "batch",
        "height": "height",
        "width": "width",
        "in": "in_channels",
        "out": "out_channels",
        "kernel": "kernel",
        "stride": "stride",
    },
}


def with_spread(samples: Sequence[float]) -> str:
    lower, median, upper = statistics.quantiles(samples, n=4)
    return f"{median:.1f} ±{(upper - lower) / 2:.1f}"


@dataclass(frozen=True)
class Row:
    name: str
    op: Operation  # Of fixed sizes.
    config: Config
    samples: Mapping[str, Sequence[float]]

    def median(self, candidate: str) -> float:
        return statistics.median(self.samples[candidate])

    @property
    def peer(self) -> str:
        return min((name for name in self.samples if name != OURS), key=self.median)

    @property
    def speedup(self) -> float:
        return self.median(self.peer) / self.median(OURS)

    def markdown(self) -> str:
        floor = f"{rates_of(torch.cuda.get_device_name(), HOPPER).floor(self.op):.1f}"
        sizes = ", ".join(str(getattr(self.op, field, 1)) for field in COLUMNS[self.op.family].values())
        times = (with_spread(self.samples[OURS]), with_spread(self.samples[self.peer]))
        cells = (self.name, sizes, floor, *times, f"**{self.speedup:.2f}**", self.peer, self.config.label)
        return f"| {' | '.join(cells)} |"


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


def race(op: Operation, kernels: Mapping[str, Kernel], keep_all: bool = False) -> dict[str, list[float]]:
    """Checks the kernels and their peers, then times them all."""
    sets = operand_sets(op)
    with peers_of(op, sets[0]) as peers:
        candidates = {name: with_workspace(kernel) for name, kernel in kernels.items()} | peers
        for name, candidate in candidates.items():
            sets[0]["out"].fill_(math.nan)
            CHECKS[op.family](op, sets[0], candidate(sets[0]), is_peer=name in peers)
        return measure(candidates, sets, PUBLISHED, keep_all)


def compare(kernel: Kernel, sizes: Sizes) -> Row:
    op = kernel.op.at(sizes)
    config = kernel.config
    if isinstance(config, RangedConfig):
        config = next(own for upper, own in config if all(map(operator.le, sizes, upper)))
    return Row(kernel.name, op, config, race(op, {OURS: kernel}))


def report(workload: Path, write: Callable[[str], None]) -> None:
    write(f"{describe_machine()}\n")
    ops = cg.read_workload(workload)
    sizes = ", ".join(COLUMNS[ops[0].family])
    write(f"| Name | {sizes} | Floor, µs | Ours, µs | Peer, µs | Speed-up | Fastest peer | Winner |")
    write("|---|---|--:|--:|--:|--:|---|---|")
    rows = []
    for kernel in cg.build(ops, name=workload.stem).values():
        for unmeasured in unmeasured_sizes(kernel.op):
            rows.append(compare(kernel, unmeasured))
            write(rows[-1].markdown())
    worst, mean = min(rows, key=lambda row: row.speedup), statistics.geometric_mean(row.speedup for row in rows)
    write(f"\nGeometric mean **{mean:.3f}**; worst row {worst.speedup:.3f} (`{worst.name}`).")


def describe_machine() -> str:
    packages = (package for package in importlib.metadata.distributions() if package.name.startswith("nvidia-cublas"))
    cublas = next((package.version for package in packages), "of the system")
    peers = f"PyTorch {torch.__version__}, cuBLAS {cublas}, cuDNN {torch.backends.cudnn.version()}"
    return f"{torch.cuda.get_device_name()}, nvcc {find_nvcc().version}, {peers}."


def main(workloads: Sequence[str]) -> None:
    torch.manual_seed(0)
    for workload in workloads:
        with table(Path(workload).stem) as write:
            report(Path(workload), write)


if __name__ == "__main__":
    main(sys.argv[1:])
