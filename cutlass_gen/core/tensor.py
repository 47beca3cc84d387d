"""Element types, and the shape and strides of a kernel's tensors."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from cutlass_gen.core.errors import InputError, not_one_of
from cutlass_gen.core.sizes import Size, Symbolic, evaluate


@dataclass(frozen=True)
class DType:
    name: str
    bits: int
    cuda: str
    cutlass: str
    ptx: str
    numpy: np.dtype[Any]

    def bytes_for(self, elements: int) -> int:
        return elements * self.item_bytes

    @property
    def item_bytes(self) -> int:
        return self.bits // 8

    def elements_in(self, size: int) -> int:
        return 8 * size // self.bits

    @cached_property
    def array_name(self) -> str:
        """What NumPy, PyTorch, CuPy and JAX call it."""
        return self.numpy.name

    @property
    def is_integer(self) -> bool:
        return self.numpy.kind in "iu"

    @property
    def is_float(self) -> bool:
        return self.numpy.kind not in "iub"


FLOAT16 = DType("float16", 16, "__half", "cutlass::half_t", "f16", np.dtype(np.float16))
BFLOAT16 = DType("bfloat16", 16, "__nv_bfloat16", "cutlass::bfloat16_t", "bf16", np.dtype(ml_dtypes.bfloat16))
FLOAT32 = DType("float32", 32, "float", "float", "f32", np.dtype(np.float32))
INT8 = DType("int8", 8, "int8_t", "int8_t", "s8", np.dtype(np.int8))
INT32 = DType("int32", 32, "int32_t", "int32_t", "s32", np.dtype(np.int32))
UINT8 = DType("uint8", 8, "uint8_t", "uint8_t", "u8", np.dtype(np.uint8))  # Packed 4-bit weights.
# Array libraries call it float8_e4m3fn. Their float8_e4m3 is another format, which has infinities.
FLOAT8 = DType("float8_e4m3", 8, "__nv_fp8_e4m3", "cutlass::float_e4m3_t", "e4m3", np.dtype(ml_dtypes.float8_e4m3fn))

FLOATS = (FLOAT16, BFLOAT16, FLOAT32)
OPERAND_DTYPES = (*FLOATS, INT8, INT32)  # What an epilogue can read.
DTYPES = {dtype.name: dtype for dtype in (*OPERAND_DTYPES, FLOAT8)}

# Only graphs have these.
INT64 = DType("int64", 64, "int64_t", "int64_t", "s64", np.dtype(np.int64))
BOOL = DType("bool", 8, "bool", "bool", "pred", np.dtype(np.bool_))
GRAPH_DTYPES = (*OPERAND_DTYPES, FLOAT8, UINT8, INT64, BOOL)
GRAPH_DTYPES_BY_ARRAY_NAME = {dtype.array_name: dtype for dtype in GRAPH_DTYPES}
LARGEST_FLOAT8 = 448.0


def dtype_named(field: str, name: object, allowed: tuple[DType, ...]) -> DType:
    by_name = {dtype.name: dtype for dtype in allowed}
    if not isinstance(name, str) or name not in by_name:
        is_another_type = re.fullmatch(r"(u?int|b?float|complex)\d+(_e\dm\d(fnuz|fnu|b\w+)?)?", str(name))
        raise not_one_of(field, name, by_name, suggest=not is_another_type)
    return by_name[name]


@dataclass(frozen=True)
class Tensor:
    """One pointer parameter of a kernel. Strides count elements. With ranges, sizes may be symbolic."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    counted_by: str | None = None  # A size given at each call, for which one extent here only stands in.
    counted_axis: int = 0  # Any but the first needs a packed tensor.

    def __post_init__(self) -> None:
        is_fixed = not any(isinstance(size, Symbolic) for size in (*self.shape, *self.strides))
        if is_fixed and self.span_bytes >= 2**62:
            raise InputError(f"{self.name}: shape {self.shape} with strides {self.strides} exceeds 64-bit addresses")

    @classmethod
    def packed(cls, name: str, dtype: DType, shape: tuple[int, ...]) -> "Tensor":
        return cls(name, dtype, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    def at(self, sizes: Mapping[str, Any]) -> "Tensor":
        shape, strides = (tuple(evaluate(size, sizes) for size in own) for own in (self.shape, self.strides))
        return Tensor(self.name, self.dtype, shape, strides, self.counted_by, self.counted_axis)

    def with_count(self, count: Size) -> "Tensor":
        shape = (*self.shape[: self.counted_axis], count, *self.shape[self.counted_axis + 1 :])
        strides = Tensor.packed(self.name, self.dtype, shape).strides if self.counted_axis else self.strides
        return replace(self, shape=shape, strides=strides)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_packed(self) -> bool:
        return self.strides == Tensor.packed(self.name, self.dtype, self.shape).strides

    @property
    def span(self) -> int:
        """Elements from the first to the last, gaps included."""
        if self.size == 0:
            return 0
        return 1 + sum((extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True))

    @property
    def span_bytes(self) -> int:
        return self.dtype.bytes_for(self.span)

    @property
    def byte_strides(self) -> tuple[int, ...]:
        return tuple(map(self.dtype.bytes_for, self.strides))

    def laid_out(self, memory: NDArray[np.uint8]) -> NDArray[Any]:
        """Its elements within its span of bytes."""
        return np.ndarray(self.shape, self.dtype.numpy, memory, strides=self.byte_strides if self.size else None)

    def has_layout_of(self, other: "Tensor") -> bool:
        """Whether each element lies at the same bytes as the same element of `other`."""
        return (self.shape, self.byte_strides, self.dtype.bits) == (other.shape, other.byte_strides, other.dtype.bits)
