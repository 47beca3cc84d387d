"""The commands that write kernels, and the one that lists them."""

import json
from collections import Counter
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
from cutlass_gen.core.target import Arch, arch_of, parse_archs
from cutlass_gen.graph import Graph
from cutlass_gen.ops.intervals import best_guess, every_candidate
from cutlass_gen.profiler import records
from cutlass_gen.profiler.search import Search, executor_for
from cutlass_gen.profiler.selection import requested_models, target_arch, target_archs, winners_model
from cutlass_gen.runtime.module import Model, Module


def _module_options(command: options.Command) -> options.Command:
    shared = (
        options.workload,
        click.option("-o", "--output", required=True, type=click.Path(file_okay=False, path_type=Path), help="Folder."),
        options.archs,
        options.backend,
        click.option("--name", help="The module's name. Default: the file's stem, or the operation's name."),
        click.option(
            "--gpu", multiple=True, help="The GPU model whose winners to use. Repeat it for each architecture."
        ),
        click.option("--require-tuned", is_flag=True, help="Fail rather than use a default configuration."),
    )
    for option in reversed(shared):
        command = option(command)
    return command


@click.command()
@_module_options
def generate(what: options.Workload, stem: str | None, output: Path, name: str | None, **given: Any) -> None:
    """Write sources and a header. Needs neither nvcc nor a GPU."""
    for path in api.emit(what, name=stem if name is None else name, **given).write(output):
        click.echo(click.format_filename(path))


def _tune_on(
    devices: list[int] | None, ray: str | None, what: options.Workload, given: Mapping[str, Any]
) -> dict[str, object]:
    """Fills the cache for the architecture that this GPU would run, and returns the options that pick its winners."""
    models = given["gpu"] or ()
    with executor_for(devices, ray, next(iter(models), None)) as executor:
        gpu = executor.gpu
        archs = parse_archs(given["arch"] or arch_of(gpu).name)
        arch = max(archs, key=lambda own: (own.runs_on(gpu.capability), own.capability))
        search = Search(backend=given["backend"], jobs=given["jobs"], apart=isinstance(what, list), arch=arch.name)
        search.run(options.operations_of(what, arch, given["backend"]), executor)
        return {"gpu": [gpu.model, *models[1:]], "arch": [own.name for own in archs]}


def _print_choices(module: Module, arch: Arch, is_first: bool, model: str | None, backend: str | None) -> None:
    ops = [kernel.op for kernel in module.values()]
    found = {op: records.find(op, arch, model, backend) if model else None for op in ops}
    if winners := [record.result for record in found.values() if record]:
        print_results(winners, show_cached=False)
    # A module keeps only its first architecture's configurations, and guessing over a range is slow.
    guesses = {op: module[op.name].config if is_first else best_guess(op, arch, backend) for op in ops if not found[op]}
    if defaults := [(op.name, config.label) for op, config in guesses.items()]:
        print_table(("operation", "default, not tuned"), defaults)


@click.command()
@_module_options
@options.jobs
@options.devices
@options.ray
@click.option("--no-tune", is_flag=True, help="Never profile: use cached winners, else the defaults.")
def build(
    what: options.Workload,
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
    functions = [what.name] if isinstance(what, Graph) else [op.name for op in what]
    check_output(output, built_files(default_module_name(functions) if name is None else name))
    if devices or ray is not None:
        if no_tune:
            raise InputError("no-tune: nothing is measured, so it cannot be used with --devices or --ray")
        given |= _tune_on(devices, ray, what, given)
    built = api.build(what, name=name, tune=not (no_tune or devices or ray), **given)
    built.save(output)
    if isinstance(built, Model):
        module = Module(built._library)
        print_table(
            ("kind", "launches"), ((kind, str(n)) for kind, n in Counter(step.kind for step in built.steps).items())
        )
    else:
        module, archs = built, target_archs(built.arch)
        for arch, model in zip(archs, requested_models(archs, given["gpu"]), strict=True):
            if len(archs) > 1:
                click.echo(f"{arch.name}:")
            _print_choices(module, arch, arch == archs[0], winners_model(arch, model), given["backend"])
    message = "Wrote the module %s for %s to %s (workspace: %d bytes)"
    log.info(message, module.name, module.arch, output, module.workspace_size)


@click.command()
@click.argument("folder", type=click.Path(path_type=Path))
@click.argument("checkpoint", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--ignore-unknown", is_flag=True, help="Allow tensors that the model does not have.")
def weights(folder: Path, checkpoint: Sequence[Path], ignore_unknown: bool) -> None:
    """Replace a built model's weights with those of safetensors files. Compiles nothing."""
    module = api.load(folder)
    module.load_weights(checkpoint, strict=not ignore_unknown)
    module.save(folder)
    log.info("Replaced the weights of %s in %s", module.name, folder)


@click.command()
@options.workload
@options.arch
@options.backend
@click.option("--limit", type=click.IntRange(min=1), help="The most to list for each operation. Default: all.")
@options.as_json
def candidates(
    what: options.Workload, stem: str | None, arch: str | None, backend: str | None, limit: int | None, as_json: bool
) -> None:
    """List the legal configurations, best guess first."""
    ops = options.operations_of(what, target := target_arch(arch), backend)
    listed = {op.name: list(every_candidate(op, target, backend).items())[:limit] for op in ops}
    if as_json:
        click.echo(json.dumps({name: [config for config, _ in items] for name, items in listed.items()}))
        return
    rows = ((name, f"{estimate:.1f}", config.label) for name, items in listed.items() for config, estimate in items)
    print_table(("operation", "estimate, us", "configuration"), rows, ("estimate, us",))
