"""The `direct` GEMM kernels, with TMA gathering the windows."""

import dataclasses

from cutlass_gen.core.target import Arch
from cutlass_gen.ops import hopper
from cutlass_gen.ops.config import KernelPlan
from cutlass_gen.ops.conv.description import Conv2d
from cutlass_gen.ops.gemm.swapped import SwappedGemm
from cutlass_gen.ops.gemm.tiled import TiledGemm

# The fields of an im2col tensor map are narrow, and more so with an axis for the groups.
_MAX_STRIDE, _MAX_CORNER, _MAX_GROUPED_CORNER = 8, 127, 15


def window_rejection(op: Conv2d) -> str | None:
    if any(axis.stride > _MAX_STRIDE for axis in op.window_axes):
        return f"needs a stride of at most {_MAX_STRIDE}"
    most = _MAX_CORNER if op.groups == 1 else _MAX_GROUPED_CORNER
    if any(max(axis.padding, axis.reach) > most for axis in op.window_axes):
        return f"needs padding and (kernel - 1) * dilation to be at most {most}"
    return None


def _load_rejection(op: Conv2d) -> str | None:
    return hopper.stride_rejection("x", [op.input_type.bytes_for(op.group_channels)]) or window_rejection(op)


def _with_loader(plan: KernelPlan, op: Conv2d) -> KernelPlan:
    loader = "MatrixInputs" if op.is_pointwise else "WindowInputs" if op.groups == 1 else "GroupedWindowInputs"
    return dataclasses.replace(plan, constants={**plan.constants, "inputs": loader})


class TiledConv(TiledGemm):
    headers = (*TiledGemm.headers, "conv_inputs")

    @classmethod
    def kernel_rejection(cls, op: Conv2d, arch: Arch) -> str | None:  # type: ignore[override]
        return hopper.rejection(arch, op.input_type) or _load_rejection(op) or super().kernel_rejection(op, arch)

    def plan(self, op: Conv2d, arch: Arch) -> KernelPlan:  # type: ignore[override]
        return _with_loader(super().plan(op, arch), op)


class SwappedConv(SwappedGemm):
    headers = (*SwappedGemm.headers, "conv_inputs")

    @classmethod
    def kernel_rejection(cls, op: Conv2d, arch: Arch) -> str | None:  # type: ignore[override]
        return hopper.rejection(arch, op.input_type) or _load_rejection(op) or super().kernel_rejection(op, arch)

    def plan(self, op: Conv2d, arch: Arch) -> KernelPlan:  # type: ignore[override]
        return _with_loader(super().plan(op, arch), op)
