"""For rows that TMA cannot address, or only wastefully: a first launch repacks them, and the `tiled` kernel follows."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Self

from cutlass_gen.core.errors import InputError
from cutlass_gen.core.sizes import ceil_div, round_up
from cutlass_gen.core.target import Arch
from cutlass_gen.ops import hopper
from cutlass_gen.ops.config import MAX_BLOCKS, KernelPlan
from cutlass_gen.ops.conv.description import Conv2d
from cutlass_gen.ops.conv.direct import TiledConv, window_rejection

_PIECE, _LINE = 8, 64  # Elements that a thread writes, and that fill one line of a stage.
_PART_ALIGNMENT = 256
_START_US, _READ_CLOCKS = 1.2, 0.25  # The latter is a multiprocessor's, for each load of a thread.


def _row_length(op: Conv2d, unfolds: bool) -> int:
    return op.k if unfolds else op.group_channels


def _multiple(length: int) -> int:
    """TMA is fastest on whole lines, which are worth some zeros."""
    return _LINE if 3 * round_up(length, _LINE) <= 4 * length else _PIECE


@lru_cache(maxsize=256)
def _repacked(op: Conv2d, unfolds: bool) -> Conv2d | None:
    """What the second launch computes, unless that is too large."""
    length = _row_length(op, unfolds)
    channels = op.groups * round_up(length, _multiple(length))
    try:
        if not unfolds:
            return dataclasses.replace(op, in_channels=channels)
        height, width = (axis.windows for axis in op.window_axes)
        pointwise = {"kernel": 1, "stride": 1, "padding": 0, "dilation": 1}
        return dataclasses.replace(op, height=height, width=width, in_channels=channels, **pointwise)  # type: ignore[arg-type]
    except InputError:
        return None


def _way_rejection(op: Conv2d, arch: Arch, unfolds: bool) -> str | None:
    if unfolds and op.groups > 1:
        return "cannot unfold groups"
    inner = _repacked(op, unfolds)
    if inner is None or sum(matrix.size for matrix in inner.matrices[:2]) > _PIECE * MAX_BLOCKS:
        return "has too much to repack"
    return TiledConv.kernel_rejection(inner, arch)


def _ways(op: Conv2d, arch: Arch) -> list[bool]:
    """Whether to unfold. It makes x larger, so it has to save steps or be the only way."""
    pads = op.group_channels % _PIECE != 0
    unfolds = window_rejection(op) is not None or 3 * ceil_div(op.k, _LINE) <= 2 * op.steps(_LINE)
    return [way for way, helps in ((False, pads), (True, unfolds)) if helps and not _way_rejection(op, arch, way)]


@dataclass(frozen=True, eq=False)
class RepackedConv(TiledConv):
    form = "repacked"
    headers = ("conv_repacked",)
    entries = ("RepackedConv", *TiledConv.entries)

    unfolds: bool = False  # Each window becomes a row of a matrix. Otherwise each group's channels are padded.

    @cached_property
    def _tiled(self) -> TiledConv:
        return TiledConv(**{name: getattr(self, name) for name in TiledConv.declared_fields()})

    @classmethod
    def _of(cls, tiled: TiledConv, unfolds: bool) -> Self:
        return cls(**{name: getattr(tiled, name) for name in tiled.declared_fields()}, unfolds=unfolds)

    def copied_bytes(self, op: Conv2d) -> int:  # type: ignore[override]
        return sum(round_up(size, _PART_ALIGNMENT) for size in self._copies(op))

    def _inner(self, op: Conv2d) -> Conv2d:
        inner = _repacked(op, self.unfolds)
        assert inner is not None
        return inner

    def _copies(self, op: Conv2d) -> tuple[int, int]:
        """Of x and of w."""
        x, w, _ = (inner := self._inner(op)).matrices
        return x.span_bytes, w.span_bytes * (inner.k != op.k)

    def _read_widths(self, op: Conv2d) -> tuple[int, int]:
        """Without dilation, a window's row is contiguous in x."""
        _, across = op.window_axes
        is_run = self.unfolds and across.dilation == 1
        pixels = math.gcd(across.length, across.kernel, across.stride, across.padding) if is_run else 1
        return math.gcd(_PIECE, pixels * op.group_channels), math.gcd(_PIECE, _row_length(op, self.unfolds))

    @classmethod
    def kernel_rejection(cls, op: Conv2d, arch: Arch) -> str | None:  # type: ignore[override]
        if reason := hopper.rejection(arch, op.input_type):
            return reason
        return _way_rejection(op, arch, unfolds=False) and _way_rejection(op, arch, unfolds=op.groups == 1)

    @classmethod
    def space(cls, op: Conv2d, arch: Arch) -> Iterator[Self]:  # type: ignore[override]
        for unfolds in _ways(op, arch):
            if inner := _repacked(op, unfolds):
                yield from (cls._of(tiled, unfolds) for tiled in TiledConv.space(inner, arch))

    def variants(self, op: Conv2d, arch: Arch) -> Iterator[Self]:  # type: ignore[override]
        return (self._of(tiled, self.unfolds) for tiled in self._tiled.variants(self._inner(op), arch))

    def config_rejection(self, op: Conv2d, arch: Arch) -> str | None:  # type: ignore[override]
        return _way_rejection(op, arch, self.unfolds) or self._tiled.config_rejection(self._inner(op), arch)

    def estimate(self, op: Conv2d, arch: Arch) -> float:  # type: ignore[override]
        copied = self._copies(op)
        reads = sum(size // 2 / width for size, width in zip(copied, self._read_widths(op), strict=True))
        memory = (min(op.matrices[0].span_bytes, copied[0]) + sum(copied) / 2) / arch.memory_bytes_per_us
        copy = max(memory, _READ_CLOCKS * reads / arch.multiprocessors / arch.clocks_per_us)
        return _START_US + copy + self._tiled.estimate(self._inner(op), arch)

    def plan(self, op: Conv2d, arch: Arch) -> KernelPlan:  # type: ignore[override]
        plan, multiple = self._tiled.plan(self._inner(op), arch), _multiple(_row_length(op, self.unfolds))
        reads = zip(op.main_inputs, self._read_widths(op), self._copies(op), strict=True)
        return KernelPlan(
            constants={**plan.constants, "multiple": multiple, "widths": self._read_widths(op)},
            alignments={
                **plan.alignments,
                **{name: op.input_type.bytes_for(width) for name, width, size in reads if size},
            },
            workspace_size=self.copied_bytes(op) + plan.workspace_size,
        )

    @property
    def label(self) -> str:
        return f"{self._tiled.label}, {'unfolded' if self.unfolds else 'padded'}"
