"""Compares tuned kernels with their peers: python -m profiler.benchmark [--drawn SEED] [WORKLOAD...]"""

import dataclasses
import importlib.metadata
import itertools
import operator
import random
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import click
import torch

import cutlass_gen as cg
from cutlass_gen.core.errors import ProfileError
from cutlass_gen.core.target import HOPPER
from cutlass_gen.ops.intervals import FINE, intervals
from cutlass_gen.ops.operation import Operation
from cutlass_gen.ops.ranged import RangedConfig, Sizes
from cutlass_gen.profiler.peers.comparison import OURS, Peers
from cutlass_gen.profiler.timing import Round
from cutlass_gen.report.rates import rates_of
from cutlass_gen.runtime.module import Kernel
from cutlass_gen.toolchain.discovery import find_nvcc
from profiler.companions import companions
from profiler.drawn import drawn_shapes
from profiler.race import PUBLISHED, WAYS, race
from profiler.rows import Row, failed_row, heading, summary
from profiler.tables import table

SIZES_IN_A_RANGE = 12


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


def tuned(
    ops: Sequence[Operation], arch: str | None = None, backend: str | None = None, effort: str = "default"
) -> Callable[[Operation], Kernel]:
    """Gives each one's kernel, or raises why it has none."""
    failures: Mapping[str, str] = {}
    try:
        results = cg.profile(ops, effort, backend, arch=arch) if ops else {}
    except ProfileError as error:
        results, failures = error.results, error.failures
    passed, configs = [op for op in ops if op.name in results], {name: own.config for name, own in results.items()}
    kernels = cg.build(passed, arch, config=configs, name=backend or "benchmark") if passed else {}

    def kernel_of(op: Operation) -> Kernel:
        if op.name in failures:
            raise RuntimeError(failures[op.name])
        kernel: Kernel = kernels[op.name]
        return kernel

    return kernel_of


def tuned_with_companions(
    ops: Sequence[Operation], arch: str | None = None, backend: str | None = None
) -> Callable[[Operation], Kernel]:
    return tuned([*ops, *(own for op in ops for own in companions(op).values())], arch, backend)


def report(
    ops: Sequence[Operation],
    kernel_of: Callable[[Operation], Kernel],
    length: Round,
    write: Callable[[str], None],
    narrow: Callable[[Operation, Peers], None] = lambda op, peers: None,
) -> int:
    """Writes one table, and returns how many rows failed."""

    def compare(op: Operation, sizes: Sizes) -> Row:
        kernel, beside = kernel_of(op), {name: kernel_of(own) for name, own in companions(op).items()}
        if isinstance(config := kernel.config, RangedConfig):
            config = next(own for upper, own in config if all(map(operator.le, sizes, upper)))
        found = race(op.at(sizes), {OURS: kernel}, length, beside=beside, narrow=partial(narrow, op))
        return Row(op.at(sizes), config.label, found, rates_of(torch.cuda.get_device_name(), HOPPER))

    write(heading(ops[0]))
    rows, wanted = [], [(op, sizes) for op in ops for sizes in unmeasured_sizes(op)]
    for op, sizes in wanted:
        try:
            rows.append(compare(op, sizes))
            write(rows[-1].markdown())
        except Exception as error:  # The other rows took minutes to tune.
            traceback.print_exc()
            write(failed_row(op.at(sizes), f"{type(error).__name__}: {error}"))
    for way in WAYS if rows else ():
        write(f"\n{summary(rows, way)}")
    if failed := len(wanted) - len(rows):
        write(f"\n{failed} of {len(wanted)} rows failed, and are not in the means.")
    return failed


def describe_machine() -> str:
    packages = (package for package in importlib.metadata.distributions() if package.name.startswith("nvidia-cublas"))
    cublas = next((package.version for package in packages), "of the system")
    peers = f"PyTorch {torch.__version__}, cuBLAS {cublas}, cuDNN {torch.backends.cudnn.version()}"
    return f"{torch.cuda.get_device_name()}, nvcc {find_nvcc().version}, {peers}."


@click.command()
@click.argument("workloads", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--drawn", "seeds", type=int, multiple=True, metavar="SEED", help="GEMM shapes drawn from this seed.")
@click.option("--samples", type=click.IntRange(min=2), default=PUBLISHED.samples, help="Fewer give a quick look.")
def main(workloads: Sequence[Path], seeds: Sequence[int], samples: int) -> None:
    """Writes a table for each seed and each workload into docs/results."""
    lists = {f"gemm_drawn_{seed}": drawn_shapes(seed) for seed in seeds}
    lists |= {workload.stem: cg.read_workload(workload) for workload in workloads}
    if not lists:
        raise click.UsageError("expected a workload, or --drawn")
    torch.manual_seed(0)
    failed, length = 0, dataclasses.replace(PUBLISHED, samples=samples)
    for name, ops in lists.items():
        with table(name) as write:
            write(f"{describe_machine()} Medians of {samples} samples of {length.sample_microseconds / 1000:g} ms.\n")
            failed += report(ops, tuned_with_companions(ops), length, write)
    sys.exit(f"{failed} row(s) failed" if failed else 0)


if __name__ == "__main__":
    main()
