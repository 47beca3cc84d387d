"""What the `halo` and `depthwise` kernels share."""

from collections.abc import Iterator

from cutlass_gen.core.target import Arch, Feature
from cutlass_gen.ops.conv.description import Conv2d


def starts(arch: Arch) -> Iterator[dict[str, bool]]:
    """The next kernel's blocks may land unevenly if they start early, and PDL costs a little after other kernels."""
    yield {"overlap": True, "early": True}
    if arch.has(Feature.PDL):
        yield from ({"overlap": True, "early": False}, {"overlap": False, "early": False})


def start_labels(overlap: bool, early: bool) -> list[str]:
    return ["no PDL"] * (not overlap) + ["late"] * (overlap and not early)


def window_fields(op: Conv2d, *fields: str) -> dict[str, tuple[int, ...]]:
    return {field: tuple(getattr(axis, field) for axis in op.window_axes) for field in fields}
