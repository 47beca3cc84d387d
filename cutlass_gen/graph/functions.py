"""The functions that build a graph, under NumPy's names, or PyTorch's where NumPy has none."""

import numbers
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cutlass_gen.core.checks import flag, one_of, whole_number
from cutlass_gen.core.errors import InputError
from cutlass_gen.core.names import symbol_name
from cutlass_gen.core.tensor import BOOL, INT64
from cutlass_gen.graph import arithmetic, ordering, products, shapes, updates
from cutlass_gen.graph.arithmetic import read_dtype
from cutlass_gen.graph.nodes import Arange, ExternalCall, LaunchOutput, Node, Softmax
from cutlass_gen.graph.value import Value, derived, elementwise, node_of, nodes_of_one_type, operand_of, unary
from cutlass_gen.ops.conv.description import Pair
from cutlass_gen.ops.gemm.description import SCALE_BLOCK


def _value(x: object) -> Value:
    return derived(node_of(x), x)


def _binary(name: str) -> Callable[[object, object], Value]:
    return lambda x1, x2: elementwise(name, x1, x2)


# ---- Elementwise ----

__all__ = ["abs", "add", "divide", "maximum", "minimum", "multiply", "negative", "power", "subtract"]
__all__ += ["cos", "erf", "exp", "gelu", "log", "relu", "rsqrt", "sigmoid", "silu", "sin", "sqrt", "tanh"]
__all__ += [
    "bitwise_and",
    "bitwise_or",
    "bitwise_xor",
    "floor_divide",
    "invert",
    "left_shift",
    "remainder",
    "right_shift",
]
__all__ += ["astype", "clip", "where"]

abs, negative, exp, log, sqrt, rsqrt = map(unary, ("abs", "negate", "exp", "log", "sqrt", "rsqrt"))
sin, cos, tanh, erf, sigmoid, relu, silu = map(unary, ("sin", "cos", "tanh", "erf", "sigmoid", "relu", "silu"))
add, subtract, multiply, divide, power = map(_binary, ("add", "subtract", "multiply", "divide", "power"))
maximum, minimum = map(_binary, ("max", "min"))
floor_divide, remainder, left_shift, right_shift = map(
    _binary, ("floor_divide", "remainder", "left_shift", "right_shift")
)
bitwise_and, bitwise_or, bitwise_xor = map(_binary, ("bitwise_and", "bitwise_or", "bitwise_xor"))
invert = unary("invert")


def gelu(x: object, approximate: str = "none") -> Value:
    is_exact = one_of("gelu: approximate", approximate, ("none", "tanh")) == "none"
    return elementwise("gelu" if is_exact else "gelu_tanh", x)


def clip(x: object, min: object = None, max: object = None) -> Value:
    raised = _value(x) if min is None else maximum(x, min)
    return raised if max is None else minimum(raised, max)


def where(condition: object, x: object, y: object) -> Value:
    return derived(arithmetic.where(*map(operand_of, (condition, x, y))), condition, x, y)


def astype(x: object, dtype: object) -> Value:
    return _value(x).astype(dtype)


# ---- Making values ----

__all__ += ["arange", "constant", "full"]


def constant(values: object, dtype: object = None) -> Value:
    """An array that is compiled in."""
    return derived(arithmetic.constant(values, dtype))


def full(shape: object, fill_value: object, dtype: object = None) -> Value:
    """`fill_value` is a number or a size."""
    given = operand_of(fill_value)
    number = fill_value.item() if isinstance(fill_value, np.generic) else given
    if isinstance(number, Node):
        raise InputError("full: fill_value must be a number or a size; see broadcast_to")
    wanted = arithmetic.common_type([given]) if dtype is None else read_dtype("full: dtype", dtype)
    return derived(arithmetic.rounded(number, shapes.read_shape("full: shape", shape), wanted))


def arange(stop: object, *, dtype: object = "int64") -> Value:
    return derived(Arange((), (shapes.read_extent("arange: stop", stop),), INT64)).astype(dtype)


# ---- Moving elements ----

__all__ += ["broadcast_to", "expand_dims", "reshape", "squeeze", "swapaxes", "transpose"]
__all__ += ["concatenate", "index_copy", "split", "stack", "take", "take_along_axis"]


def reshape(x: object, shape: object) -> Value:
    return _value(x).reshape(shape)


def transpose(x: object, axes: Sequence[int] | None = None) -> Value:
    return _value(x).transpose(axes)


def swapaxes(x: object, axis1: int, axis2: int) -> Value:
    return _value(x).swapaxes(axis1, axis2)


def squeeze(x: object, axis: object = None) -> Value:
    return _value(x).squeeze(axis)


