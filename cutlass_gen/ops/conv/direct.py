"""The `direct` GEMM kernels, with TMA gathering the windows."""

from cutlass_gen.core.target import Arch
from cutlass_gen.ops.conv.description import Conv2d
from cutlass_gen.ops.gemm.swapped import SwappedGemm
from cutlass_gen.ops.gemm.tiled import TiledGemm

# The fields of an im2col tensor map are narrow.
_MAX_STRIDE, _MAX_CORNER = 8, 127


def _window_rejection(op: Conv2d) -> str | None:
    if any(axis.stride > _MAX_STRIDE for axis in op.window_axes):
        return f"needs a stride of at most {_MAX_STRIDE}"
    if any(max(axis.padding, axis.reach) > _MAX_CORNER for axis in op.window_axes):
        return f"needs padding and (kernel - 1) * dilation to be at most {_MAX_CORNER}"
    return None


class TiledConv(TiledGemm):
    headers = (*TiledGemm.headers, "conv_inputs")

    @classmethod
    def kernel_rejection(cls, op: Conv2d, arch: Arch) -> str | None:  # type: ignore[override]
        return super().kernel_rejection(op, arch) or _window_rejection(op)


class SwappedConv(SwappedGemm):
    headers = (*SwappedGemm.headers, "conv_inputs")

    @classmethod
    def kernel_rejection(cls, op: Conv2d, arch: Arch) -> str | None:  # type: ignore[override]
        return super().kernel_rejection(op, arch) or _window_rejection(op)
