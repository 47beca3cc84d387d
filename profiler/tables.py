"""Where the benchmarks' tables go."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "docs/results"


@contextmanager
def table(name: str) -> Iterator[Callable[[str], None]]:
    """Lines are shown as they come, and replace the file only once all are there."""
    lines: list[str] = []

    def write(text: str) -> None:
        print(text, flush=True)
        lines.append(text)

    yield write
    (FOLDER / f"{name}.md").write_text("\n".join(lines) + "\n")
