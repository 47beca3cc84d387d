"""Builds the nodes that only move elements, and checks their shapes for every value of the ranges."""

import math
import numbers
from collections.abc import Collection, Sequence
from types import EllipsisType
from typing import Any

import numpy as np

from cutlass_gen.core.checks import whole_number
from cutlass_gen.core.errors import InputError
from cutlass_gen.core.sizes import Size, Symbolic, bounds, exact_quotient, expression, never_negative, read_size
from cutlass_gen.graph.nodes import Broadcast, Concatenate, Node, Reshape, Shape, Slice, Take, Transpose

_LARGEST_EXTENT = 2**48
_MOST_AXES = 16


def text(shape: Sequence[Size]) -> str:
    return f"[{', '.join(map(expression, shape))}]"


def as_tuple(items: Any) -> tuple[Any, ...]:
    items = items.tolist() if isinstance(items, np.ndarray) else items
    return tuple(items) if isinstance(items, tuple | list | range) else (items,)


def read_extent(field: str, value: object, default_name: str | None = None) -> Size:
    if isinstance(value, str) and "=" not in value:
        if default_name is None:
            raise InputError(f"{field}: expected a size, got {value!r}; only an input can have a range without a name")
        value = f"{default_name}={value}"
    if not isinstance(value, Symbolic):
        return read_size(field, value, _LARGEST_EXTENT)
    if not never_negative(value):
        raise InputError(f"{field}: {expression(value)} may be negative; raise the low end of its range")
    return value


def read_shape(field: str, value: object, owner: str | None = None) -> Shape:
    """A range without a name gets one from the `owner` and the axis."""
    shape = tuple(read_extent(field, n, owner and f"{owner}_axis{axis}") for axis, n in enumerate(as_tuple(value)))
    if len(shape) > _MOST_AXES or bounds(math.prod(shape))[0] > _LARGEST_EXTENT:
        raise InputError(f"{field}: {text(shape)} has over {_MOST_AXES} axes or 2^48 elements")
    return shape


def read_axis(function: str, axis: object, rank: int) -> int:
    if rank == 0:
        raise InputError(f"{function}: a single element has no axis")
    return whole_number(f"{function}: axis", axis, -rank, rank - 1) % rank


def read_axes(function: str, axes: object, rank: int) -> tuple[int, ...]:
    """None is all of them."""
    found = tuple(read_axis(function, axis, rank) for axis in as_tuple(range(rank) if axes is None else axes))
    if len(set(found)) < len(found):
        raise InputError(f"{function}: {axes} names an axis twice")
    return found


def common_shape(function: str, shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes), default=0)
    padded = ((1,) * (rank - len(shape)) + shape for shape in shapes)
    choices = [set(extents) - {1} for extents in zip(*padded, strict=True)]
    if any(len(extents) > 1 for extents in choices):
        raise InputError(f"{function}: shapes {' and '.join(map(text, shapes))} do not broadcast")
    return tuple(next(iter(extents), 1) for extents in choices)


def broadcast(node: Node, shape: Shape) -> Node:
    if common_shape("broadcast_to", (node.shape, shape)) != shape:
        raise InputError(f"broadcast_to: {text(node.shape)} does not broadcast to {text(shape)}")
    only_adds_axes = shape == (1,) * (len(shape) - len(node.shape)) + node.shape
    return reshape(node, shape) if only_adds_axes else Broadcast((node,), shape, node.dtype)


def reshape(node: Node, extents: Sequence[Size]) -> Node:
    """One extent may be -1."""
    given = read_shape("reshape: shape", [1 if extent == -1 else extent for extent in extents])
    rest = exact_quotient(node.size, math.prod(given))
    shape: Shape = tuple(rest if wanted == -1 else extent for wanted, extent in zip(extents, given, strict=True))
    if None in shape or list(extents).count(-1) > 1 or math.prod(shape) != node.size:
        raise InputError(f"reshape: cannot turn {text(node.shape)} into ({', '.join(map(str, extents))})")
    source = node.without_reshapes()
    return source if shape == source.shape else Reshape((source,), shape, node.dtype)


def squeeze(node: Node, axes: Sequence[int]) -> Node:
    if longer := [axis for axis in axes if node.shape[axis] != 1]:
        raise InputError(f"squeeze: axis {longer[0]} of {text(node.shape)} is not 1")
    return reshape(node, [extent for axis, extent in enumerate(node.shape) if axis not in axes])


def transpose(node: Node, axes: Sequence[int]) -> Node:
    if len(axes) != len(node.shape):
        raise InputError(f"transpose: {tuple(axes)} is not an order of the axes of {text(node.shape)}")
    if isinstance(node, Transpose):
        axes, node = [node.axes[axis] for axis in axes], node.inputs[0]
    shape, moved = tuple(node.shape[axis] for axis in axes), [axis for axis in axes if node.shape[axis] != 1]
    return reshape(node, shape) if moved == sorted(moved) else Transpose((node,), shape, node.dtype, tuple(axes))


def inverse_order(axes: Sequence[int]) -> tuple[int, ...]:
    """That of the transpose which undoes this one."""
    return tuple(map(axes.index, range(len(axes))))


