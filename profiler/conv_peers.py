"""The ways in which PyTorch and cuDNN can compute a convolution with a bias and ReLU, channels last."""

from typing import Any

import torch

from cutlass_gen.epilogue.expression import parse
from cutlass_gen.ops.conv.description import Conv2d
from profiler.gemm_peers import Arguments, Contender, assert_close

SIZES = "batch, height, width, in, out, kernel, stride"


def _operands(op: Conv2d, arguments: Arguments) -> tuple[Any, ...]:
    """PyTorch names the axes NCHW whatever their order in memory."""
    x, w = (arguments[name].permute(0, 3, 1, 2) for name in op.main_inputs)
    windows = ([getattr(axis, field) for axis in op.window_axes] for field in ("stride", "padding", "dilation"))
    return x, w, arguments["bias"], *windows, 1


def _separate(op: Conv2d, arguments: Arguments) -> Any:
    return torch.conv2d(*_operands(op, arguments)).relu_().permute(0, 2, 3, 1)


def check(op: Conv2d, arguments: Arguments, found: Any, is_peer: bool) -> None:
    assert_close(found, _separate(op, {name: value.double() for name, value in arguments.items()}), is_peer)


def sizes(op: Conv2d) -> str:
    return ", ".join(map(str, (op.batch, op.height, op.width, op.in_channels, op.out_channels, op.kernel, op.stride)))


def peers(op: Conv2d, sample: Arguments) -> dict[str, Contender]:
    if op.fused.expression != parse("bias_relu"):
        raise ValueError(f"{op.name}: there are peers only for the epilogue bias_relu")
    torch.backends.cudnn.benchmark = True  # cuDNN then times its own candidates.
    return {
        "cuDNN + separate": lambda arguments: _separate(op, arguments),
        "cuDNN fused": lambda arguments: torch.cudnn_convolution_relu(*_operands(op, arguments)).permute(0, 2, 3, 1),
    }
