"""Times uneven batches through paged kernels that learn the lengths only as they run: python -m profiler.batches"""

import dataclasses
import statistics
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import click
import numpy as np
import torch

import cutlass_gen as cg
from cutlass_gen.core.sizes import ceil_div
from cutlass_gen.core.target import HOPPER
from cutlass_gen.ops.operation import Operation
from cutlass_gen.profiler.peers.attention_operands import realistic
from cutlass_gen.profiler.peers.comparison import Stopwatch, normal_sets, with_workspace
from cutlass_gen.profiler.peers.epilogue import Arguments, Peer
from cutlass_gen.profiler.timing import Round, time_interleaved
from cutlass_gen.report.rates import rates_of
from cutlass_gen.runtime.module import Kernel
from profiler.benchmark import describe_machine, tuned
from profiler.checks import CHECKS
from profiler.race import PUBLISHED, WAYS
from profiler.rows import with_spread
from profiler.tables import table

BATCH, CAPACITY, SMALL_CAPACITY, CHUNK_TOKENS = 64, 131072, 1024, 512
DECODE = cg.Attention(
    name="decode",
    batch=BATCH,
    seq_q=1,
    seq_kv=CAPACITY,
    heads=32,
    kv_heads=8,
    head_dim=128,
    dtype="bfloat16",
    page_size=16,
    pages="?",
)
DECODE_SMALL = replace(DECODE, name="decode_small", seq_kv=SMALL_CAPACITY)
SINGLE, SINGLE_SMALL = replace(DECODE, name="single", batch=1), replace(DECODE_SMALL, name="single_small", batch=1)
CHUNK = replace(SINGLE, name="chunk", seq_q=CHUNK_TOKENS, seq_kv=8192, causal="bottom_right")
MIXED = replace(CHUNK, name="mixed", batch=BATCH + 1, varlen=True)


@dataclass(frozen=True)
class Launch:
    op: cg.Attention
    keys: Sequence[int]
    queries: Sequence[int] = ()  # With varlen.

    @property
    def bytes_moved(self) -> int:
        queries = sum(self.queries) if self.op.varlen else self.op.batch * self.op.seq_q
        heads = queries * self.op.heads + sum(self.keys) * self.op.sizes["kv_heads"]
        return self.op.element_type.bytes_for(2 * heads * self.op.head_dim)

    def operand_sets(self) -> list[Arguments]:
        """Each with a pool that its keys fill."""
        op = replace(self.op, pages=sum(ceil_div(keys, self.op.sizes["page_size"]) for keys in self.keys))
        sets = [realistic(op, own, self.keys) for own in normal_sets(op)]
        if not op.varlen:
            return sets
        offsets, total = torch.tensor(np.cumsum([0, *self.queries])).to(sets[0]["offsets_q"]), sum(self.queries)
        return [{**own, "offsets_q": offsets, "q": own["q"][:total], "out": own["out"][:total]} for own in sets]


@dataclass(frozen=True)
class Case:
    name: str
    launch: Launch
    other_name: str
    others: Sequence[Launch]


