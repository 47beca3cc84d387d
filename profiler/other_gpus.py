"""Compares the kernels for other GPUs with peers that use the same instructions, on the GPU that is present.

python -m profiler.other_gpus [--arch sm_86] [--drawn SEED] [WORKLOAD...]
"""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import click
import torch

import cutlass_gen as cg
from cutlass_gen.ops.attention.description import Attention
from cutlass_gen.ops.operation import Operation
from cutlass_gen.profiler.peers import flex
from cutlass_gen.profiler.peers.comparison import Peers, with_workspace
from cutlass_gen.profiler.timing import Round
from cutlass_gen.runtime.module import Kernel
from profiler.benchmark import describe_machine, report, tuned, tuned_with_companions
from profiler.drawn import drawn_shapes
from profiler.race import PUBLISHED
from profiler.tables import table

FEW_ROWS = 16  # Memory is then the limit, so any instructions are fair.
FLASH, EFFICIENT = "FlashAttention-2", "PyTorch's efficient attention, since FlashAttention-2 takes no bias"
CLASSIC, CUBLAS = "the best `classic` kernel", f"cuBLAS, with up to {FEW_ROWS} rows"
FLEX = "FlexAttention, which Triton compiles with this GPU's own instructions"
_PEER_NAMES = {FLASH: "flash", EFFICIENT: "efficient", FLEX: flex.NAME}  # How theirs begin.


def opponent(op: Operation) -> str:
    if isinstance(op, Attention):
        return FLEX if op.score or op.sinks or (op.window and op.seq_q > 1) else EFFICIENT if op.bias else FLASH
    return CUBLAS if op.family == "gemm" and op.sizes["m"] <= FEW_ROWS else CLASSIC


def leave_opponent(stock: Callable[[Operation], Kernel], op: Operation, peers: Peers) -> None:
    if (own := opponent(op)) == CUBLAS:
        return
    for names in (peers, peers.failed):
        for name in [name for name in names if own == CLASSIC or not name.startswith(_PEER_NAMES[own])]:
            del names[name]
    if own == CLASSIC:
        peers[stock(op).config.label] = with_workspace(stock(op))


def table_name(op: Operation) -> str:
    is_served = isinstance(op, Attention) and (op.is_paged or op.kv_dtype or op.score or op.sinks)
    return "attention_paged" if is_served else op.family


def compare(ops: Sequence[Operation], arch: str, length: Round, write: Callable[[str], None]) -> int:
    """Returns how many rows failed."""
    ours, failed = tuned_with_companions(ops, arch, "direct"), 0
    stock = tuned([op for op in ops if opponent(op) == CLASSIC], arch, "classic", "max")
    write(f"{describe_machine()} Kernels for {arch}.")
    for name in dict.fromkeys(map(opponent, ops)):
        write(f"\n## Against {name}\n")
        failed += report(
            [op for op in ops if opponent(op) == name], ours, length, write, partial(leave_opponent, stock)
        )
    return failed


@click.command()
@click.argument("workloads", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--arch", default="sm_80", help="sm_86 keeps the kernels within 99 KB of shared memory.")
@click.option("--drawn", "seed", type=int, metavar="SEED", help="Adds GEMM shapes drawn from this seed.")
@click.option("--samples", type=click.IntRange(min=2), default=PUBLISHED.samples, help="Fewer give a quick look.")
def main(workloads: Sequence[Path], arch: str, seed: int | None, samples: int) -> None:
    """Writes a table for each family, and one for paged attention, into docs/results."""
    ops = [op for workload in workloads for op in cg.read_workload(workload)]
    ops += [] if seed is None else drawn_shapes(seed)
    if not ops or any(op.dims for op in ops):
        raise click.UsageError("expected workloads of fixed sizes, or --drawn")
    torch.manual_seed(0)
    failed, length = 0, dataclasses.replace(PUBLISHED, samples=samples)
    for name in dict.fromkeys(map(table_name, ops)):
        with table(f"{name}_{arch}") as write:
            failed += compare([op for op in ops if table_name(op) == name], arch, length, write)
    sys.exit(f"{failed} row(s) failed" if failed else 0)


if __name__ == "__main__":
    main()
