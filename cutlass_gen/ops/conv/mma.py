"""The `direct` GEMM kernel on mma.sync, with its threads gathering the windows."""

import dataclasses

from cutlass_gen.core.sizes import ceil_div
from cutlass_gen.core.target import Arch
from cutlass_gen.ops import mma
from cutlass_gen.ops.config import KernelPlan
from cutlass_gen.ops.conv.description import Conv2d
from cutlass_gen.ops.costs import COSTS
from cutlass_gen.ops.gemm.mma import MmaGemm

_MOST_TAPS = 16  # Along either axis: a window has a bit for each.
_TALLEST_TILE = 256
_MOST_TILE_BYTES = 2**34  # Chunks are counted in 32 bits, from a tile's first image.


class MmaConv(MmaGemm):
    headers = (*MmaGemm.headers, "conv_mma_inputs")

    @classmethod
    def kernel_rejection(cls, op: Conv2d, arch: Arch) -> str | None:  # type: ignore[override]
        if reason := mma.rejection(arch, op.input_type):
            return reason
        if any(cls._reasons_to_pack(op)):
            return f"needs the channels of a group to be a multiple of {op.input_type.elements_in(mma.CHUNK_BYTES)}"
        down, across = op.window_axes
        if max(down.kernel, across.kernel) > _MOST_TAPS:
            return f"needs a kernel of at most {_MOST_TAPS} x {_MOST_TAPS}"
        images = 1 + ceil_div(_TALLEST_TILE, down.windows * across.windows)
        if images * op.matrices[0].byte_strides[0] > _MOST_TILE_BYTES:
            return "has too many bytes of x under one tile"
        return super().kernel_rejection(op, arch)

    def _registers(self, op: Conv2d) -> int:  # type: ignore[override]
        windows = ceil_div(self.tile_m * min(self.step_bytes, 128) // mma.CHUNK_BYTES, 32 * self._warps)
        return super()._registers(op) + (0 if op.is_pointwise else 2 * windows + 6)

    def _chunk_clocks(self, op: Conv2d) -> float:  # type: ignore[override]
        return super()._chunk_clocks(op) if op.is_pointwise else COSTS["mma_window_chunk_clocks"]

    def plan(self, op: Conv2d, arch: Arch) -> KernelPlan:  # type: ignore[override]
        plan, loader = super().plan(op, arch), "CopiedInputs" if op.is_pointwise else "CopiedWindowInputs"
        return dataclasses.replace(plan, constants={**plan.constants, "inputs": loader})
