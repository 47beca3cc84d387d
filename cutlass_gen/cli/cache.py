"""The commands that manage the caches."""

import shutil
from pathlib import Path

import click

from cutlass_gen.cli.tables import print_table
from cutlass_gen.profiler import records
from cutlass_gen.storage import cache_root, publish, writing_to
from cutlass_gen.toolchain import binaries

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.group()
def cache() -> None:
    """List, move or remove cached winners and binaries."""


@cache.command("list")
def list_winners() -> None:
    """Show the cached winners."""
    rows = []
    for record in records.all_records():
        result = record.result
        notes = (result.effort, record.backend, not result.complete and "cut short", record.stale and "stale")
        search = ", ".join(note for note in notes if note)
        operation = f"{result.op.kind} {result.op.summary}"
        rows.append((result.op.name, operation, result.gpu, result.config.label, f"{result.microseconds:.1f}", search))
    if rows:
        print_table(("name", "operation", "GPU", "winner", "microseconds", "search"), sorted(rows), ("microseconds",))
    count, size = binaries.usage()
    click.echo(f"{len(rows)} winner(s) and {count} binaries ({size / 2**20:.0f} MB) in {cache_root()}")


@cache.command("export")
@click.argument("file", type=_FILE)
def export_winners(file: Path) -> None:
    """Write all winners to FILE."""
    found = records.all_records()
    text = records.export_text(found)
    if file.exists() and not file.is_file():  # A pipe or a device cannot be replaced by a rename.
        file.write_text(text)
    else:
        publish(file.resolve().parent, {file.resolve().name: text.encode()})
    click.echo(f"Exported {len(found)} winner(s) to {file}")


@cache.command("import")
@click.argument("file", type=_FILE)
def import_winners(file: Path) -> None:
    """Add the winners in FILE. One from a wider search is never replaced."""
    found = records.read_export(file)
    kept = sum(records.store(record) for record in found)
    click.echo(f"Imported {kept} of {len(found)} winner(s)")


@cache.command()
def clear() -> None:
    """Remove all winners and binaries."""
    # Only these two: the cache's folder may be one that holds other things as well.
    for folder in filter(Path.exists, (records.folder(), binaries.folder())):
        with writing_to(folder):
            shutil.rmtree(folder)
    click.echo(f"Cleared {cache_root()}")
