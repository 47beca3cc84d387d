"""Describes a forward convolution of NHWC images with OHWI weights."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cutlass_gen.core.checks import whole_number
from cutlass_gen.core.errors import InputError
from cutlass_gen.core.sizes import Size, ceil_div, describe, read_size
from cutlass_gen.core.tensor import FLOATS, DType, Tensor
from cutlass_gen.expression.formula import Operand
from cutlass_gen.ops.gemm.product import MAX_TMA_SIZE, Product

Pair = int | tuple[int, int]  # For both axes, or for the height and then the width.

_MAX_LENGTH = 2**24  # Kernels add lengths, padding and a window's reach in 32 bits.
_MAX_ELEMENTS = 2**31 - 2**16  # Of one image and of the weights, with room for a step past the end.
_PAIRS = {"kernel": 1, "stride": 1, "padding": 0, "dilation": 1}  # Each with its lowest value.


class Axis(NamedTuple):
    """How windows move along the height or the width."""

    length: int
    kernel: int
    stride: int
    padding: int
    dilation: int

    @property
    def reach(self) -> int:
        """From a window's first tap to its last."""
        return (self.kernel - 1) * self.dilation

    @property
    def windows(self) -> int:
        return (self.length + 2 * self.padding - self.reach - 1) // self.stride + 1

    def under(self, tap: int) -> slice:
        """The padded pixels that one tap meets."""
        start = tap * self.dilation
        return slice(start, start + self.windows * self.stride, self.stride)


def _read_pair(field: str, value: object, lowest: int) -> Pair:
    numbers = value if isinstance(value, list | tuple) else [value, value]
    if len(numbers) != 2 or isinstance(value, str):
        raise InputError(f"{field}: expected a whole number, or two as in (3, 5), got {value!r}")
    y, x = (whole_number(field, number, lowest, _MAX_LENGTH) for number in numbers)
    return y if y == x else (y, x)


