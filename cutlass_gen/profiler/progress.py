"""Shows long work as a live bar, where standard error is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Receives what is happening now, and how many more steps are done.
Advance = Callable[[str, int], None]


@contextmanager
def progress_bar(total: int) -> Iterator[Advance]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda activity, steps: None
        return
    from rich import progress  # Slow to import, and most calls never draw.
    from rich.console import Console

    columns = (progress.TextColumn("{task.description}", markup=False), progress.BarColumn())
    counters = (progress.MofNCompleteColumn(), progress.TimeElapsedColumn())
    with progress.Progress(
        *columns, *counters, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task("compiling", total=total)
        yield lambda activity, steps: bar.update(task, description=activity, advance=steps)
