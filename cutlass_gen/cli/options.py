"""The options that several commands share."""

import re
from collections.abc import Sequence
from pathlib import Path

import click

from cutlass_gen.errors import InputError, not_one_of
from cutlass_gen.names import module_name_from
from cutlass_gen.ops import DESCRIPTIONS
from cutlass_gen.ops.config import BACKENDS
from cutlass_gen.ops.operation import Operation
from cutlass_gen.selection import named_operations
from cutlass_gen.workload import parse_inline, read_workload
from cutlass_gen.workload.spelling import keyword


def _device_numbers(context: click.Context, option: click.Parameter, text: str | None) -> list[int] | None:
    if text is not None and not re.fullmatch(r" *[0-9]{1,5}( *, *[0-9]{1,5})* *", text):
        raise InputError(f"devices: expected GPU numbers such as 0,1, got {text!r}")
    return None if text is None else [int(number) for number in text.split(",")]


workload = click.argument("workload", nargs=-1, required=True)
arch = click.option("--arch", help="Such as sm_80 or sm_90a. Default: the GPU present, else sm_90a.")
backend = click.option("--backend", type=click.Choice(BACKENDS), help="Default: they compete.")
jobs = click.option("--jobs", type=int, help="Compiles at once. Default: what cores and memory allow.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
devices = click.option(
    "--devices", callback=_device_numbers, help="The GPUs that time, such as 0,1. Default: the first."
)
ray = click.option("--ray", metavar="ADDRESS", help="Compile and time on this Ray cluster.")


def read(words: Sequence[str]) -> tuple[list[Operation], str | None]:
    """The operations, each with a name of its own, and the module name that their file suggests."""
    first = words[0]
    if keyword(first) in DESCRIPTIONS:
        return [parse_inline(words)], None
    if not Path(first).suffix and not Path(first).exists():
        raise not_one_of("op", first, DESCRIPTIONS)
    if len(words) > 1:
        raise InputError(f"workload: expected one file, but {words[1]!r} follows {first}")
    return named_operations(read_workload(first)), module_name_from(Path(first).stem)
