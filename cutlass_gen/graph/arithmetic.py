"""Builds constants, elementwise nodes and reductions, with NumPy's rules for types."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cutlass_gen.core.errors import InputError
from cutlass_gen.core.sizes import Symbolic, ceil_div, is_size
from cutlass_gen.core.tensor import (
    BOOL,
    FLOAT8,
    FLOAT32,
    GRAPH_DTYPES,
    INT8,
    INT32,
    INT64,
    LARGEST_FLOAT8,
    UINT8,
    DType,
    dtype_named,
)
from cutlass_gen.expression.functions import FUNCTIONS, GRAPH_FUNCTIONS, WHOLE_FUNCTIONS
from cutlass_gen.graph import shapes
from cutlass_gen.graph.nodes import Apply, Cast, Constant, Narrow, Node, Number, Reduce, Shape

Operand = Any  # A node, a number or a size.

MOST_CONSTANT_BYTES = 2**20  # They are written into the source.
_ON_BOOL = {
    "bitwise_and": "logical_and",
    "bitwise_or": "logical_or",
    "bitwise_xor": "not_equal",
    "invert": "logical_not",
}


def read_dtype(field: str, dtype: object) -> DType:
    """A name, or a type of NumPy's."""
    is_numpy = isinstance(dtype, np.dtype) or (isinstance(dtype, type) and issubclass(dtype, np.generic | bool))
    name = np.dtype(dtype).name if is_numpy else dtype  # type: ignore[call-overload]
    if is_numpy and name == FLOAT8.name:
        raise InputError(f"{field}: what arrays call {name} is another format; use {FLOAT8.array_name}")
    return FLOAT8 if is_numpy and name == FLOAT8.array_name else dtype_named(field, name, GRAPH_DTYPES)


def refuse_float8(function: str, *operands: Operand) -> None:
    if any(isinstance(operand, Node) and operand.dtype == FLOAT8 for operand in operands):
        raise InputError(f"{function}: {FLOAT8.name} is only stored and moved; use astype first")


def _saturated(values: Any, dtype: DType) -> Any:
    """NumPy's conversion to float8 gives NaN where a kernel's gives the largest number."""
    return np.clip(np.float64(values), -LARGEST_FLOAT8, LARGEST_FLOAT8) if dtype == FLOAT8 else values


def common_type(operands: Sequence[Operand]) -> DType:
    """Numbers adapt to the tensors beside them. Where NumPy would give float64, this gives float32."""
    dtypes = {operand.dtype for operand in operands if isinstance(operand, Node)}
    loose = [operand for operand in operands if not isinstance(operand, Node)]
    if FLOAT8 in dtypes and len(dtypes) > 1:
        raise InputError(f"operand: {FLOAT8.name} does not mix with other types; use astype first")
    if floats := [dtype for dtype in dtypes if dtype.is_float]:
        return floats[0] if all(dtype == floats[0] or dtype.bits == 8 for dtype in dtypes) else FLOAT32
    if not all(map(is_size, loose)):
        return FLOAT32
    if integers := dtypes - {BOOL}:
        return INT32 if integers == {INT8, UINT8} else max(integers, key=lambda dtype: dtype.bits)
    return BOOL if all(isinstance(number, bool) for number in loose) else INT64


def filled(value: Operand, shape: Shape, dtype: DType) -> Node:
    if isinstance(value, Symbolic):
        return Number((), shape, dtype, value)
    is_too_large = isinstance(value, int) and abs(value) > 2**1000
    if is_too_large or (dtype.is_integer and not np.iinfo(dtype.numpy).min <= value <= np.iinfo(dtype.numpy).max):
        raise InputError(f"number: {value} does not fit in {dtype.name}")
    number = float(value) if dtype.is_float else bool(value) if dtype == BOOL else math.trunc(value)
    return Number((), shape, dtype, number)


