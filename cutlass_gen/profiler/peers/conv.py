"""The ways in which PyTorch and cuDNN can compute a convolution with its epilogue, channels last."""

from functools import partial
from typing import Any

import torch

from cutlass_gen.expression.syntax import parse
from cutlass_gen.ops.conv.description import Conv2d
from cutlass_gen.profiler.peers.epilogue import WITH_BIAS, Arguments, Peer, finished, starts_with_bias


def _convolve(function: Any, op: Conv2d, arguments: Arguments) -> Any:
    """PyTorch names the axes NCHW whatever their order in memory."""
    x, w = (arguments[name].permute(0, 3, 1, 2) for name in op.main_inputs)
    windows = ([getattr(axis, field) for axis in op.window_axes] for field in ("stride", "padding", "dilation"))
    bias = arguments["bias"] if starts_with_bias(op) else None
    return function(x, w, bias, *windows, op.groups).permute(0, 2, 3, 1)


def separate(op: Conv2d, arguments: Arguments) -> Any:
    return finished(op, arguments, _convolve(torch.conv2d, op, arguments), WITH_BIAS if starts_with_bias(op) else "acc")


def peers(op: Conv2d) -> dict[str, Peer]:
    found: dict[str, Peer] = {"cuDNN" if op.fused.expression == "acc" else "cuDNN + separate": partial(separate, op)}
    if starts_with_bias(op) and op.fused.expression == parse("bias_relu"):
        found["cuDNN fused"] = partial(_convolve, torch.cudnn_convolution_relu, op)
    return found
