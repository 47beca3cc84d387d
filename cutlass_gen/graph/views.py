"""Looks through views, and applies them to other nodes."""

import dataclasses
from collections.abc import Callable

from cutlass_gen.graph import shapes
from cutlass_gen.graph.nodes import Broadcast, Node, Number, Reshape, Shape, Slice, Transpose, View

_MOST_VIEWS = 32


def viewed(node: Node) -> tuple[Node, Callable[[Node], Node]]:
    """What it is a view of, and a function that takes the same view of any node with that shape."""
    views = []
    while isinstance(node, View):
        views.append(node)
        (node,) = node.inputs

    def same_view(other: Node) -> Node:
        if isinstance(other, Number):
            return dataclasses.replace(other, shape=views[0].shape) if views else other
        for view in reversed(views):
            other = dataclasses.replace(view, inputs=(other,), dtype=other.dtype)
        return other

    return node, same_view


def spread(node: Node, shape: Shape) -> Node:
    """Passes look for numbers, not for broadcasts of them."""
    return dataclasses.replace(node, shape=shape) if isinstance(node, Number) else shapes.broadcast(node, shape)


def reshaped(node: Node, shape: Shape) -> Node:
    return dataclasses.replace(node, shape=shape) if isinstance(node, Number) else shapes.reshape(node, shape)


def transposed(node: Node, axes: tuple[int, ...]) -> Node:
    shape = tuple(node.shape[axis] for axis in axes)
    return dataclasses.replace(node, shape=shape) if isinstance(node, Number) else shapes.transpose(node, axes)


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, extent in enumerate(shape) if extent != 1]


def keeps_axes(node: Reshape) -> bool:
    """Whether it only adds and drops axes of one element."""
    before, after = ([shape[axis] for axis in _long_axes(shape)] for shape in (node.inputs[0].shape, node.shape))
    return before == after


def unspread(node: Node, depth: int = _MOST_VIEWS) -> Node:
    """With one element along each axis to which it is only broadcast."""
    if isinstance(node, Number):
        return dataclasses.replace(node, shape=(1,) * len(node.shape))
    if not isinstance(node, View) or not depth:
        return node
    source = unspread(node.inputs[0], depth - 1)
    if isinstance(node, Broadcast):
        return reshaped(source, (1,) * (len(node.shape) - len(source.shape)) + source.shape)
    if source.shape == node.inputs[0].shape:
        return node
    if isinstance(node, Transpose):
        return transposed(source, node.axes)
    if isinstance(node, Slice):
        spans = zip(source.shape, node.starts, node.shape, node.steps, strict=True)
        starts, shape, steps = zip(*((0, 1, 1) if extent == 1 else own for extent, *own in spans), strict=True)
        return (
            source
            if shape == source.shape and set(steps) == {1}
            else Slice((source,), shape, node.dtype, starts, steps)
        )
    if isinstance(node, Reshape) and keeps_axes(node):
        extents = (source.shape[axis] for axis in _long_axes(node.inputs[0].shape))
        return reshaped(source, tuple(1 if extent == 1 else next(extents) for extent in node.shape))
    return node
