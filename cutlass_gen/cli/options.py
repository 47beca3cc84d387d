"""The options that several commands share."""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from cutlass_gen import api
from cutlass_gen.core.errors import InputError, not_one_of
from cutlass_gen.core.names import function_name, module_name_from
from cutlass_gen.core.target import Arch
from cutlass_gen.graph import Graph
from cutlass_gen.ops import DESCRIPTIONS
from cutlass_gen.ops.config import BACKENDS
from cutlass_gen.ops.operation import Operation
from cutlass_gen.profiler.selection import named_operations
from cutlass_gen.workload import parse_inline, read_workload
from cutlass_gen.workload.spelling import keyword

Command = Callable[..., None]
Workload = list[Operation] | Graph


def _device_numbers(context: click.Context, option: click.Parameter, text: str | None) -> list[int] | None:
    if text is not None and not re.fullmatch(r" *[0-9]{1,5}( *, *[0-9]{1,5})* *", text):
        raise InputError(f"devices: expected GPU numbers such as 0,1, got {text!r}")
    return None if text is None else [int(number) for number in text.split(",")]


def workload(command: Command) -> Command:
    """Gives the command `what`, a graph or named operations, and `stem`, the module name that their file suggests."""

    @click.argument("workload", nargs=-1, required=True)
    @click.option(
        "--skip-unsupported", is_flag=True, help="Leave out rows of another program's file that cannot be read."
    )
    @functools.wraps(command)
    def reading_first(workload: Sequence[str], skip_unsupported: bool, **options: Any) -> None:
        command(*_read(workload, skip_unsupported, options.get("name")), **options)

    return reading_first


arch = click.option("--arch", help="Such as sm_80 or sm_90a. Default: the GPU present, else sm_90a.")
archs = click.option(
    "--arch", help="One or several, as in sm_80,sm_90a; for a model also cpu. Default: the GPU present, else sm_90a."
)
tuned_arch = click.option("--arch", help="An earlier architecture whose kernels to run on this GPU. Default: its own.")
backend = click.option("--backend", type=click.Choice(BACKENDS), help="Default: they compete.")
jobs = click.option("--jobs", type=int, help="Compiles at once. Default: what cores and memory allow.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
devices = click.option(
    "--devices", callback=_device_numbers, help="The GPUs that time, such as 0,1. Default: the first."
)
ray = click.option("--ray", metavar="ADDRESS", help="Compile and time on this Ray cluster.")


def operations_of(what: Workload, arch: Arch, backend: str | None) -> list[Operation]:
    return api.lower(what, True, [arch], backend)[1]


def _read(words: Sequence[str], skip_unsupported: bool, name: str | None) -> tuple[Workload, str | None]:
    first = words[0]
    if keyword(first) in DESCRIPTIONS:
        return [parse_inline(words)], None
    if not Path(first).suffix and not Path(first).exists():
        raise not_one_of("op", first, DESCRIPTIONS)
    if len(words) > 1:
        raise InputError(f"workload: expected one file, but {words[1]!r} follows {first}")
    stem = module_name_from(Path(first).stem)
    if Path(first).suffix.lower() == ".pt2":
        from cutlass_gen.torch import exported, saved  # Imports PyTorch.

        return exported.to_graph(saved.read_program(first), function_name("name", name or stem)), stem
    return named_operations(read_workload(first, skip_unsupported=skip_unsupported)), stem
