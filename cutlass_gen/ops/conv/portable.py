"""What the `direct` kernels that need no Hopper instruction share."""

from collections.abc import Iterator

from cutlass_gen.core.sizes import ceil_div, round_up
from cutlass_gen.core.target import Arch
from cutlass_gen.ops.conv.description import Conv2d

MAX_REGISTERS = 255
SCHEDULERS = 4  # Of a multiprocessor. Each issues one instruction a clock.
_REGISTERS, _MOST_WARPS, _MOST_BLOCKS = 2**16, 32, 16  # The last two are what every architecture allows.


def starts(arch: Arch) -> Iterator[dict[str, bool]]:
    """The next kernel's blocks may land unevenly if they start early, and PDL costs a little after other kernels."""
    yield {"overlap": True, "early": True}
    if arch.capability >= 90:
        yield from ({"overlap": True, "early": False}, {"overlap": False, "early": False})


def start_labels(overlap: bool, early: bool) -> list[str]:
    return ["no PDL"] * (not overlap) + ["late"] * (overlap and not early)


def blocks_that_fit(arch: Arch, threads: int, registers: int, shared_memory: int) -> int:
    """On one multiprocessor. Each scheduler has its own registers."""
    warps = min(_MOST_WARPS, _REGISTERS // SCHEDULERS // (32 * round_up(registers, 8)) * SCHEDULERS)
    return min(_MOST_BLOCKS, warps // (threads // 32), arch.blocks_that_fit(shared_memory))


def even_part(length: int, most: int) -> int:
    """The shortest part of which as few cover the length as of `most`."""
    return ceil_div(length, ceil_div(length, most))


def window_fields(op: Conv2d, *fields: str) -> dict[str, tuple[int, ...]]:
    return {field: tuple(getattr(axis, field) for axis in op.window_axes) for field in fields}
