"""Describes a GEMM: out[m, n] = epilogue(sum over k of a[m, k] * b[k, n])."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from cutlass_gen.epilogue.binding import Epilogue, Operand, bind
from cutlass_gen.epilogue.expression import evaluate
from cutlass_gen.errors import InputError
from cutlass_gen.ops.operation import Operation
from cutlass_gen.sizes import Dim, Size, describe
from cutlass_gen.tensor import BFLOAT16, DTYPES, FLOAT16, FLOAT32, INT8, INT32, DType, Tensor, dtype_named
from cutlass_gen.values import FrozenDict, flag, one_of, whole_number

MAX_SIZE = 2**31 - 1
MAX_TMA_SIZE = MAX_SIZE - 1024  # A tile's far edge must still be a 32-bit coordinate.
MAX_STRIDE = 2**62
_FLOATS = (FLOAT16, BFLOAT16, FLOAT32)


@dataclass(frozen=True, kw_only=True)
class Matmul(Operation):
    """What Gemm and GemmBatched share. Kernels see a Gemm as a batch of one."""

    family: ClassVar[str] = "gemm"
    largest_size: ClassVar[int] = MAX_TMA_SIZE
    axes: ClassVar[str]

    m: Size
    n: Size
    k: Size
    dtype: str = "float16"
    out_dtype: str | None = None
    math: str | None = None
    transpose_a: bool = False
    transpose_b: bool = True
    lda: int | None = None
    ldb: int | None = None
    ldd: int | None = None
    epilogue: str = "acc"
    operands: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_types()
        self._read_sizes(MAX_SIZE)
        for field in ("transpose_a", "transpose_b"):
            flag(field, getattr(self, field))
        for field, (_, row) in zip(("lda", "ldb", "ldd"), self._matrix_shapes, strict=True):
            self._check_stride(field, lowest=row)
        if self.operands is not None:
            if not isinstance(self.operands, Mapping) or not all(isinstance(v, str) for v in self.operands.values()):
                raise InputError(f"operands: expected names and axes such as {{'scale': 'm'}}, got {self.operands!r}")
            self._set("operands", FrozenDict(self.operands) or None)
        self._check_dims()  # Also binds the epilogue, so that its errors are raised here.

    def _check_types(self) -> None:
        inputs = dtype_named("dtype", self.dtype, (*_FLOATS, INT8))
        if self.out_dtype is None:
            self._set("out_dtype", INT32.name if inputs.is_integer else inputs.name)
        dtype_named("out_dtype", self.out_dtype, (INT32, INT8, *_FLOATS) if inputs.is_integer else _FLOATS)
        if self.math is not None and one_of("math", self.math, ("exact", "tf32", "3xtf32")) == "exact":
            self._set("math", None)
        if self.math is not None and inputs != FLOAT32:
            raise InputError(f"math: {self.math!r} applies to float32 inputs, not {self.dtype}")

    def _check_stride(self, field: str, lowest: Size) -> None:
        if (stride := getattr(self, field)) is not None:
            if isinstance(lowest, Dim) and lowest.high is None:
                raise InputError(f"{field}: a fixed stride needs a bound on {lowest.name}; give it a range, not ?")
            self._set(field, whole_number(field, stride, self._at_largest(lowest), MAX_STRIDE))

    @property
    def input_type(self) -> DType:
        return DTYPES[self.dtype]

    @property
    def output_type(self) -> DType:
        return DTYPES[str(self.out_dtype)]

    @property
    def sum_type(self) -> DType:
        return INT32 if self.input_type.is_integer else FLOAT32

    @cached_property
    def fused(self) -> Epilogue:
        return bind(self.epilogue, self.operands or {}, axes=self.axes, inputs=self.input_type, output=self.output_type)

    @property
    def batches(self) -> Size:
        return 1

    @property
    def _matrix_shapes(self) -> tuple[tuple[int, int], ...]:
        a = (self.k, self.m) if self.transpose_a else (self.m, self.k)
        b = (self.n, self.k) if self.transpose_b else (self.k, self.n)
        return a, b, (self.m, self.n)

    def _with_batch_axis(self, matrix: Tensor) -> Tensor:
        return matrix

    @cached_property
    def matrices(self) -> tuple[Tensor, ...]:
        """a, b and out."""
        types = (self.input_type, self.input_type, self.output_type)
        described = zip(("a", "b", "out"), types, self._matrix_shapes, (self.lda, self.ldb, self.ldd), strict=True)
        return tuple(
            self._with_batch_axis(Tensor(name, dtype, shape, (shape[1] if stride is None else stride, 1)))
            for name, dtype, shape, stride in described
        )

    def _operand_tensor(self, operand: Operand) -> Tensor:
        shape = tuple({"b": self.batches, "m": self.m, "n": self.n}[axis] for axis in operand.axes)
        if operand.is_matrix:
            return Tensor(operand.name, operand.dtype, shape, self.matrices[2].strides[-len(shape) :])
        return Tensor.packed(operand.name, operand.dtype, shape)

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        a, b, out = self.matrices
        return (a, b, *map(self._operand_tensor, self.fused.operands), out)

    @property
    def main_inputs(self) -> tuple[str, ...]:
        return ("a", "b")

    @property
    def scalars(self) -> tuple[str, ...]:
        return self.fused.scalars

    @property
    def sizes(self) -> dict[str, int]:
        return {"batch": self.batches, "m": self.m, "n": self.n, "k": self.k}

    @cached_property
    def strides(self) -> dict[str, int]:
        """A batch stride of 0 means one matrix for the whole batch."""
        matrices = dict(zip("abd", self.matrices, strict=True))
        rows = {f"ld{letter}": matrix.strides[-2] for letter, matrix in matrices.items()}
        return rows | {
            f"batch_stride_{letter}": matrix.strides[0] if len(matrix.shape) == 3 and self.batches != 1 else 0
            for letter, matrix in matrices.items()
        }

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.sizes.values())

    @property
    def identity(self) -> dict[str, Any]:
        fields = {name: value for name, value in self.to_dict().items() if name != "name"}
        strides = {name: stride for name, stride in self.strides.items() if name.startswith("ld")}
        return fields | strides | {"epilogue": self.fused.text, "operands": self.fused.declarations}

    @property
    def summary(self) -> str:
        sizes = ", ".join(describe(name, size) for name, size in self.sizes.items() if hasattr(self, name))
        types = self.dtype if self.dtype == self.out_dtype else f"{self.dtype} to {self.out_dtype}"
        return f"{sizes}, {types}{f' ({self.math})' if self.math else ''}, out = {self.fused.text}"

    def may_be_out(self, tensor: Tensor) -> bool:
        return tensor.name not in self.main_inputs and tensor.has_layout_of(self.out)

    def typical_magnitude(self, tensor: Tensor) -> float:
        if tensor.dtype.is_integer:
            return 3.0 if tensor.name == "b" else 32.0
        # Weights scaled like this give sums near 1, where activations bend and a bias shows.
        return float(max(self.k, 1) ** -0.5) if tensor.name == "b" else 1.0

    def reference(self, **arguments: Any) -> NDArray[Any]:
        a, b = (np.asarray(arguments[name]).astype(np.float64) for name in self.main_inputs)
        sums = (a.mT if self.transpose_a else a) @ (b.mT if self.transpose_b else b)
        exact = np.int64 if self.fused.is_integer else np.float64
        values = {"acc": sums.astype(exact)} | {name: np.asarray(arguments[name], exact) for name in self.scalars}
        for operand in self.fused.operands:
            shape = [size if axis in operand.axes else 1 for axis, size in zip(self.axes, self.out.shape, strict=True)]
            values[operand.name] = np.asarray(arguments[operand.name]).astype(exact).reshape(shape)
        with np.errstate(all="ignore"):
            return np.broadcast_to(evaluate(self.fused.expression, values), self.out.shape)


@dataclass(frozen=True, kw_only=True)
class Gemm(Matmul):
    """One matrix product. By default `a` is [m, k] and `b` is [n, k], like a linear layer's weight."""

    kind: ClassVar[str] = "gemm"
    axes: ClassVar[str] = "mn"
    ranged_fields: ClassVar[tuple[str, ...]] = ("m", "n", "k")