def swap_axes(node: Node, first: object, second: object) -> Node:
    axes = list(range(len(node.shape)))
    one, other = (read_axis("swapaxes", axis, len(axes)) for axis in (first, second))
    axes[one], axes[other] = other, one
    return transpose(node, axes)


def _position(index: Size, extent: Size) -> Size:
    """Negative ones count from the end."""
    if not isinstance(index, Symbolic):
        index = whole_number("index", index, -(2**63), 2**63)
    if never_negative(index):
        return index
    if not never_negative(-1 - index):
        raise InputError(f"index: {expression(index)} changes sign within its range")
    return extent + index


def _clamped(index: Size, lowest: Size, highest: Size) -> Size:
    if never_negative(index - lowest) and never_negative(highest - index):
        return index
    if never_negative(lowest - index) or never_negative(index - highest):
        return lowest if never_negative(lowest - index) else highest
    raise InputError(f"slice: {expression(index)} lies within {text((lowest, highest))} for only some sizes")


def _span(part: slice, extent: Size) -> tuple[Size, Size, int]:
    """Its start, length and step."""
    step = 1 if part.step is None else whole_number("slice: step", part.step, -(2**31), 2**31)
    if step == 0:
        raise InputError("slice: the step cannot be 0")
    limits = (0, extent) if step > 0 else (-1, extent - 1)
    start, stop = (
        default if given is None else _clamped(_position(given, extent), *limits)
        for given, default in zip((part.start, part.stop), limits if step > 0 else limits[::-1], strict=True)
    )
    distance = _clamped(stop - start if step > 0 else start - stop, 0, extent)
    lengths = (exact_quotient(distance + spare, abs(step)) for spare in {0, -bounds(distance)[0] % abs(step)})
    if (length := next((length for length in lengths if length is not None), None)) is None:
        raise InputError(f"slice: {expression(distance)} is not always a multiple of the step {step}")
    return start, length, step


def _one_element(index: Size, extent: Size) -> slice:
    position = _position(index, extent)
    if not (never_negative(position) and never_negative(extent - 1 - position)):
        raise InputError(f"index: {expression(index)} is not always within an axis of {expression(extent)}")
    return slice(position, position + 1)


def subscript(node: Node, key: object) -> Node:
    """NumPy's basic indexing."""
    parts = list(key) if isinstance(key, tuple) else [key]
    for part in parts:
        if not isinstance(part, slice | Symbolic | numbers.Integral | EllipsisType | None):
            raise InputError(f"index: expected numbers, slices, None or ..., got {type(part).__name__}; see take")
    spare = len(node.shape) - sum(part is not None and part is not ... for part in parts)
    if spare < 0 or parts.count(...) > 1:
        raise InputError(f"index: too many for shape {text(node.shape)}")
    gap = parts.index(...) if ... in parts else len(parts)
    parts[gap : gap + 1] = [slice(None)] * spare
    spans: list[tuple[Size, Size, int]] = []
    shape: list[Size] = []
    for part in parts:
        if part is not None:
            extent = node.shape[len(spans)]
            spans.append(_span(part if isinstance(part, slice) else _one_element(part, extent), extent))
        if part is None or isinstance(part, slice):
            shape.append(spans[-1][1] if part else 1)
    if spans != [(0, extent, 1) for extent in node.shape]:
        starts, lengths, steps = zip(*spans, strict=True)
        node = Slice((node,), lengths, node.dtype, starts, steps)
    return reshape(node, shape)


def first_along(node: Node, axes: Collection[int]) -> Node:
    """Cuts axes along which the node does not vary down to one element."""
    shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(node.shape))
    return node if shape == node.shape else Slice((node,), shape, node.dtype, (0,) * len(shape), (1,) * len(shape))


def split(node: Node, sections: object, axis: int) -> list[Node]:
    """Into a number of equal parts, or at positions."""
    if isinstance(sections, tuple | list):
        cuts = list(sections)
    else:
        count = whole_number("split: sections", sections, 1, 2**16)
        if (length := exact_quotient(node.shape[axis], count)) is None:
            raise InputError(f"split: axis {axis} of {text(node.shape)} does not divide into {count} equal parts")
        cuts = [length * index for index in range(1, count)]
    spans = zip([None, *cuts], [*cuts, None], strict=True)
    return [subscript(node, (*[slice(None)] * axis, slice(*span))) for span in spans]


def concatenate(nodes: Sequence[Node], axis: int) -> Node:
    first = nodes[0].shape
    if len({(len(n.shape), n.shape[:axis], n.shape[axis + 1 :]) for n in nodes}) > 1:
        raise InputError(f"concatenate: {' and '.join(text(n.shape) for n in nodes)} differ outside axis {axis}")
    parts = tuple(node for node in nodes if node.shape[axis] != 0) or (nodes[0],)
    shape = (*first[:axis], sum(node.shape[axis] for node in parts), *first[axis + 1 :])
    return Concatenate(parts, shape, parts[0].dtype, axis) if len(parts) > 1 else parts[0]


def take(node: Node, indices: Node, axis: int) -> Node:
    if not indices.dtype.is_integer:
        raise InputError(f"take: indices must be integers, not {indices.dtype.name}")
    return Take((node, indices), (*node.shape[:axis], *indices.shape, *node.shape[axis + 1 :]), node.dtype, axis)