def expand_dims(x: object, axis: object) -> Value:
    rank = _value(x).ndim + len(shapes.as_tuple(axis))
    added = shapes.read_axes("expand_dims", shapes.as_tuple(axis), rank)
    return _value(x)[tuple(None if position in added else slice(None) for position in range(rank))]


def broadcast_to(x: object, shape: object) -> Value:
    return derived(shapes.broadcast(node_of(x), shapes.read_shape("broadcast_to: shape", shape)), x)


def split(x: object, indices_or_sections: object, axis: int = 0) -> list[Value]:
    node = node_of(x)
    parts = shapes.split(node, indices_or_sections, shapes.read_axis("split", axis, len(node.shape)))
    return [derived(part, x) for part in parts]


def concatenate(arrays: Sequence[object], axis: int = 0) -> Value:
    if not (isinstance(arrays, tuple | list) and arrays):
        raise InputError("concatenate: expected a list of at least one value")
    nodes = [node_of(x) for x in arrays]
    dtype = arithmetic.common_type(nodes)
    parts = [arithmetic.cast(node, dtype) for node in nodes]
    return derived(shapes.concatenate(parts, shapes.read_axis("concatenate", axis, len(nodes[0].shape))), *arrays)


def stack(arrays: Sequence[object], axis: int = 0) -> Value:
    return concatenate([expand_dims(x, axis) for x in shapes.as_tuple(arrays)], axis)


def take(x: object, indices: object, axis: int | None = None) -> Value:
    """Negative indices count from the end. One outside the axis gives zeros."""
    node, along = _value(x)._along("take", axis)
    return derived(shapes.take(node, node_of(indices), along), x, indices)


def take_along_axis(x: object, indices: object, axis: int | None = -1) -> Value:
    """Its indices are read as those of `take` are."""
    node, along = _value(x)._along("take_along_axis", axis)
    return derived(ordering.take_along_axis(node, node_of(indices), along), x, indices)


def index_copy(x: object, dim: int, index: object, source: object) -> Value:
    """`x` with slices of `source` at `index`. One outside the axis writes nothing. Of equal ones, the last counts."""
    target, values = node_of(x), node_of(source)
    if values.dtype != target.dtype:
        values = nodes_of_one_type(x, source)[1]
    axis = shapes.read_axis("index_copy", dim, len(target.shape))
    return derived(updates.index_copy(target, axis, node_of(index), values), x, index, source)


# ---- Order ----

__all__ += ["argsort", "cumsum", "topk"]


class TopK(NamedTuple):
    values: Value
    indices: Value


def cumsum(x: object, axis: int | None = None, dtype: object = None) -> Value:
    return _value(x).cumsum(axis, dtype)


def argsort(x: object, axis: int | None = -1, *, descending: bool = False, stable: bool = True) -> Value:
    """Always stable. NaN counts as the largest."""
    return _value(x).argsort(axis, descending=descending, stable=stable)