def rounded(value: Operand, shape: Shape, dtype: DType) -> Node:
    """Unlike a number that is an operand, it has only the precision of its type."""
    node = filled(value, shape, dtype)
    if isinstance(value, Symbolic) or not dtype.is_float:
        return node
    with np.errstate(over="ignore"):
        return filled(float(dtype.numpy.type(_saturated(value, dtype))), shape, dtype)


def constant(values: object, dtype: object = None) -> Node:
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InputError(f"constant: {error}") from None
    if array.dtype.kind not in "biuf" and array.dtype.name not in ("bfloat16", FLOAT8.array_name):
        raise InputError(f"operand: expected a value of a graph, a number or an array, got {type(values).__name__}")
    wanted = read_dtype("constant: dtype", dtype or ("float32" if array.dtype == np.float64 else array.dtype))
    if wanted.bytes_for(array.size) > MOST_CONSTANT_BYTES:
        raise InputError(f"constant: holds over {MOST_CONSTANT_BYTES} bytes; make it a weight or an input")
    if array.size == 1:
        return rounded(array.item(), array.shape, wanted)
    for extreme in (array.min(), array.max()) if array.size else ():
        filled(extreme.item(), (), wanted)  # Refuses what an integer type cannot hold.
    return Constant((), array.shape, wanted, _saturated(array, wanted).astype(wanted.numpy).tobytes())


def cast(node: Node, dtype: DType) -> Node:
    return node if node.dtype == dtype else Cast((node,), node.shape, dtype)


def narrow(node: Node, dtype: DType) -> Node:
    """As `cast`, but the work around it may still join one epilogue."""
    return Narrow((node,), node.shape, dtype) if node.dtype == FLOAT32 and dtype.bits == 16 else cast(node, dtype)


def _plain(operand: Operand) -> Operand:
    """A typed scalar as the number that it holds."""
    is_scalar = isinstance(operand, Number) and not operand.shape and not isinstance(operand.value, Symbolic)
    return operand.value if is_scalar else operand


def _conformed(operand: Operand, shape: Shape, dtype: DType) -> Node:
    operand = _plain(operand)  # Passes look for numbers, not for broadcasts of them.
    return shapes.broadcast(cast(operand, dtype), shape) if isinstance(operand, Node) else filled(operand, shape, dtype)


def comparable(operand: Operand, shape: Shape, dtype: DType) -> Node:
    """Rounded to its type, so that the answer does not depend on which values happen to be stored."""
    node = _conformed(operand, shape, dtype if dtype.is_float else INT64)
    return Cast((node,), shape, dtype) if dtype.is_float and dtype != FLOAT32 else node


def _common_shape(name: str, operands: Sequence[Operand]) -> Shape:
    return shapes.common_shape(name, [operand.shape for operand in operands if isinstance(operand, Node)])


def _apply_to_whole(name: str, operands: Sequence[Operand]) -> Node:
    dtype, shape = common_type(operands), _common_shape(name, operands)
    if dtype.is_float:
        raise InputError(f"{name}: takes integers or bool, not {dtype.name}; use astype first")
    if dtype == BOOL and name in _ON_BOOL:
        return apply(_ON_BOOL[name], *operands)
    dtype = INT8 if dtype == BOOL else dtype
    return Apply(tuple(_conformed(operand, shape, dtype) for operand in operands), shape, dtype, WHOLE_FUNCTIONS[name])


def apply(name: str, *operands: Operand) -> Node:
    refuse_float8(name, *operands)
    if name in WHOLE_FUNCTIONS:
        return _apply_to_whole(name, operands)
    function, dtype, shape = GRAPH_FUNCTIONS[name], common_type(operands), _common_shape(name, operands)
    if function.kind == "logic":
        dtype = BOOL
    elif not (dtype.is_float or function.keeps_integers):
        dtype = FLOAT32
    elif dtype == BOOL and name in ("subtract", "negate"):
        raise InputError(f"{name}: takes no bool; use astype first")
    elif function.kind == "comparison":
        return Apply(tuple(comparable(operand, shape, dtype) for operand in operands), shape, BOOL, function)
    return Apply(tuple(_conformed(operand, shape, dtype) for operand in operands), shape, dtype, function)


