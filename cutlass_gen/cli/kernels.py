"""The commands that write kernels, and the one that lists them."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from cutlass_gen import api
from cutlass_gen.cli import options
from cutlass_gen.cli.tables import print_results, print_table
from cutlass_gen.codegen.source import built_files
from cutlass_gen.core.errors import InputError, log
from cutlass_gen.core.names import default_module_name, module_name
from cutlass_gen.core.output_folder import check_output
from cutlass_gen.core.target import arch_of
from cutlass_gen.ops.intervals import every_candidate
from cutlass_gen.ops.operation import Operation
from cutlass_gen.profiler import records
from cutlass_gen.profiler.search import Search, executor_for
from cutlass_gen.profiler.selection import target_arch, winners_model


def _module_options(command: options.Command) -> options.Command:
    shared = (
        options.workload,
        click.option("-o", "--output", required=True, type=click.Path(file_okay=False, path_type=Path), help="Folder."),
        options.arch,
        options.backend,
        click.option("--name", help="The module's name. Default: the file's stem, or the operation's name."),
        click.option("--gpu", help="The GPU model whose winners to use."),
        click.option("--require-tuned", is_flag=True, help="Fail rather than use a default configuration."),
    )
    for option in reversed(shared):
        command = option(command)
    return command


@click.command()
@_module_options
def generate(ops: list[Operation], stem: str | None, output: Path, name: str | None, **given: Any) -> None:
    """Write sources and a header. Needs neither nvcc nor a GPU."""
    for path in api.emit(ops, name=stem if name is None else name, **given).write(output):
        click.echo(click.format_filename(path))


def _tune_on(
    devices: list[int] | None, ray: str | None, ops: Sequence[Operation], given: Mapping[str, Any]
) -> dict[str, str]:
    """Fills the cache, and returns the options that pick its winners."""
    search = Search(backend=given["backend"], jobs=given["jobs"])
    with executor_for(devices, ray, given["gpu"]) as executor:
        arch = arch_of(executor.gpu)
        if target_arch(given["arch"] or arch.name) != arch:
            raise InputError(f"arch: is {given['arch']}, but {executor.gpu.model} is {arch.name}")
        search.run(ops, executor)
        return {"gpu": executor.gpu.model, "arch": arch.name}


@click.command()
@_module_options
@options.jobs
@options.devices
@options.ray
@click.option("--no-tune", is_flag=True, help="Never profile: use cached winners, else the defaults.")
def build(
    ops: list[Operation],
    stem: str | None,
    output: Path,
    name: str | None,
    no_tune: bool,
    devices: list[int] | None,
    ray: str | None,
    **given: Any,
) -> None:
    """Write sources, a header and a shared library, tuned if there is a GPU."""
    name = stem if name is None else module_name(name)
    check_output(output, built_files(default_module_name([op.name for op in ops]) if name is None else name))
    if devices or ray is not None:
        if no_tune:
            raise InputError("no-tune: nothing is measured, so it cannot be used with --devices or --ray")
        given |= _tune_on(devices, ray, ops, given)
    module = api.build(ops, name=name, tune=not (no_tune or devices or ray), **given)
    module.save(output)
    arch, tuned = target_arch(module.arch), [kernel.op for kernel in module.values() if kernel.tuned]
    if tuned and (model := winners_model(arch, given["gpu"])):
        found = (records.find(op, arch, model, given["backend"]) for op in tuned)
        print_results([record.result for record in found if record], show_cached=False)
    if defaults := [(kernel.name, kernel.config.label) for kernel in module.values() if not kernel.tuned]:
        print_table(("operation", "default, not tuned"), defaults)
    message = "Wrote the module %s for %s to %s (workspace: %d bytes)"
    log.info(message, module.name, module.arch, output, module.workspace_size)


@click.command()
@options.workload
@options.arch
@options.backend
@click.option("--limit", type=click.IntRange(min=1), help="The most to list for each operation. Default: all.")
@options.as_json
def candidates(
    ops: list[Operation], stem: str | None, arch: str | None, backend: str | None, limit: int | None, as_json: bool
) -> None:
    """List the legal configurations, best guess first."""
    target = target_arch(arch)
    listed = {op.name: list(every_candidate(op, target, backend).items())[:limit] for op in ops}
    if as_json:
        click.echo(json.dumps({name: [config for config, _ in items] for name, items in listed.items()}))
        return
    rows = ((name, f"{estimate:.1f}", config.label) for name, items in listed.items() for config, estimate in items)
    print_table(("operation", "estimate, us", "configuration"), rows, ("estimate, us",))
