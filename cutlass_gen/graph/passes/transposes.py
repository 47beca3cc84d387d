"""Moves the transposes that put channels or heads first past the work that follows, until others undo them."""

import dataclasses
import math
from collections.abc import Callable, Collection
from typing import NamedTuple

from cutlass_gen.core.sizes import bounds
from cutlass_gen.graph import products, shapes
from cutlass_gen.graph.access import input_position, strided
from cutlass_gen.graph.indices import flatten, variable
from cutlass_gen.graph.nodes import (
    Apply,
    Broadcast,
    Cast,
    Concatenate,
    Input,
    Matmul,
    Node,
    Reduce,
    Reshape,
    Slice,
    Softmax,
    Take,
    Transpose,
)
from cutlass_gen.graph.passes.rules import merge_views
from cutlass_gen.graph.views import reshaped, spread, transposed, unspread

HEADS_FIRST = (0, 2, 1, 3)
CHANNELS_FIRST = {rank: (0, rank - 1, *range(1, rank - 1)) for rank in (3, 4, 5)}


class _Transposed(NamedTuple):
    """Unlike a node, it stays one where the axes that move have one element."""

    inner: Node
    axes: tuple[int, ...]


def _through_reshape(node: Node, source: _Transposed) -> _Transposed | None:
    """If it only splits axes, and merges those that are neighbours in memory."""
    memory = Input((), source.inner.shape, node.dtype, "memory")
    strides = strided(shapes.transpose(memory, source.axes), node.shape).strides
    if None in strides or node.size == 0:
        return None
    order = tuple(sorted(range(len(strides)), key=lambda axis: (strides[axis] != 0, -bounds(strides[axis])[1])))
    shape = [node.shape[axis] for axis in order]
    if any(strides[axis] not in (0, math.prod(shape[place + 1 :])) for place, axis in enumerate(order)):
        return None
    return _Transposed(shapes.reshape(source.inner, shape), shapes.inverse_order(order))


def _through_product(node: Matmul, source: _Transposed) -> _Transposed | None:
    """If only its rows are reordered, and they all meet one matrix."""
    b, last = node.inputs[1], len(source.axes) - 1
    distinct = unspread(b)
    if source.axes[last] != last or math.prod(distinct.shape[:-2]) != 1:
        return None
    matrix = spread(reshaped(distinct, distinct.shape[-2:]), b.shape[-2:])
    return _Transposed(products.matmul(source.inner, matrix, math=node.math), source.axes)


def _on_other_axes(node: Node, axes: tuple[int, ...]) -> Node | None:
    """With its own fields in terms of the inner axes."""
    order = shapes.inverse_order(axes)
    match node:
        case Apply() | Cast():
            return node
        case Broadcast() if len(node.shape) == len(axes):
            return node
        case Slice():
            starts, steps = (tuple(own[axis] for axis in order) for own in (node.starts, node.steps))
            return dataclasses.replace(node, starts=starts, steps=steps)
        case Concatenate() | Softmax():
            return dataclasses.replace(node, axis=axes[node.axis])
        case Take() if len(node.inputs[1].shape) == 1:
            return dataclasses.replace(node, axis=axes[node.axis])
        case Reduce() if type(node) is Reduce and (node.name != "argmax" or len(node.axes) == 1):
            return dataclasses.replace(node, axes=tuple(sorted(axes[axis] for axis in node.axes)))
    return None


def _is_whole(node: Node) -> bool:
    """Such as a cache. A table of positions is shared by the heads."""
    return bool(unspread(node).size == node.size)


def carrying(orders: Collection[tuple[int, ...]], meets_others: bool) -> Callable[[Node], Node]:
    """For transposes with these orders of axes. With `meets_others`, also where other whole tensors join."""
    carried: dict[Node, _Transposed] = {}

    def moved(node: Node) -> _Transposed | None:
        tensors = node.inputs[:1] if isinstance(node, Take | Matmul) else node.inputs
        if not (source := next(filter(None, map(carried.get, tensors)), None)):
            return None
        others = (own for own in tensors if own not in carried)
        if not meets_others and any(_is_whole(own) for own in others):
            return None
        if isinstance(node, Reshape):
            return _through_reshape(node, source)
        if isinstance(node, Matmul):
            return _through_product(node, source)
        if not (inner := _on_other_axes(node, source.axes)):
            return None
        order = shapes.inverse_order(source.axes)
        inputs = [
            carried[each].inner if each in carried and carried[each].axes == source.axes else transposed(each, order)
            for each in tensors
        ]
        shape = tuple(node.shape[axis] for axis in order)
        return _Transposed(
            dataclasses.replace(inner, inputs=(*inputs, *node.inputs[len(inputs) :]), shape=shape), source.axes
        )

    def rule(node: Node) -> Node:
        if isinstance(node, Transpose):
            node = merge_views(node) if node.inputs[0] in carried else node
            if isinstance(node, Transpose) and node.axes in orders:
                carried[node] = _Transposed(node.inputs[0], node.axes)
        elif found := moved(node):
            carried[node := shapes.transpose(*found)] = found
        return node

    return rule


def cancel_across_reshapes(node: Node) -> Node:
    """Such as one that was carried, and the one with which an operation later puts heads first."""
    if not isinstance(node, Transpose):
        return node
    axes = tuple(variable("", axis, extent) for axis, extent in enumerate(node.shape))
    position, source = input_position(node, axes), node.inputs[0]
    while isinstance(source, Transpose | Reshape):
        position, source = input_position(source, position), source.inputs[0]
        if flatten(position, source.shape) == flatten(axes, node.shape):
            return shapes.reshape(source, node.shape)
    return node
