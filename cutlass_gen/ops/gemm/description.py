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
from cutlass_gen.core.sizes import Dim, Size, ceil_div, describe, dims_in, read_size
from cutlass_gen.core.tensor import FLOAT8, FLOAT32, FLOATS, INT8, UINT8, DType, Tensor
from cutlass_gen.ops.gemm import int4
from cutlass_gen.ops.gemm.product import MAX_SIZE, MAX_TMA_SIZE, Product

MAX_STRIDE = 2**62
_MAX_GATED_N = MAX_TMA_SIZE // 2  # Kernels count the rows of both halves in 32 bits.
SCALE_BLOCK = 128
GROUP_SIZES, _USUAL_GROUP_SIZE = (32, 64, 128), 128


class _DefaultEpilogue(str):
    """One that the user did not choose, which `gated` may therefore replace."""


@dataclass(frozen=True, kw_only=True)
class AnyGemm(Product):
    """What all GEMMs share. Kernels see a Gemm as a batch of one."""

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
    b_dtype: str | None = None
    group_size: int = _USUAL_GROUP_SIZE
    zero_points: bool = False
    scaling: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_types()
        self._read_sizes(MAX_SIZE)
        for field in ("transpose_a", "transpose_b", "gated", "zero_points"):
            flag(field, getattr(self, field))
        self._check_int4()
        self._check_scaling()
        if self.gated:
            read_size("n", self.n, _MAX_GATED_N)
        if isinstance(self.epilogue, _DefaultEpilogue):
            self._set("epilogue", "silu(gate) * up" if self.gated else "acc")
        for field, (_, row) in zip(("lda", "ldb", "ldd"), self._matrix_shapes, strict=True):
            self._check_stride(field, lowest=row)
        self._check_epilogue()

    def _check_fixed_weights(self, feature: str) -> None:
        for field in ("n", "k"):
            if isinstance(size := getattr(self, field), Dim):
                raise InputError(f"{field}: with {feature} it must be a number, not a range")
            whole_number(field, size, int(field == "k"), MAX_SIZE)

    def _check_int4(self) -> None:
        if self.b_dtype is not None and one_of("b_dtype", self.b_dtype, ("int4", self.dtype)) == self.dtype:
            self._set("b_dtype", None)
        self._set("group_size", whole_number("group_size", self.group_size, 1, MAX_SIZE))
        if not self.is_int4:
            if self.zero_points or self.group_size != _USUAL_GROUP_SIZE:
                raise InputError(f"{'zero_points' if self.zero_points else 'group_size'}: needs b_dtype='int4'")
            return
        if self.input_type.bits != 16:
            raise InputError(f"b_dtype: int4 needs a dtype of float16 or bfloat16, not {self.dtype}")
        if self.transpose_a or not self.transpose_b:
            field = "transpose_a" if self.transpose_a else "transpose_b"
            raise InputError(f"{field}: with b_dtype='int4', a is [m, k] and b is what cg.pack_int4 makes of [n, k]")
        self._check_fixed_weights("b_dtype='int4'")
        if self.group_size not in (*GROUP_SIZES, self.k):
            raise InputError(f"group_size: expected 32, 64, 128 or k, which is {self.k}; got {self.group_size}")
        if self.k % self.group_size:
            raise InputError(f"group_size: {self.group_size} does not divide k, which is {self.k}")

    def _check_scaling(self) -> None:
        if self.scaling is None:
            return
        one_of("scaling", self.scaling, ("block",))
        if self.input_type != FLOAT8:
            raise InputError(f"scaling: applies to {FLOAT8.name} inputs, not {self.dtype}")
        if self.math:
            raise InputError(f"math: with scaling='block', sums stay in float32, so it cannot be {self.math!r}")
        self._check_fixed_weights("scaling='block'")

    def _check_stride(self, field: str, lowest: Size) -> None:
        if (stride := getattr(self, field)) is not None:
            if unbounded := [dim.name for dim in dims_in(lowest) if dim.high is None]:
                raise InputError(f"{field}: a fixed stride needs a bound on {unbounded[0]}; give it a range, not ?")
            self._set(field, whole_number(field, stride, self._at_largest(lowest), MAX_STRIDE))

    @property
    def largest_sizes(self) -> tuple[int, ...]:
        limits = (_MAX_GATED_N if self.gated and dim == self.n else self.largest_size for dim in self.dims)
        return tuple(dim.high or limit for dim, limit in zip(self.dims, limits, strict=True))

    @property
    def is_int4(self) -> bool:
        return self.b_dtype is not None

    @property
    def is_block_scaled(self) -> bool:
        return self.scaling is not None

    @property
    def compiled_group_size(self) -> int:
        return self.group_size if self.group_size in GROUP_SIZES else 0

    def _shape_of_b(self, columns: Size) -> tuple[int, int]:
        if self.is_int4:
            return columns, int4.packed_bytes(self.k)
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
        types = (self.input_type, UINT8 if self.is_int4 else self.input_type, self.output_type)
        described = zip(("a", "b", "out"), types, self._matrix_shapes, (self.lda, self.ldb, self.ldd), strict=True)
        each = (Tensor(name, dtype, shape, (shape[1] if ld is None else ld, 1)) for name, dtype, shape, ld in described)
        return tuple(map(self._with_batch_axis, each))

    @cached_property
    def parts(self) -> tuple[Tensor, ...]:
        a, b, out = self.matrices
        return a, dataclasses.replace(b, shape=(*b.shape[:-2], *self._shape_of_b(self.n))), out

    @cached_property
    def side_inputs(self) -> tuple[Tensor, ...]:
        """Scales are packed, and have a batch axis where their matrix has one with a stride."""
        a, b = (own.shape[:-2] if own.strides[0] != 0 else () for own in self.matrices[:2])
        columns = self.sums_per_output * self.n
        if self.is_int4:
            shape = (*b, self.k // self.group_size, columns)
            return tuple(
                Tensor.packed(own, self.input_type, shape) for own in ("b_scale", "b_zero")[: 1 + self.zero_points]
            )
        if not self.is_block_scaled:
            return ()
        blocks = ceil_div(self.k, SCALE_BLOCK)
        a_scale = Tensor.packed("a_scale", FLOAT32, (*a, self.m, blocks))
        b_scale = Tensor.packed("b_scale", FLOAT32, (*b, ceil_div(columns, SCALE_BLOCK), blocks))
        return dataclasses.replace(a_scale, counted_by=self.matrices[0].counted_by), b_scale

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
        traits = {
            "gated": self.gated,
            f"int4 weights in groups of {self.group_size}": self.is_int4,
            "zero points": self.zero_points,
            "block scales": self.is_block_scaled,
        }
        return ", ".join([sizes, *(trait for trait, applies in traits.items() if applies), self._arithmetic])

    def typical_magnitude(self, tensor: Tensor) -> float:
        if tensor not in self.side_inputs:
            return super().typical_magnitude(tensor)
        spread = int4.SPREAD if self.is_int4 else 1
        return float(self.k**-0.5 / spread if tensor.name == "b_scale" else spread)

    def factors(self, arguments: Mapping[str, Any]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The numbers that a and b stand for, in their own layouts."""
        given = {tensor.name: np.asarray(arguments[tensor.name]) for tensor in (*self.matrices[:2], *self.side_inputs)}
        a, b = (given[name].astype(np.float64) for name in "ab")
        if self.is_int4:
            return a, int4.dequantised(given["b"], self.k, given["b_scale"], given.get("b_zero"))
        if self.is_block_scaled:
            of_a, of_b = (given[f"{name}_scale"].repeat(SCALE_BLOCK, -1)[..., : self.k] for name in "ab")
            of_b = of_b.repeat(SCALE_BLOCK, -2)[..., : self.sums_per_output * self.n, :]
            return a * (of_a.mT if self.transpose_a else of_a), b * (of_b if self.transpose_b else of_b.mT)
        return a, b

    def _sums(self, arguments: Mapping[str, Any]) -> NDArray[np.float64]:
        return self._products(*self.factors(arguments))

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
