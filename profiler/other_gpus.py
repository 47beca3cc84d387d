"""Compares the kernels for other GPUs with peers that use the same instructions, on the GPU that is present.

python -m profiler.other_gpus [--arch sm_86] [--drawn SEED] [WORKLOAD...]
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import click
import torch

import cutlass_gen as cg
from cutlass_gen.core.target import HOPPER
from cutlass_gen.ops.attention.description import Attention
from cutlass_gen.ops.operation import Operation
from cutlass_gen.profiler.peers.comparison import OURS, Peers, with_workspace
from cutlass_gen.report.rates import rates_of
from cutlass_gen.runtime.module import Kernel
from profiler.benchmark import describe_machine
from profiler.drawn import drawn_shapes
from profiler.race import WAYS, race
from profiler.rows import Row, heading, summary
from profiler.tables import table

FEW_ROWS = 16  # Memory is then the limit, so any instructions are fair.
FLASH, EFFICIENT = "FlashAttention-2", "PyTorch's efficient attention, since FlashAttention-2 takes no bias"
CLASSIC, CUBLAS = "the best `classic` kernel", f"cuBLAS, with up to {FEW_ROWS} rows"


def opponent(op: Operation) -> str:
    if isinstance(op, Attention):
        return EFFICIENT if op.bias else FLASH
    return CUBLAS if op.family == "gemm" and op.sizes["m"] <= FEW_ROWS else CLASSIC


def leave_opponent(op: Operation, stock: Mapping[str, Kernel], peers: Peers) -> None:
    if (own := opponent(op)) != CUBLAS:
        kept = {name: peers[name] for name in peers if name == {FLASH: "flash", EFFICIENT: "efficient"}.get(own)}
        peers.clear()
        peers.failed.clear()
        peers.update(kept if own != CLASSIC else {stock[op.name].config.label: with_workspace(stock[op.name])})


def tuned(ops: Sequence[Operation], arch: str, backend: str, effort: str) -> Mapping[str, Kernel]:
    if not ops:
        return {}
    results = cg.profile(ops, effort, backend, arch=arch)
    return cg.build(ops, arch, config={name: result.config for name, result in results.items()}, name=backend)


def report(ops: Sequence[Operation], arch: str, write: Callable[[str], None]) -> None:
    ours = tuned(ops, arch, "direct", "default")
    stock = tuned([op for op in ops if opponent(op) == CLASSIC], arch, "classic", "max")
    rates = rates_of(torch.cuda.get_device_name(), HOPPER)
    write(f"{describe_machine()} Kernels for {arch}.")
    for name in dict.fromkeys(map(opponent, ops)):
        own, rows = [op for op in ops if opponent(op) == name], []
        write(f"\n## Against {name}\n\n{heading(own[0].family)}")
        for op in own:
            found = race(op, {OURS: ours[op.name]}, narrow=partial(leave_opponent, op, stock))
            rows.append(Row(op, ours[op.name].config.label, found, rates))
            write(rows[-1].markdown())
        for way in WAYS:
            write(f"\n{summary(rows, way)}")


@click.command()
@click.argument("workloads", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--arch", default="sm_80", help="sm_86 keeps the kernels within 99 KB of shared memory.")
@click.option("--drawn", "seed", type=int, metavar="SEED", help="Adds GEMM shapes drawn from this seed.")
def main(workloads: Sequence[Path], arch: str, seed: int | None) -> None:
    """Writes a table for each family into docs/results."""
    ops = [op for workload in workloads for op in cg.read_workload(workload)]
    ops += [] if seed is None else drawn_shapes(seed)
    if not ops or any(op.dims for op in ops):
        raise click.UsageError("expected workloads of fixed sizes, or --drawn")
    torch.manual_seed(0)
    for family in dict.fromkeys(op.family for op in ops):
        with table(f"{family}_{arch}") as write:
            report([op for op in ops if op.family == family], arch, write)


if __name__ == "__main__":
    main()
