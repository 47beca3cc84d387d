"""Awkward convolutions: ragged channels, uneven windows, and every kind of operand."""

from functools import partial

from cutlass_gen.ops.conv.description import Conv2d
from cutlass_gen.ops.operation import Operation


def examples() -> list[Operation]:
    small = partial(Conv2d, batch=3, height=13, width=17)
    return [
        small(in_channels=3, out_channels=45, kernel=7, stride=2, padding=3, epilogue="bias_relu"),
        small(
            in_channels=72,
            out_channels=40,
            kernel=(3, 2),
            stride=(1, 3),
            padding=(2, 1),
            dilation=(2, 3),
            dtype="bfloat16",
            epilogue="relu(relu(acc + bias) * residual) * weight",
            operands={"weight": "m:float32"},
        ),
        small(in_channels=136, out_channels=24, kernel=1, out_dtype="float32", epilogue="alpha * acc + residual"),
        small(in_channels=5, out_channels=7, kernel=(1, 33), padding=(0, 16), dtype="float32"),
        small(in_channels=32, out_channels=12, kernel=3, padding=4, dtype="float32", math="tf32"),
        small(in_channels=40, out_channels=40, groups=40, kernel=3, padding=1, epilogue="bias_relu"),
        small(
            in_channels=12,
            out_channels=20,
            groups=4,
            kernel=(2, 3),
            stride=2,
            epilogue="(acc + bias) * weight + residual",
            operands={"weight": "m:float32"},
        ),
    ]
