"""The commands that manage the caches."""

from pathlib import Path

import click

from cutlass_gen.cli.tables import print_table
from cutlass_gen.core.errors import InputError
from cutlass_gen.core.storage import cache_root, opening_of, publish
from cutlass_gen.profiler import records
from cutlass_gen.toolchain import binaries

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.group()
def cache() -> None:
    """List, move or remove cached winners and binaries."""


@cache.command("list")
def list_winners() -> None:
    """Show the cached winners."""
    rows, compiler = [], records.compiler_version()
    for record in records.all_records(with_trials=False):
        result, is_stale = record.result, record.is_stale_for(compiler)
        notes = (
            result.effort,
            result.timing,
            record.backend,
            record.on_later_gpu and f"kernels of {record.arch.name}",
            not result.complete and "cut short",
            is_stale and "stale",
        )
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
    """Write all winners to FILE. It replaces only an earlier export."""
    if file.is_file() and (opening := opening_of(file)) and not records.is_export(opening):
        raise InputError(f"file: {file} exists and is not an export of winners; move it or choose another name")
    found = records.all_records()
    text = records.export_text(found)
    is_stream = file.exists() and not file.is_file()
    if is_stream:  # A pipe or a device cannot be replaced by a rename.
        file.write_text(text)
    else:
        publish(file.resolve().parent, {file.resolve().name: text.encode()})
    click.echo(f"Exported {len(found)} winner(s) to {file}", err=is_stream)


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
    records.clear()
    binaries.clear()
    click.echo(f"Cleared {cache_root()}")
