"""Prints tables. Cells are plain text, never markup."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from cutlass_gen.ops.ranged import RangedConfig
from cutlass_gen.profiler.results import Result

_SPEED = ("microseconds", "TFLOP/s")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], numeric: Collection[str] = ()) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        table.add_column(heading, justify="right" if heading in numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    console = Console()
    if not console.is_terminal:
        console.width = 1000  # A file or a pipe gets whole lines.
    console.print(table)


def _print_by_size(result: Result, intervals: RangedConfig) -> None:
    """Each interval's winner, at the last sizes where it was measured."""
    shipped = {trial.sizes: trial for trial in reversed(result.trials)}
    rows = []
    for upper, config in intervals:
        trial = shipped.get(sizes := result.op.typical_sizes(upper))
        time = trial.microseconds if trial and trial.config == config else None
        speed = (f"{time:.1f}", f"{result.op.at(sizes).flops / time / 1e6:.1f}") if time else ("", "")
        rows.append((", ".join(map(str, upper)), config.label, *speed))
    names = ", ".join(dim.name for dim in result.op.dims)
    click.echo()
    print_table((f"{result.op.name}: {names} up to", "winner", *_SPEED), rows, _SPEED)


def print_results(results: Collection[Result], show_cached: bool = True) -> None:
    def search(result: Result) -> str:
        timed = sum(trial.error is None for trial in result.trials)
        notes = {f"{timed} timed": True, "cut short": not result.complete, "cached": result.cached and show_cached}
        return ", ".join(note for note, applies in notes.items() if applies)

    rows = [(r.op.name, r.config.label, f"{r.microseconds:.1f}", f"{r.tflops:.1f}", search(r)) for r in results]
    print_table(("operation", "winner", *_SPEED, "search"), rows, _SPEED)
    for result in results:
        if isinstance(result.config, RangedConfig) and result.trials:
            _print_by_size(result, result.config)
        dropped = [trial for trial in result.trials if trial.error]
        examples = {trial.error: trial.config.label for trial in reversed(dropped)}
        for reason, count in Counter(trial.error for trial in dropped).items():
            others = f" and {count - 1} more" if count > 1 else ""
            click.echo(f"{result.op.name}: dropped {examples[reason]}{others}: {reason}")
