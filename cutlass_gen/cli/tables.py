"""Prints tables. Cells are plain text, never markup."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from cutlass_gen.ops.ranged import RangedConfig
from cutlass_gen.profiler.results import Result
from cutlass_gen.report.baselines import Baseline

_MOST_LAID_OUT = 200  # Rich takes a millisecond or two for each row.
_SPEED = ("microseconds", "TFLOP/s")
_COMPARED = ("baseline", "speed-up")


def _print_lines(headings: Sequence[str], rows: Sequence[Sequence[str]], numeric: Collection[str]) -> None:
    columns = zip(headings, *rows, strict=True)
    line = "  ".join(f"{{:{'>' if own[0] in numeric else '<'}{max(map(len, own))}}}" for own in columns)
    click.echo("\n".join(line.format(*row).rstrip() for row in (headings, *rows)))


def print_table(headings: Sequence[str], cells: Iterable[Sequence[str]], numeric: Collection[str] = ()) -> None:
    if len(rows := list(cells)) > _MOST_LAID_OUT:
        return _print_lines(headings, rows, numeric)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        table.add_column(heading, justify="right" if heading in numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    console = Console()
    if not console.is_terminal:
        console.width = 1000  # A file or a pipe gets whole lines.
    return console.print(table)


def _print_by_size(result: Result, intervals: RangedConfig) -> None:
    """Each interval's winner, at the last sizes where it was measured."""
    shipped, rows = result.shipped, []
    for upper, config in intervals:
        trial = shipped.get(sizes := result.op.typical_sizes(upper))
        time = trial.microseconds if trial and trial.config == config else None
        speed = (f"{time:.1f}", f"{result.op.at(sizes).tflops(time):.1f}") if time else ("", "")
        rows.append((", ".join(map(str, upper)), config.label, *speed))
    names = ", ".join(dim.name for dim in result.op.dims)
    click.echo()
    print_table((f"{result.op.name}: {names} up to", "winner", *_SPEED), rows, _SPEED)


def print_results(
    results: Collection[Result], show_cached: bool = True, baselines: Mapping[str, Baseline] | None = None
) -> None:
    def search(result: Result) -> str:
        timed = sum(trial.error is None for trial in result.trials)
        notes = {
            f"{timed} timed {result.timing}": True,
            "cut short": not result.complete,
            "cached": result.cached and show_cached,
        }
        return ", ".join(note for note, applies in notes.items() if applies)

    def row(result: Result) -> tuple[str, ...]:
        baseline, compared = baselines.get(result.op.name) if baselines else None, ("", "", "none")
        if baseline:
            result = dataclasses.replace(result, microseconds=baseline.winner_microseconds)
            compared = (f"{baseline.microseconds:.1f}", f"{baseline.speedup:.2f}", baseline.peer)
        speed = (f"{result.microseconds:.1f}", f"{result.tflops:.1f}", *(compared if baselines is not None else ()))
        return result.op.name, result.config.label, *speed, search(result)

    headings = (*_SPEED, *((*_COMPARED, "against") if baselines is not None else ()))
    print_table(("operation", "winner", *headings, "search"), map(row, results), (*_SPEED, *_COMPARED))
    for result in results:
        if isinstance(result.config, RangedConfig) and result.trials:
            _print_by_size(result, result.config)
        for warning in result.warnings:
            click.echo(f"{result.op.name}: ptxas warns of {warning}")
        for reason, configs in result.dropped.items():
            others = f" and {len(configs) - 1} more" if len(configs) > 1 else ""
            click.echo(f"{result.op.name}: dropped {configs[0].label}{others}: {reason}")