def where(condition: Operand, *choices: Operand) -> Node:
    dtype, shape = common_type(choices), _common_shape("where", (condition, *choices))
    inputs = (_conformed(condition, shape, BOOL), *(_conformed(choice, shape, dtype) for choice in choices))
    return Apply(inputs, shape, dtype, FUNCTIONS["where"])


def power(base: Operand, exponent: Operand) -> Node:
    """Small whole powers are products, which is faster and keeps integers exact."""
    refuse_float8("power", base, exponent)
    if isinstance(base, Node) and _plain(exponent) in (1, 2, 3, 4):
        result = factor = cast(base, common_type((base, exponent)))
        for _ in range(math.trunc(_plain(exponent)) - 1):
            result = apply("multiply", result, factor)
        return result
    if not common_type((base, exponent)).is_float:
        raise InputError("power: integers can be raised to 1, 2, 3 or 4; otherwise use astype first")
    return apply("power", base, exponent)


def reduce(name: str, node: Node, axes: tuple[int, ...]) -> Node:
    """The axes stay, with an extent of 1."""
    refuse_float8(name, node)
    count = math.prod(node.shape[axis] for axis in axes)
    if name == "mean":
        mean = apply("divide", reduce("sum", cast(node, FLOAT32), axes), count)
        return cast(mean, node.dtype) if node.dtype.is_float else mean
    if count == 0 and name != "sum":
        raise InputError(f"{name}: there is nothing along axes {axes} of shape {shapes.text(node.shape)}")
    dtype = INT64 if name == "argmax" or (name == "sum" and not node.dtype.is_float) else node.dtype
    if count == 1:
        return filled(0, node.shape, dtype) if name == "argmax" else cast(node, dtype)
    shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(node.shape))
    return Reduce((node,), shape, dtype, name, axes)


def quantise(node: Node, block: int | None) -> tuple[Node, Node]:
    """Along the last axis. Each scale brings the largest magnitude of its block, or of its row, to float8's."""
    *leading, length = node.shape
    wide, shape = cast(node, FLOAT32), (*leading, 1, length)
    if block:
        shape = (*leading, ceil_div(length, block), block)
        wide = shapes.concatenate([wide, filled(0, (*leading, -length % block), FLOAT32)], len(leading))
    blocks = shapes.reshape(wide, shape)
    largest = reduce("max", apply("abs", blocks), (len(shape) - 1,))
    # The inverse of the least scale is finite.
    scales = apply("max", apply("divide", largest, LARGEST_FLOAT8), 2.0**-126)
    values = cast(apply("multiply", blocks, apply("divide", 1.0, scales)), FLOAT8)
    return shapes.subscript(shapes.reshape(values, wide.shape), (..., slice(length))), shapes.reshape(
        scales, shape[:-1]
    )


def softmax(node: Node, axis: int) -> Node:
    scores = cast(node, FLOAT32)
    weights = apply("exp", apply("subtract", scores, reduce("max", scores, (axis,))))
    return cast(apply("multiply", weights, apply("divide", 1.0, reduce("sum", weights, (axis,)))), node.dtype)


def normalise(
    node: Node, axes: tuple[int, ...], weight: Node | None, bias: Node | None, eps: float, centre: bool
) -> Node:
    result = cast(node, FLOAT32)
    if centre:
        result = apply("subtract", result, reduce("mean", result, axes))
    variance = reduce("mean", apply("multiply", result, result), axes)
    result = apply("multiply", result, apply("rsqrt", apply("add", variance, eps)))
    for function, operand in (("multiply", weight), ("add", bias)):
        result = apply(function, result, operand) if operand else result
    return cast(result, node.dtype)
