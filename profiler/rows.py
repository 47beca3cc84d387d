"""The rows of a benchmark's table."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from cutlass_gen.ops.operation import Operation
from cutlass_gen.profiler.peers.comparison import OURS
from cutlass_gen.report.rates import Rates
from profiler.companions import WIDE
from profiler.race import PEER, WAYS, Race
from profiler.yardsticks import CUBLAS

_LONGEST_REASON = 80
# The fields that a row shows, by their headings.
COLUMNS = {
    "gemm": {field: field for field in ("batch", "m", "n", "k")},
    "gemm_grouped": {field: field for field in ("groups", "m", "n", "k")},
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
        "groups": "groups",
    },
}


def with_spread(samples: Sequence[float]) -> str:
    lower, median, upper = statistics.quantiles(samples, n=4)
    return f"{median:.1f} ±{(upper - lower) / 2:.1f}"


def _line(*cells: str) -> str:
    return f"| {' | '.join(cell.replace('|', '/') for cell in cells)} |"


def _brief(reason: str) -> str:
    return reason.strip().partition("\n")[0][:_LONGEST_REASON].rstrip(". ")


def _columns(op: Operation) -> dict[str, str]:
    return COLUMNS.get(op.kind) or COLUMNS[op.family]


def heading(op: Operation) -> str:
    times = (title for way in WAYS for title in ("Ours, µs", "Peer, µs", way.capitalize()))
    titles = _line("Name", ", ".join(_columns(op)), "Floor, µs", *times, "Fastest peer", "Winner", "Notes")
    return f"{titles}\n|---|---|{'--:|' * (1 + 3 * len(WAYS))}---|---|---|"


def _sizes(op: Operation) -> str:
    return ", ".join(str(getattr(op, field, 1)) for field in _columns(op).values())


def failed_row(op: Operation, reason: str) -> str:
    return _line(op.name, _sizes(op), *[""] * (3 + 3 * len(WAYS)), f"Failed: {_brief(' '.join(reason.split()))}.")


@dataclass(frozen=True)
class Row:
    op: Operation  # Of fixed sizes.
    winner: str
    race: Race
    rates: Rates

    def speedup(self, way: str) -> float:
        return self.race.median(way, PEER) / self.race.median(way, OURS)

    def _notes(self) -> Iterator[str]:
        """Each gives a figure for each way."""
        ours, floor = {way: self.race.median(way, OURS) for way in WAYS}, self.rates.floor(self.op)
        if floor == self.op.bytes_moved / self.rates.bytes:
            yield f"{', '.join(f'{floor / ours[way]:.0%}' for way in WAYS)} of bandwidth."
        for name in (name for name in self.race.samples[WAYS[0]] if name not in (OURS, PEER)):
            power, word = (-1, "fast") if name in (WIDE, CUBLAS) else (1, "long")
            ratios = ", ".join(f"{(ours[way] / self.race.median(way, name)) ** power:.2f}" for way in WAYS)
            yield f"{ratios} times as {word} as the {name}."
        yield from _failures(self.race.failed)

    def markdown(self) -> str:
        cells = [self.op.name, _sizes(self.op), f"{self.rates.floor(self.op):.1f}"]
        for way in WAYS:
            cells += [
                *(with_spread(self.race.samples[way][own]) for own in (OURS, PEER)),
                f"**{self.speedup(way):.2f}**",
            ]
        return _line(*cells, "; ".join(dict.fromkeys(self.race.peers.values())), self.winner, " ".join(self._notes()))


def _failures(failed: Mapping[str, str]) -> Iterator[str]:
    for reason in dict.fromkeys(failed.values()):
        yield f"Without {', '.join(name for name in failed if failed[name] == reason)}: {_brief(reason)}."


def summary(rows: Sequence[Row], way: str) -> str:
    worst = min(rows, key=lambda row: row.speedup(way))
    mean = statistics.geometric_mean(row.speedup(way) for row in rows)
    return f"{way.capitalize()}: geometric mean **{mean:.3f}**; worst row {worst.speedup(way):.3f} (`{worst.op.name}`)."
