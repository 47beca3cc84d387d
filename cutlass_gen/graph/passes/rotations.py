"""Keeps work that rearranges a normalised row, as a rotary embedding does, in the kernel of its reduction.

A reduction's kernel computes each node at one column only. So the slices move to the inputs of the work before them.
"""

import dataclasses

from cutlass_gen.core.tensor import FLOAT8, INT64
from cutlass_gen.graph import arithmetic, shapes
from cutlass_gen.graph.nodes import (
    Apply,
    Arange,
    Broadcast,
    Cast,
    Concatenate,
    Node,
    Number,
    Reduce,
    Reshape,
    Slice,
    Transpose,
    in_order,
)
from cutlass_gen.graph.views import reshaped

_MOST_PARTS, _MOST_NODES = 4, 48


def _keeps_columns(node: Node) -> bool:
    """Whether it only shifts the last axis, if that."""
    match node:
        case Slice():
            are_whole = node.shape[:-1] == node.inputs[0].shape[:-1] and not any(own != 0 for own in node.starts[:-1])
            return are_whole and set(node.steps) == {1} and isinstance(node.starts[-1], int)
        case Transpose():
            return node.axes[-1] == len(node.axes) - 1
        case Reshape():
            return node.shape[-1:] == node.inputs[0].shape[-1:]
    return isinstance(node, Apply | Cast)


def _near(root: Node) -> list[Node]:
    """The last few nodes of the work on its columns."""
    seen: set[Node] = set()

    def inputs_of(node: Node) -> tuple[Node, ...]:
        seen.add(node)
        return node.inputs if len(seen) <= _MOST_NODES and _keeps_columns(node) else ()

    return in_order([root], inputs_of)


def _spreads_reduction(node: Node, width: int) -> bool:
    if not (isinstance(node, Broadcast) and node.shape[-1] == width and node.inputs[0].shape[-1:] == (1,)):
        return False
    reductions = (own for own in _near(node.inputs[0]) if type(own) is Reduce)
    return any(own.inputs[0].shape[-1] == width and own.size * width == node.size for own in reductions)


def _padded(node: Node, shift: int, width: int) -> Node:
    if isinstance(node, Number):
        return reshaped(node, (*node.shape[:-1], width))
    kept = shapes.subscript(node, (..., slice(max(0, shift), shift + width)))
    counts = max(0, -shift), width - max(0, -shift) - kept.shape[-1]
    head, tail = (arithmetic.filled(0, (*node.shape[:-1], count), node.dtype) for count in counts)
    return shapes.concatenate([head, kept, tail], len(node.shape) - 1)


class _Widening:
    def __init__(self, parts: tuple[Node, ...], width: int) -> None:
        self._width, self._done = width, dict[tuple[Node, int], Node]()
        self.normalised: set[Node] = set()
        for node in (own for part in parts for own in _near(part)):
            if _spreads_reduction(node, width) or (_keeps_columns(node) and self.normalised.intersection(node.inputs)):
                self.normalised.add(node)

    def of(self, node: Node, shift: int) -> Node:
        """A whole row, whose column j is the node's j + shift. Where that does not exist, it may be anything."""
        if (node, shift) not in self._done:
            self._done[node, shift] = self._widened(node, shift)
        return self._done[node, shift]

    def _widened(self, node: Node, shift: int) -> Node:
        if node not in self.normalised:
            return _padded(node, shift, self._width)
        if isinstance(node, Broadcast):
            return node
        if isinstance(node, Slice):
            return self.of(node.inputs[0], shift + node.starts[-1])
        inputs = tuple(self.of(each, shift) for each in node.inputs)
        return dataclasses.replace(node, inputs=inputs, shape=(*node.shape[:-1], self._width))


def select_within_rows(node: Node) -> Node:
    """Turns a concatenation of a row's parts into a choice among whole rows."""
    if not (isinstance(node, Concatenate) and node.axis == len(node.shape) - 1 and len(node.inputs) <= _MOST_PARTS):
        return node
    if node.dtype == FLOAT8 or not all(isinstance(part.shape[-1], int) for part in node.inputs):
        return node
    if not (widening := _Widening(node.inputs, node.shape[-1])).normalised.issuperset(node.inputs):
        return node
    columns, result, start = Arange((), node.shape[-1:], INT64), widening.of(node.inputs[0], 0), 0
    for before, part in zip(node.inputs, node.inputs[1:], strict=False):
        start += before.shape[-1]
        result = arithmetic.where(arithmetic.apply("less", columns, start), result, widening.of(part, -start))
    return result