@dataclass(frozen=True, kw_only=True)
class Conv2d(Product):
    """A cross-correlation, as in neural networks. In its epilogue `m` is the output's pixels and `n` its channels.

    Kernels see a batch of products, one for each group. So the attributes `n` and `k`, and a Shape's `channels`, are
    those of one group. `lda` and `ldd` go from pixel to pixel, and the batch strides from group to group.
    """

    kind: ClassVar[str] = "conv2d"
    family: ClassVar[str] = "conv"
    always_stored: ClassVar[tuple[str, ...]] = ("stride", "padding", "dilation", "dtype", "epilogue")
    axes: ClassVar[str] = "mn"
    ranged_fields: ClassVar[tuple[str, ...]] = ("batch",)
    input_types: ClassVar[tuple[DType, ...]] = FLOATS
    main_inputs = ("x", "w")
    transpose_a = False
    transpose_b = True
    gated = False

    batch: Size
    height: int
    width: int
    in_channels: int
    out_channels: int
    kernel: Pair
    stride: Pair = 1
    padding: Pair = 0
    dilation: Pair = 1
    groups: int = 1
    dtype: str = "float16"
    out_dtype: str | None = None
    math: str | None = None
    epilogue: str = "acc"
    operands: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_types()
        for field in ("height", "width", "in_channels", "out_channels", "groups"):
            self._set(field, whole_number(field, getattr(self, field), 1, _MAX_LENGTH))
        for field, lowest in _PAIRS.items():
            self._set(field, _read_pair(field, getattr(self, field), lowest))
        self._check_geometry()
        self._set("batch", read_size("batch", self.batch, self._largest_batch))
        self._check_epilogue()

    def _check_geometry(self) -> None:
        for field in ("in_channels", "out_channels"):
            if getattr(self, field) % self.groups:
                raise InputError(f"groups: {self.groups} does not divide {field}, which is {getattr(self, field)}")
        for name, axis in zip(("height", "width"), self.window_axes, strict=True):
            if axis.windows < 1:
                raise InputError(
                    f"kernel: spans {axis.reach + 1} pixels, but the {name} with its padding is only "
                    f"{axis.length + 2 * axis.padding}"
                )
        if max(self.height * self.width * self.in_channels, self._pixels) > _MAX_ELEMENTS:
            raise InputError(f"height, width, in_channels: an image may have at most {_MAX_ELEMENTS} elements")
        if self.out_channels * self.k > _MAX_ELEMENTS:
            raise InputError(f"kernel, in_channels, out_channels: w may have at most {_MAX_ELEMENTS} elements")

    def _pair(self, field: str) -> tuple[int, int]:
        value: Pair = getattr(self, field)
        return (value, value) if isinstance(value, int) else value

    @cached_property
    def window_axes(self) -> tuple[Axis, ...]:
        return tuple(map(Axis, (self.height, self.width), *map(self._pair, _PAIRS)))

    @property
    def taps(self) -> int:
        return math.prod(self._pair("kernel"))

    @property
    def is_pointwise(self) -> bool:
        """Then x is already the matrix of windows."""
        return (self.kernel, self.stride, self.padding) == (1, 1, 0)

    @property
    def _pixels(self) -> int:
        """Of one image of the output."""
        return math.prod(axis.windows for axis in self.window_axes)

    @property
    def _largest_batch(self) -> int:
        return MAX_TMA_SIZE // self._pixels

    @property
    def largest_sizes(self) -> tuple[int, ...]:
        return tuple(dim.high or self._largest_batch for dim in self.dims)

    @property
    def batches(self) -> Size:
        return self.groups

    @property
    def group_channels(self) -> int:
        """Of x."""
        return self.in_channels // self.groups

    @cached_property
    def m(self) -> Size:
        return self.batch * self._pixels

    @cached_property
    def n(self) -> Size:
        return self.out_channels // self.groups

    @cached_property
    def k(self) -> Size:
        return self.taps * self.group_channels

    def steps(self, depth: int) -> int:
        return self.taps * ceil_div(self.group_channels, depth)

    @property
    def _axis_shapes(self) -> dict[str, tuple[Size, ...]]:
        return {"m": (self.batch, *(axis.windows for axis in self.window_axes)), "n": (self.out_channels,)}

    @cached_property
    def matrices(self) -> tuple[Tensor, ...]:
        return (
            Tensor.packed("x", self.input_type, (self.batch, self.height, self.width, self.in_channels)),
            Tensor.packed("w", self.input_type, (self.out_channels, *self._pair("kernel"), self.group_channels)),
            Tensor.packed("out", self.output_type, (*self._axis_shapes["m"], self.out_channels)),
        )

    @cached_property
    def parts(self) -> tuple[Tensor, ...]:
        x, w, out = self.matrices
        shapes = ((*x.shape[:-1], self.group_channels), (self.n, *w.shape[1:]), (*out.shape[:-1], self.n))
        return tuple(dataclasses.replace(own, shape=shape) for own, shape in zip(self.matrices, shapes, strict=True))

    def kernel_axes(self, operand: Operand) -> str:
        return "b" * (self.groups > 1 and "n" in operand.axes) + operand.axes

    @property
    def sizes(self) -> dict[str, int]:
        """To a kernel, `batch` counts matrix products: the groups."""
        y, x = self.window_axes
        images = {"images": self.batch, "height": self.height, "width": self.width, "channels": self.group_channels}
        windows = {f"{field}_{name}": getattr(axis, field) for field in _PAIRS for name, axis in (("y", y), ("x", x))}
        return self.extents | images | {"out_height": y.windows, "out_width": x.windows} | windows

    @property
    def strides(self) -> dict[str, int]:
        rows = {"lda": self.in_channels, "ldb": self.k, "ldd": self.out_channels}
        steps = {"a": self.group_channels, "b": self.n * self.k, "d": self.n}
        return rows | {f"batch_stride_{letter}": step if self.groups > 1 else 0 for letter, step in steps.items()}

    @cached_property
    def bytes_moved(self) -> int:
        """A stride that is longer than the kernel skips pixels."""
        x = self.matrices[0]
        skipped = max(0, x.size - self.m * self.taps * self.in_channels)
        return sum(tensor.span_bytes for tensor in self.tensors) - x.dtype.bytes_for(skipped)

    @property
    def summary(self) -> str:
        shown = (field for field, lowest in _PAIRS.items() if field == "kernel" or getattr(self, field) != lowest)
        windows = ", ".join(f"{field}={'x'.join(map(str, self._pair(field)))}" for field in shown)
        images = f"{self.height}x{self.width}, {self.in_channels} to {self.out_channels} channels"
        images += f" in {self.groups} groups" * (self.groups > 1)
        return f"{describe('batch', self.batch)}, {images}, {windows}, {self._arithmetic}"

    def _products(self, x: NDArray[np.float64], w: NDArray[np.float64]) -> NDArray[np.float64]:
        down, across = self.window_axes
        padded = np.pad(x, [(0, 0), (down.padding,) * 2, (across.padding,) * 2, (0, 0)])
        filters = w.reshape(self.groups, self.n, *w.shape[1:])
        sums = np.zeros((self.groups, self.m, self.n))
        for row, column in np.ndindex(*self._pair("kernel")):
            pixels = padded[:, down.under(row), across.under(column)].reshape(self.m, self.groups, self.group_channels)
            sums += pixels.swapaxes(0, 1) @ filters[:, :, row, column].mT
        return sums.swapaxes(0, 1).reshape(self.out.shape)
