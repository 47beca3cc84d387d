"""The `classic` kernel: the main loops of CUTLASS's implicit GEMM."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from cutlass_gen.core.sizes import ceil_div
from cutlass_gen.core.target import Arch
from cutlass_gen.ops.conv.description import Conv2d
from cutlass_gen.ops.gemm.classic import ClassicGemm

_MASK_BITS = 32


@dataclass(frozen=True, eq=False)
class ClassicConv(ClassicGemm):
    headers = ("conv_classic",)

    flat: bool = False  # A step runs on from one tap's channels into the next one's.

    def _steps(self, op: Conv2d) -> int:  # type: ignore[override]
        depth = self.tile_k * self.splits
        return ceil_div(op.k, depth) if self.flat else op.steps(depth)

    def _offset_rejection(self, op: Conv2d) -> str | None:
        """CUTLASS's iterator has a bit for each row and column of the kernel, and 32-bit offsets."""
        if self.flat:
            return None
        down, across = op.window_axes
        if max(down.kernel, across.kernel) > _MASK_BITS:
            return f"needs flat for a kernel of over {_MASK_BITS}"
        padded = (op.height + 2 * down.padding) * (op.width + 2 * across.padding) * op.in_channels
        if (ceil_div(self.tile_m, down.windows * across.windows) + 1) * padded >= 2**31:
            return "needs flat for images this large"
        return None

    @classmethod
    def space(cls, op: Conv2d, arch: Arch) -> Iterator[Self]:  # type: ignore[override]
        for config in super().space(op, arch):
            yield config
            # It costs divisions at each step, so it has to save steps or be the only way.
            flat = config.replace(flat=True)
            if flat._steps(op) < config._steps(op) or config._offset_rejection(op):
                yield flat

    def config_rejection(self, op: Conv2d, arch: Arch) -> str | None:  # type: ignore[override]
        return super().config_rejection(op, arch) or self._offset_rejection(op)

    @property
    def label(self) -> str:
        return super().label + ", flat" * self.flat