def topk(x: object, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> TopK:
    """Always sorted. Of equal values the lower index comes first, and NaN counts as the largest."""
    node = node_of(x)
    count, along = whole_number("topk: k", k, 0, 2**31 - 1), shapes.read_axis("topk", dim, len(node.shape))
    return TopK(*(derived(own, x) for own in ordering.topk(node, count, along, flag("topk: largest", largest))))


# ---- Reductions ----

__all__ += ["argmax", "layer_norm", "max", "mean", "min", "quantize", "rms_norm", "softmax", "sum"]


def sum(x: object, axis: object = None, *, keepdims: bool = False) -> Value:
    return _value(x).sum(axis, keepdims=keepdims)


def mean(x: object, axis: object = None, *, keepdims: bool = False) -> Value:
    return _value(x).mean(axis, keepdims=keepdims)


def max(x: object, axis: object = None, *, keepdims: bool = False) -> Value:
    return _value(x).max(axis, keepdims=keepdims)


def min(x: object, axis: object = None, *, keepdims: bool = False) -> Value:
    return _value(x).min(axis, keepdims=keepdims)


def argmax(x: object, axis: int | None = None, *, keepdims: bool = False) -> Value:
    return _value(x).argmax(axis, keepdims=keepdims)


def _floats(function: str, x: object) -> Node:
    if not (node := node_of(x)).dtype.is_float:
        raise InputError(f"{function}: takes floats, not {node.dtype.name}")
    arithmetic.refuse_float8(function, node)
    return node


def softmax(x: object, dim: int = -1, *, axis: int | None = None) -> Value:
    node = _floats("softmax", x)
    along = shapes.read_axis("softmax", dim if axis is None else axis, len(node.shape))
    return derived(Softmax((node,), node.shape, node.dtype, along) if node.size != 0 else node, x)


def _normalised(function: str, x: object, over: object, weight: object, bias: object, eps: object) -> Value:
    node, operands = _floats(function, x), [None if given is None else node_of(given) for given in (weight, bias)]
    if isinstance(over, Value):
        raise InputError(f"{function}: the second argument is normalized_shape; pass the weight as weight=")
    default = next((operand.shape for operand in operands if operand), node.shape[-1:])
    shape = default if over is None else shapes.read_shape(f"{function}: normalized_shape", over)
    if not shape or node.shape[-len(shape) :] != shape or any(each and each.shape != shape for each in operands):
        found = " and ".join(shapes.text(each.shape) for each in (node, *operands) if each)
        raise InputError(f"{function}: normalising over {shapes.text(shape)} does not fit {found}")
    if not isinstance(eps, numbers.Real):
        raise InputError(f"{function}: eps must be a number, got {eps!r}")
    axes = tuple(range(len(node.shape)))[-len(shape) :]
    result = arithmetic.normalise(node, axes, operands[0], operands[1], float(eps), centre=function == "layer_norm")
    return derived(result, x, weight, bias)


def layer_norm(
    x: object, normalized_shape: object = None, weight: object = None, bias: object = None, eps: float = 1e-5
) -> Value:
    """Over the weight's shape by default, else over the last axis."""
    return _normalised("layer_norm", x, normalized_shape, weight, bias, eps)


def rms_norm(x: object, normalized_shape: object = None, weight: object = None, eps: float | None = None) -> Value:
    return _normalised("rms_norm", x, normalized_shape, weight, None, 2**-23 if eps is None else eps)


def quantize(x: object, scaling: str = "row") -> tuple[Value, Value]:
    """Float8 values and their float32 scales: one for each row, as [..., 1], or for each "block" of 128 within it."""
    node, is_by_block = _floats("quantize", x), one_of("quantize: scaling", scaling, ("row", "block")) == "block"
    if not node.shape or node.shape[-1] == 0 or (is_by_block and not isinstance(node.shape[-1], int)):
        found = shapes.text(node.shape)
        raise InputError(f"quantize: needs a last axis that is not empty, and is fixed for blocks; got {found}")
    values, scales = arithmetic.quantise(node, SCALE_BLOCK if is_by_block else None)
    return derived(values, x), derived(scales, x)


# ---- Steps of their own ----

__all__ += ["call", "conv2d", "gemm", "matmul"]


def matmul(x1: object, x2: object, *, math: str | None = None) -> Value:
    return derived(products.matmul(*nodes_of_one_type(x1, x2), math=math), x1, x2)


def gemm(
    a: object,
    b: object,
    *,
    offsets: object = None,
    bias: object = None,
    a_scale: object = None,
    b_scale: object = None,
    b_zero: object = None,
    math: str | None = None,
) -> Value:
    """As `cg.Gemm`, or with `offsets` as `cg.GemmGrouped`. The types and the shapes give their fields."""
    tensors = {"offsets": offsets, "bias": bias, "a_scale": a_scale, "b_scale": b_scale, "b_zero": b_zero}
    others = {name: node_of(own) for name, own in tensors.items() if own is not None}
    return derived(products.gemm(node_of(a), node_of(b), others, math), a, b, *tensors.values())


def conv2d(
    x: object,
    w: object,
    *,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
    math: str | None = None,
) -> Value:
    """As `cg.Conv2d`, with sizes read from the shapes: `x` is NHWC and `w` is OHWI."""
    images, weights = nodes_of_one_type(x, w)
    node = products.convolve(
        images, weights, stride=stride, padding=padding, dilation=dilation, groups=groups, math=math
    )
    return derived(node, x, w)


def call(
    function: str,
    inputs: Sequence[object],
    outputs: Sequence[tuple[object, object]],
    *,
    sizes: Sequence[object] = (),
    workspace: object = 0,
) -> list[Value]:
    """Calls a C function of your own. `outputs` holds the shape and the type of each, and `workspace` is in bytes."""
    described = shapes.as_tuple(outputs)
    if not described or not all(isinstance(each, tuple | list) and len(each) == 2 for each in described):
        raise InputError("call: outputs must be a list of at least one (shape, dtype)")
    types = tuple(
        (shapes.read_shape("call: shape", shape), read_dtype("call: dtype", dtype)) for shape, dtype in described
    )
    given, name = shapes.as_tuple(inputs), symbol_name("call: function", function)
    extents = tuple(shapes.read_extent("call: sizes", size) for size in shapes.as_tuple(sizes))
    scratch = shapes.read_extent("call: workspace", workspace)
    node = ExternalCall(tuple(map(node_of, given)), (), BOOL, name, types, extents, scratch)
    return [derived(LaunchOutput((node,), *own, position), *given) for position, own in enumerate(types)]