@dataclass(frozen=True, kw_only=True)
class GemmBatched(Matmul):
    """A batch of matrix products. `broadcast` names an input that has no batch axis."""

    kind: ClassVar[str] = "gemm_batched"
    axes: ClassVar[str] = "bmn"
    ranged_fields: ClassVar[tuple[str, ...]] = ("batch", "m", "n", "k")

    batch: Size
    batch_stride_a: int | None = None
    batch_stride_b: int | None = None
    batch_stride_d: int | None = None
    broadcast: str | None = None

    def __post_init__(self) -> None:
        self._read_sizes(MAX_SIZE)
        for field in ("batch_stride_a", "batch_stride_b", "batch_stride_d"):
            self._check_stride(field, lowest=0)
        if self.broadcast is not None:
            field = f"batch_stride_{one_of('broadcast', self.broadcast, ('a', 'b'))}"
            if getattr(self, field):
                raise InputError(f"{field}: {self.broadcast} is broadcast, so it has no batch axis")
        super().__post_init__()
        self._check_outputs_are_distinct()

    def _check_outputs_are_distinct(self) -> None:
        """Matrices may follow one another or, like attention heads, interleave their rows."""
        batch, m, n, step, row, _ = map(self._at_largest, (*self.out.shape, *self.out.strides))
        if batch < 2 or m * n == 0:
            return
        follow = step >= (m - 1) * row + n
        interleave = step >= n and row >= (batch - 1) * step + n
        if not (follow or interleave):
            raise InputError(f"batch_stride_d: with {step}, and a row stride of {row}, the outputs overlap")

    @property
    def batches(self) -> Size:
        return self.batch

    def _with_batch_axis(self, matrix: Tensor) -> Tensor:
        if matrix.name == self.broadcast:
            return matrix
        given = {"a": self.batch_stride_a, "b": self.batch_stride_b, "out": self.batch_stride_d}[matrix.name]
        stride = matrix.shape[0] * matrix.strides[0] if given is None else given
        return dataclasses.replace(matrix, shape=(self.batch, *matrix.shape), strides=(stride, *matrix.strides))

    @property
    def identity(self) -> dict[str, Any]:
        return super().identity | self.strides
