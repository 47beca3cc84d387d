"""Builds running sums, sorts, and the takes that follow them."""

import math

from cutlass_gen.core.errors import InputError
from cutlass_gen.core.sizes import bounds, never_negative
from cutlass_gen.core.tensor import INT64
from cutlass_gen.graph import arithmetic, shapes
from cutlass_gen.graph.nodes import Arange, Argsort, Node, Scan, Top
from cutlass_gen.graph.shapes import text

_MOST_IN_REGISTERS = 16  # Of a row's top few.
_LONGEST_ROW = 2**31 - 1


def cumsum(node: Node, axis: int) -> Node:
    arithmetic.refuse_float8("cumsum", node)
    dtype = node.dtype if node.dtype.is_float else INT64
    if node.shape[axis] == 1 or node.size == 0:
        return arithmetic.cast(node, dtype)
    return Scan((node,), node.shape, dtype, "cumsum", (axis,))


def _rows_to_sort(function: str, node: Node, axis: int) -> Node:
    arithmetic.refuse_float8(function, node)
    if bounds(node.shape[axis])[1] > _LONGEST_ROW:
        raise InputError(f"{function}: axis {axis} of {text(node.shape)} needs a bound under 2^31")
    return shapes.swap_axes(node, axis, -1)


def argsort(node: Node, axis: int, descending: bool) -> Node:
    rows = _rows_to_sort("argsort", node, axis)
    if node.shape[axis] == 1 or node.size == 0:
        return arithmetic.filled(0, node.shape, INT64)
    return shapes.swap_axes(Argsort((rows,), rows.shape, INT64, descending), axis, -1)


def topk(node: Node, count: int, axis: int, largest: bool) -> list[Node]:
    """The values, and their indices."""
    rows = _rows_to_sort("topk", node, axis)
    if not never_negative(node.shape[axis] - count):
        raise InputError(f"topk: k is {count}, and axis {axis} of {text(node.shape)} is not always that long")
    last = len(rows.shape) - 1
    # A value and its index share 64 bits.
    if 0 < count <= _MOST_IN_REGISTERS and node.dtype.bits <= 32 and node.shape[axis] != 1 and node.size != 0:
        keys = arithmetic.comparable(rows, rows.shape, node.dtype) if node.dtype.is_float else rows
        shape, types = (*rows.shape[:-1], count), {False: node.dtype, True: INT64}
        found: list[Node] = [Top((keys,), shape, types[own], "topk", (last,), largest, own) for own in (False, True)]
    else:
        indices = shapes.subscript(argsort(rows, last, largest), (..., slice(count)))
        found = [take_along_axis(rows, indices, last), indices]
    return [shapes.swap_axes(own, axis, -1) for own in found]


def take_along_axis(node: Node, indices: Node, axis: int) -> Node:
    if not indices.dtype.is_integer or len(indices.shape) != len(node.shape):
        found = f"{indices.dtype.name} {text(indices.shape)}"
        raise InputError(
            f"take_along_axis: indices must be integers with as many axes as {text(node.shape)}, not {found}"
        )
    source, given = (shapes.swap_axes(own, axis, -1) for own in (node, arithmetic.cast(indices, INT64)))
    shapes.common_shape("take_along_axis", (source.shape[:-1], given.shape[:-1]))
    *leading, extent = source.shape
    rows = shapes.reshape(Arange((), (math.prod(leading),), INT64), (*leading, 1))
    place = arithmetic.where(arithmetic.apply("less", given, 0), arithmetic.apply("add", given, extent), given)
    is_outside = arithmetic.apply(
        "logical_or", arithmetic.apply("less", place, 0), arithmetic.apply("greater_equal", place, extent)
    )
    flat = arithmetic.where(
        is_outside, source.size, arithmetic.apply("add", arithmetic.apply("multiply", rows, extent), place)
    )
    return shapes.swap_axes(shapes.take(shapes.reshape(source, (source.size,)), flat, 0), axis, -1)
