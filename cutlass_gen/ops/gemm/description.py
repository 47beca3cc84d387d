"""Describes a GEMM: out[m, n] = epilogue(sum over k of a[m, k] * b[k, n])."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from cutlass_gen.core.checks import flag, one_of, whole_number
from cutlass_gen.core.errors import InputError
from cutlass_gen.core.sizes import Size, describe, dims_in, read_size
from cutlass_gen.core.tensor import FLOAT8, FLOATS, INT8, DType, Tensor
from cutlass_gen.ops.gemm.product import MAX_SIZE, MAX_TMA_SIZE, Product

MAX_STRIDE = 2**62
_MAX_GATED_N = MAX_TMA_SIZE // 2  # Kernels count the rows of both halves in 32 bits.


class _DefaultEpilogue(str):
    """One that the user did not choose, which `gated` may therefore replace."""


@dataclass(frozen=True, kw_only=True)
class AnyGemm(Product):
    """What Gemm and GemmBatched share. Kernels see a Gemm as a batch of one."""

    family: ClassVar[str] = "gemm"
    always_stored: ClassVar[tuple[str, ...]] = ("dtype", "transpose_a", "transpose_b", "epilogue")
    input_types: ClassVar[tuple[DType, ...]] = (*FLOATS, INT8, FLOAT8)
    main_inputs = ("a", "b")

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
    gated: bool = False
    epilogue: str = _DefaultEpilogue("acc")
    operands: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_types()
        self._read_sizes(MAX_SIZE)
        for field in ("transpose_a", "transpose_b", "gated"):
            flag(field, getattr(self, field))
        if self.gated:
            read_size("n", self.n, _MAX_GATED_N)
        if isinstance(self.epilogue, _DefaultEpilogue):
            self._set("epilogue", "silu(gate) * up" if self.gated else "acc")
        for field, (_, row) in zip(("lda", "ldb", "ldd"), self._matrix_shapes, strict=True):
            self._check_stride(field, lowest=row)
        self._check_epilogue()

    def _check_stride(self, field: str, lowest: Size) -> None:
        if (stride := getattr(self, field)) is not None:
            if unbounded := [dim.name for dim in dims_in(lowest) if dim.high is None]:
                raise InputError(f"{field}: a fixed stride needs a bound on {unbounded[0]}; give it a range, not ?")
            self._set(field, whole_number(field, stride, self._at_largest(lowest), MAX_STRIDE))

    @property
    def largest_sizes(self) -> tuple[int, ...]:
        limits = (_MAX_GATED_N if self.gated and dim == self.n else self.largest_size for dim in self.dims)
        return tuple(dim.high or limit for dim, limit in zip(self.dims, limits, strict=True))

    def _shape_of_b(self, columns: Size) -> tuple[int, int]:
        return (columns, self.k) if self.transpose_b else (self.k, columns)

    @property
    def _matrix_shapes(self) -> tuple[tuple[int, int], ...]:
        a = (self.k, self.m) if self.transpose_a else (self.m, self.k)
        return a, self._shape_of_b(self.sums_per_output * self.n), (self.m, self.n)

    def _with_batch_axis(self, matrix: Tensor) -> Tensor:
        return matrix

    @cached_property
    def matrices(self) -> tuple[Tensor, ...]:
        """a, b and out."""
        types = (self.input_type, self.input_type, self.output_type)
        described = zip(("a", "b", "out"), types, self._matrix_shapes, (self.lda, self.ldb, self.ldd), strict=True)
        each = (Tensor(name, dtype, shape, (shape[1] if ld is None else ld, 1)) for name, dtype, shape, ld in described)
        return tuple(map(self._with_batch_axis, each))

    @cached_property
    def parts(self) -> tuple[Tensor, ...]:
        a, b, out = self.matrices
        return a, dataclasses.replace(b, shape=(*b.shape[:-2], *self._shape_of_b(self.n))), out

    @property
    def sizes(self) -> dict[str, int]:
        return self.extents

    @cached_property
    def strides(self) -> dict[str, int]:
        """A batch stride of 0 means one matrix for the whole batch."""
        matrices = dict(zip("abd", self.matrices, strict=True))
        rows = {f"ld{letter}": matrix.strides[-2] for letter, matrix in matrices.items()}
        steps = (own.strides[0] if len(own.shape) == 3 and self.batches != 1 else 0 for own in self.matrices)
        return rows | {f"batch_stride_{letter}": step for letter, step in zip(matrices, steps, strict=True)}

    @property
    def identity(self) -> dict[str, Any]:
        return super().identity | {name: stride for name, stride in self.strides.items() if name.startswith("ld")}

    @property
    def summary(self) -> str:
        sizes = ", ".join(describe(name, size) for name, size in self.sizes.items() if hasattr(self, name))
        return f"{sizes}, {'gated, ' * self.gated}{self._arithmetic}"

    def _products(self, a: NDArray[np.float64], b: NDArray[np.float64]) -> NDArray[np.float64]:
        return (a.mT if self.transpose_a else a) @ (b.mT if self.transpose_b else b)


@dataclass(frozen=True, kw_only=True)
class Gemm(AnyGemm):
    """One matrix product. By default `a` is [m, k] and `b` is [n, k], like a linear layer's weight.

    With `gated`, `b` is [2 * n, k]: the gate's rows, then the up projection's. The epilogue sees `gate` and `up`.
    """

    kind: ClassVar[str] = "gemm"
    axes: ClassVar[str] = "mn"
    ranged_fields: ClassVar[tuple[str, ...]] = ("m", "n", "k")


@dataclass(frozen=True, kw_only=True)
class GemmBatched(AnyGemm):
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