def cases() -> list[Case]:
    skewed = [100_000] + [100] * (BATCH - 1)
    drawn = np.random.default_rng(0).integers(1, 4096, BATCH).tolist()
    uneven = {"100,000 keys, then 63 of 100": skewed, "63 of 100 keys, then 100,000": skewed[::-1]}
    found = []
    for name, keys in (uneven | {"64 of 1 to 4095 keys": drawn}).items():
        even = [(sum(keys) + index) // BATCH for index in range(BATCH)]
        found.append(Case(name, Launch(DECODE, keys), "The same total, spread evenly", [Launch(DECODE, even)]))
    for large, small in ((SINGLE, SINGLE_SMALL), (DECODE, DECODE_SMALL)):
        for keys in ([100] * large.batch, [1000] * large.batch):
            name, other = f"{len(keys)} of {keys[0]} keys", f"A capacity of {SMALL_CAPACITY}"
            found.append(Case(name, Launch(large, keys), other, [Launch(small, keys)]))
    decoding, chunk, ones = Launch(DECODE, drawn), Launch(CHUNK, [4096]), [1] * BATCH
    mixed, only_decoding = Launch(MIXED, [*drawn, 4096], [*ones, CHUNK_TOKENS]), Launch(MIXED, [*drawn, 0], [*ones, 0])
    return [
        *found,
        Case(f"64 of 1 to 4095 keys, and {CHUNK_TOKENS} queries over 4096", mixed, "Two launches", [decoding, chunk]),
        Case("64 of 1 to 4095 keys", only_decoding, "The kernel for decoding", [decoding]),
    ]


def checked(launches: Sequence[Launch], kernel_of: Callable[[Operation], Kernel]) -> tuple[Peer, list[Arguments]]:
    """One call that makes these launches, and its sets of operands."""
    calls = {launch.op.name: with_workspace(kernel_of(launch.op)) for launch in launches}
    sets = {launch.op.name: launch.operand_sets() for launch in launches}
    for op in (launch.op for launch in launches):
        sample = sets[op.name][0]
        sample["out"].fill_(torch.nan)
        CHECKS[op.family](op, sample)(calls[op.name](sample), False)
    count = max(map(len, sets.values()))
    joined: list[Arguments] = [{name: own[index % len(own)] for name, own in sets.items()} for index in range(count)]
    return lambda arguments: [call(arguments[name]) for name, call in calls.items()], joined


def row(case: Case, kernel_of: Callable[[Operation], Kernel], length: Round) -> list[str]:
    sides = [checked(launches, kernel_of) for launches in ([case.launch], case.others)]
    stopwatches = [(Stopwatch(sets, apart=way == "apart"), call) for way in WAYS for call, sets in sides]
    graphs = [stopwatch.graph(call) for stopwatch, call in stopwatches]
    samples = time_interleaved(graphs, length, torch.cuda.current_stream().cuda_stream)
    floor, cells = case.launch.bytes_moved / rates_of(torch.cuda.get_device_name(), HOPPER).bytes, []
    for own, other in zip(samples[::2], samples[1::2], strict=True):
        ratio = statistics.median(own) / statistics.median(other)
        cells += [with_spread(own), with_spread(other), f"**{ratio:.2f}**"]
    return [*cells, ", ".join(f"{floor / statistics.median(own):.0%}" for own in samples[::2])]


def report(length: Round, write: Callable[[str], None]) -> int:
    """Returns how many rows failed."""
    launches = (launch for case in cases() for launch in (case.launch, *case.others))
    ops: Mapping[str, Operation] = {launch.op.name: launch.op for launch in launches}
    kernel_of, failed = tuned(list(ops.values())), 0
    write(f"{describe_machine()} Medians of {length.samples} samples of {length.sample_microseconds / 1000:g} ms.\n")
    times = " | ".join(f"Batch, µs | Other, µs | {way.capitalize()}: times as long" for way in WAYS)
    write(f"| Batch | Kernel | Other | {times} | Of bandwidth |\n|---|---|---|{'--:|' * (1 + 3 * len(WAYS))}")
    for case in cases():
        try:
            cells = row(case, kernel_of, length)
        except Exception as error:  # The other rows took minutes to tune.
            traceback.print_exc()
            cells, failed = [f"Failed: {type(error).__name__}"], failed + 1
        write(f"| {' | '.join([case.name, case.launch.op.name, case.other_name, *cells])} |")
    write("\n| Kernel | Operation | Winner |\n|---|---|---|")
    for op in ops.values():
        write(f"| {op.name} | {op.summary} | {kernel_of(op).config.label} |")
    return failed


@click.command()
@click.option("--samples", type=click.IntRange(min=2), default=PUBLISHED.samples, help="Fewer give a quick look.")
def main(samples: int) -> None:
    """Writes docs/results/attention_batches.md."""
    torch.manual_seed(0)
    with table("attention_batches") as write:
        failed = report(dataclasses.replace(PUBLISHED, samples=samples), write)
    sys.exit(f"{failed} row(s) failed" if failed else 0)


if __name__ == "__main__":
    main()
