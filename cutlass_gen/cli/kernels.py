"""The commands that take a workload."""

import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from cutlass_gen import api
from cutlass_gen.cli.tables import print_results, print_table
from cutlass_gen.errors import InputError, not_one_of
from cutlass_gen.names import module_name_from
from cutlass_gen.ops import DESCRIPTIONS
from cutlass_gen.ops.config import BACKENDS
from cutlass_gen.ops.intervals import every_candidate
from cutlass_gen.ops.operation import Operation
from cutlass_gen.profiler import records
from cutlass_gen.profiler.progress import log
from cutlass_gen.profiler.results import EFFORTS
from cutlass_gen.selection import named_operations, target_arch, winners_model
from cutlass_gen.workload import parse_inline, read_workload
from cutlass_gen.workload.spelling import keyword

Command = TypeVar("Command", bound=Callable[..., None])

_workload = click.argument("workload", nargs=-1, required=True)
_arch = click.option("--arch", help="Such as sm_80 or sm_90a. Default: the GPU present, else sm_90a.")
_backend = click.option("--backend", type=click.Choice(BACKENDS), help="Default: they compete.")
_jobs = click.option("--jobs", type=int, help="Compiles at once. Default: what cores and memory allow.")
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")


def _module_options(command: Command) -> Command:
    options = (
        _workload,
        click.option("-o", "--output", required=True, type=click.Path(file_okay=False, path_type=Path), help="Folder."),
        _arch,
        _backend,
        click.option("--name", help="The module's name. Default: the file's stem, or the operation's name."),
        click.option("--gpu", help="The GPU model whose winners to use."),
        click.option("--require-tuned", is_flag=True, help="Fail rather than use a default configuration."),
    )
    for option in reversed(options):
        command = option(command)
    return command


def _read(words: Sequence[str]) -> tuple[list[Operation], str | None]:
    """The operations, and the module name that their file suggests."""
    first = words[0]
    if keyword(first) in DESCRIPTIONS:
        return [parse_inline(words)], None
    if not Path(first).suffix and not Path(first).exists():
        raise not_one_of("op", first, DESCRIPTIONS)
    if len(words) > 1:
        raise InputError(f"workload: expected one file, but {words[1]!r} follows {first}")
    return named_operations(read_workload(first)), module_name_from(Path(first).stem)


def _print_paths(paths: Iterable[Path]) -> None:
    for path in paths:
        click.echo(click.format_filename(path))


@click.command()
@_module_options
def generate(workload: Sequence[str], output: Path, name: str | None, **options: Any) -> None:
    """Write sources and a header. Needs neither nvcc nor a GPU."""
    ops, stem = _read(workload)
    _print_paths(api.emit(ops, name=stem if name is None else name, **options).write(output))


@click.command()
@_module_options
@_jobs
@click.option("--no-tune", is_flag=True, help="Never profile: use cached winners, else the defaults.")
def build(workload: Sequence[str], output: Path, name: str | None, no_tune: bool, **options: Any) -> None:
    """Write sources, a header and a shared library, tuned if there is a GPU."""
    ops, stem = _read(workload)
    module = api.build(ops, name=stem if name is None else name, tune=not no_tune, **options)
    module.save(output)
    arch, tuned = target_arch(module.arch), [kernel.op for kernel in module.values() if kernel.tuned]
    if tuned and (model := winners_model(arch, options["gpu"])):
        found = (records.find(op, arch, model, options["backend"]) for op in tuned)
        print_results([record.result for record in found if record], show_cached=False)
    if defaults := [(kernel.name, kernel.config.label) for kernel in module.values() if not kernel.tuned]:
        print_table(("operation", "default, not tuned"), defaults)
    log.info(
        "Wrote the module %s for %s to %s (workspace: %d bytes)",
        module.name,
        module.arch,
        output,
        module.workspace_size,
    )


@click.command()
@_workload
@click.option("--effort", type=click.Choice(EFFORTS), default="default", help="One candidate, the promising, or all.")
@_backend
@_jobs
@click.option("--budget", type=float, help="Seconds after which each operation keeps its best so far.")
@_json
def profile(workload: Sequence[str], as_json: bool, **options: Any) -> None:
    """Compile, check and time candidates on the GPU, and cache the best."""
    results = api.profile(_read(workload)[0], **options)
    if as_json:
        fields = {
            name: vars(r) | {"op": r.op.to_dict(), "tflops": r.tflops, "trials": [t.to_dict() for t in r.trials]}
            for name, r in results.items()
        }
        click.echo(json.dumps(fields, indent=1))
    else:
        print_results(results.values())


@click.command()
@_workload
@_arch
@_backend
@click.option("--limit", type=click.IntRange(min=1), help="The most to list for each operation. Default: all.")
@_json
def candidates(
    workload: Sequence[str], arch: str | None, backend: str | None, limit: int | None, as_json: bool
) -> None:
    """List the legal configurations, best guess first."""
    ops, target = _read(workload)[0], target_arch(arch)
    listed = {op.name: list(every_candidate(op, target, backend).items())[:limit] for op in ops}
    if as_json:
        click.echo(json.dumps({name: [config for config, _ in items] for name, items in listed.items()}))
        return
    # Plain lines: laying out a table of thousands of rows would take many seconds.
    width = max(len("operation"), *map(len, listed))
    click.echo(f"{'operation':{width}}  estimate, us  configuration")
    for name, items in listed.items():
        click.echo("\n".join(f"{name:{width}}  {estimate:12.1f}  {config.label}" for config, estimate in items))
