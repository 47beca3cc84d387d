"""What GEMM kernels need to know of an operation: out[m, n] = epilogue(sum over k)."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from cutlass_gen.core.checks import one_of
from cutlass_gen.core.errors import InputError
from cutlass_gen.core.signature import TENSOR_ALIGNMENT
from cutlass_gen.core.sizes import Size, ceil_div
from cutlass_gen.core.tensor import BFLOAT16, DTYPES, FLOAT8, FLOAT32, FLOATS, INT8, INT32, DType, Tensor, dtype_named
from cutlass_gen.expression.epilogue import GATED, PLAIN, bind
from cutlass_gen.expression.formula import Formula, Operand, alphabetical, read_declarations
from cutlass_gen.expression.syntax import evaluate
from cutlass_gen.ops.operation import Operation

MAX_SIZE = 2**31 - 1
MAX_SPLIT_OUTPUTS = 2**26  # Counted in 32 bits, with room for a range to end a little past the size that was tried.
MAX_TMA_SIZE = MAX_SIZE - 1024  # A tile's far edge must still be a 32-bit coordinate.
ONLY_DIRECT = "takes no groups, block scales or 4-bit weights"

_MATH_TYPES = {"tf32": FLOAT32, "3xtf32": FLOAT32, "fast": FLOAT8}


def vector_width(matrix: Tensor, most: int = TENSOR_ALIGNMENT) -> int:
    """The most elements in an access that never straddles the end of a row and is always aligned."""
    return math.gcd(most, matrix.dtype.elements_in(TENSOR_ALIGNMENT), matrix.shape[-1], *matrix.strides[:-1])


class Product(Operation):
    """Not a dataclass: a description may have the attributes below as fields, or derive them from its own."""

    largest_size: ClassVar[int] = MAX_TMA_SIZE
    axes: ClassVar[str]
    input_types: ClassVar[tuple[DType, ...]]
    standard_operands: ClassVar[Mapping[str, str]] = {}  # Where their axes are not the usual ones.
    is_grouped: ClassVar[bool] = False  # Then kernels see a batch whose members share the rows of a and out.

    m: Size
    n: Size
    k: Size
    transpose_a: bool
    transpose_b: bool
    gated: bool  # Then b holds two matrices of n columns, the gate's and the up projection's, and each has its sums.
    dtype: str
    out_dtype: str | None
    math: str | None
    epilogue: str
    operands: Mapping[str, str] | None
    gather = False

    def _check_types(self) -> None:
        inputs = dtype_named("dtype", self.dtype, self.input_types)
        if self.out_dtype is None:
            self._set("out_dtype", {INT8: INT32, FLOAT8: BFLOAT16}.get(inputs, inputs).name)
        dtype_named("out_dtype", self.out_dtype, (INT32, INT8, *FLOATS) if inputs.is_integer else FLOATS)
        if self.math is not None and one_of("math", self.math, ("exact", *_MATH_TYPES)) == "exact":
            self._set("math", None)
        if self.math is not None and inputs != _MATH_TYPES[self.math]:
            raise InputError(f"math: {self.math!r} applies to {_MATH_TYPES[self.math].name} inputs, not {self.dtype}")

    def _check_epilogue(self) -> None:
        self._set("operands", read_declarations(self.operands, example={"scale": "m"}))
        self._check_dims()  # Also binds the epilogue, so that its errors are raised here.

    @property
    def input_type(self) -> DType:
        return DTYPES[self.dtype]

    @property
    def output_type(self) -> DType:
        return DTYPES[str(self.out_dtype)]

    @property
    def accumulator_type(self) -> DType:
        return INT32 if self.input_type.is_integer else FLOAT32

    @property
    def is_int4(self) -> bool:
        return False

    @property
    def is_block_scaled(self) -> bool:
        return False

    @property
    def side_inputs(self) -> tuple[Tensor, ...]:
        """What the product itself reads, apart from its two matrices."""
        return ()

    @cached_property
    def promotes_accumulators(self) -> bool:
        """Hopper adds float8 products in about 14 bits, so kernels move each step's sums into float32."""
        return self.input_type == FLOAT8 and self.math != "fast"

    @cached_property
    def fused(self) -> Formula:
        return bind(
            self.epilogue,
            self.operands or {},
            axes=self.axes,
            factors=(*self.main_inputs, *(tensor.name for tensor in self.side_inputs)),
            inputs=self.input_type,
            output=self.output_type,
            accumulators=GATED if self.gated else PLAIN,
            standard=self.standard_operands,
        )

    @cached_property
    def reads_matrix_operand(self) -> bool:
        return any(operand.is_matrix for operand in self.fused.operands)

    @property
    def batches(self) -> Size:
        return 1

    @property
    def sums_per_output(self) -> int:
        return 2 if self.gated else 1

    @property
    def extents(self) -> dict[str, int]:
        return {"batch": self.batches, "m": self.m, "n": self.n, "k": self.k}

    @property
    def tallest(self) -> int:
        """The most rows of one product."""
        return int(self.m)

    def tile_rows(self, height: int) -> int:
        """How many of that height cover the rows of all products."""
        return int(self.batches) * ceil_div(self.m, height)

    def steps(self, depth: int) -> int:
        """How many loads of `depth` neighbouring elements cover k."""
        return ceil_div(self.k, depth)

    @property
    def _axis_shapes(self) -> dict[str, tuple[Size, ...]]:
        """The axes of a tensor that each of the epilogue's axes stands for."""
        return {"b": (self.batches,), "m": (self.m,), "n": (self.n,)}

    @property
    @abstractmethod
    def matrices(self) -> tuple[Tensor, ...]:
        """The two main inputs, and out."""

    @property
    @abstractmethod
    def parts(self) -> tuple[Tensor, ...]:
        """`matrices` cut down to one half of a gated b, or to one group's channels. No access may straddle two."""

    def kernel_axes(self, operand: Operand) -> str:
        """Out of "bmn", as kernels address it."""
        return operand.axes

    def _operand_tensor(self, operand: Operand) -> Tensor:
        shape = tuple(extent for axis in operand.axes for extent in self._axis_shapes[axis])
        if operand.is_matrix:
            return Tensor(operand.name, operand.dtype, shape, self.out.strides[-len(shape) :])
        return Tensor.packed(operand.name, operand.dtype, shape)

    def operand_alignments(self, width: int) -> dict[str, int]:
        """For an epilogue that reads `width` neighbouring columns at once."""
        widest = {own.name: own.dtype.bytes_for(width if "n" in own.axes else 1) for own in self.fused.operands}
        return {name: min(TENSOR_ALIGNMENT, size) for name, size in widest.items()}

    def broadcast_shape(self, operand: Operand) -> list[Size]:
        """With as many axes as the output."""
        return [size if axis in operand.axes else 1 for axis in self.axes for size in self._axis_shapes[axis]]

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        others = (*self.side_inputs, *map(self._operand_tensor, self.fused.operands))
        return (*self.matrices[:2], *sorted(others, key=lambda tensor: alphabetical(tensor.name)))

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (self.out,)

    @property
    def out(self) -> Tensor:
        return self.matrices[2]

    @property
    def scalars(self) -> tuple[str, ...]:
        return self.fused.scalars

    @property
    def flops(self) -> int:
        return 2 * self.sums_per_output * math.prod(self.extents.values())

    @property
    def identity(self) -> dict[str, Any]:
        fields = {name: value for name, value in self.to_dict().items() if name != "name"}
        return fields | {"epilogue": self.fused.text, "operands": self.fused.declarations}

    @property
    def _arithmetic(self) -> str:
        """The end of a summary."""
        types = self.dtype if self.dtype == self.out_dtype else f"{self.dtype} to {self.out_dtype}"
        return f"{types}{f' ({self.math})' if self.math else ''}, out = {self.fused.text}"

    def member_for(self, tensor: Tensor) -> str:
        return dict(zip(self.main_inputs, "ab", strict=True)).get(tensor.name) or super().member_for(tensor)

    def may_be_out(self, tensor: Tensor) -> bool:
        return tensor.name in self.fused.declarations and tensor.has_layout_of(self.out)

    def typical_magnitude(self, tensor: Tensor) -> float:
        is_weight = tensor.name == self.main_inputs[1]
        if tensor.dtype.is_integer:
            return 3.0 if is_weight else 32.0
        # Weights scaled like this give sums near 1, where activations bend and a bias shows. Float8 ends too soon.
        return float(max(self.k, 1) ** -0.5) if is_weight and tensor.dtype != FLOAT8 else 1.0

    @abstractmethod
    def _products(self, first: NDArray[np.float64], second: NDArray[np.float64]) -> NDArray[np.float64]:
        """Of the main inputs, in the output's shape, but with twice the columns if gated."""

    def _sums(self, arguments: Mapping[str, Any]) -> NDArray[np.float64]:
        return self._products(*(np.asarray(arguments[name]).astype(np.float64) for name in self.main_inputs))

    def _spread(self, operand: Operand, arguments: Mapping[str, Any]) -> NDArray[Any]:
        """So that it broadcasts to the output."""
        return np.asarray(arguments[operand.name]).reshape(self.broadcast_shape(operand))

    def reference(self, **arguments: Any) -> NDArray[Any]:
        sums = self._sums(arguments)
        exact = np.int64 if self.fused.is_integer else np.float64
        halves = np.split(sums.astype(exact), self.sums_per_output, axis=-1)
        values = dict(zip(self.fused.variables, halves, strict=True))
        values |= {name: np.asarray(arguments[name], exact) for name in self.scalars}
        values |= {operand.name: self._spread(operand, arguments).astype(exact) for operand in self.fused.operands}
        with np.errstate(all="ignore"):
            return np.broadcast_to(evaluate(self.fused.expression, values), self.out.shape)
