"""Removes what tracing a program leaves: work on broadcast copies, masks that are always true, and neutral terms."""

import dataclasses
import operator
from collections.abc import Callable

from cutlass_gen.graph import arithmetic, shapes
from cutlass_gen.graph.graph import Graph, rewritten
from cutlass_gen.graph.known import KnownValues
from cutlass_gen.graph.limits import limits
from cutlass_gen.graph.nodes import Apply, Broadcast, Cast, Concatenate, Node, Number, Scan, Slice, Take, View
from cutlass_gen.graph.passes.rules import merge_views
from cutlass_gen.graph.views import spread, unspread, viewed

# The operand that leaves the other as it is. Adding a float 0 would change -0.
_NEUTRAL = {"add": 0, "multiply": 1, "logical_and": True, "logical_or": False}
_DECISIVE = {"logical_and": False, "logical_or": True}
_ORDERS = {"less": operator.lt, "less_equal": operator.le, "greater": operator.gt, "greater_equal": operator.ge}


def _without_numbers(node: Node) -> Node:
    first, *others = node.inputs or [node]
    if isinstance(node, View) and isinstance(first, Number):
        return spread(first, node.shape)
    if isinstance(node, Take) and isinstance(first, Number) and first.value == 0:
        return spread(first, node.shape)
    if not isinstance(node, Apply):
        return node
    name = node.function.name
    if name == "where" and isinstance(first, Number) and isinstance(first.value, bool):
        return others[not first.value]
    for number, other in (node.inputs, node.inputs[::-1]) if name in _NEUTRAL else ():
        if (
            isinstance(number, Number)
            and number.value == _NEUTRAL[name]
            and not (name == "add" and node.dtype.is_float)
        ):
            return other
        if isinstance(number, Number) and number.value == _DECISIVE.get(name):
            return number
    return node


def _without_idle_guards(node: Node) -> Node:
    """Comparisons and clamps that the limits of an index decide, such as those of a router's choices."""
    name = node.function.name if isinstance(node, Apply) else None
    if name not in (*_ORDERS, "min", "max"):
        return node
    (low, high), (other_low, other_high) = map(limits, node.inputs)
    if name in _ORDERS:
        outcomes = {_ORDERS[name](low, other_high), _ORDERS[name](high, other_low)}
        return arithmetic.filled(outcomes.pop(), node.shape, node.dtype) if len(outcomes) == 1 else node
    if high <= other_low or other_high <= low:
        return node.inputs[(high <= other_low) == (name == "max")]
    return node


def _without_padding(node: Node) -> Node:
    """A slice that gives back the first part of a concatenation."""
    joined = node.inputs[0] if isinstance(node, Slice) and {*node.starts} == {0} and {*node.steps} == {1} else None
    while isinstance(joined, Broadcast | Concatenate) and len(joined.inputs[0].shape) == len(node.shape):
        if isinstance(joined, Concatenate):
            first = joined.inputs[0]
            fits = all(own in (1, wanted) for own, wanted in zip(first.shape, node.shape, strict=True))
            return spread(first, node.shape) if fits and first.shape[joined.axis] == node.shape[joined.axis] else node
        (joined,) = joined.inputs
    return node


def _before_broadcasting(node: Node) -> Node:
    """Does its work once for the axes along which no input varies."""
    if not isinstance(node, Apply | Cast | Concatenate | Scan | Take) or node.size == 0:
        return node
    if isinstance(node, Take):
        return spread(shapes.take(node.inputs[0], unspread(node.inputs[1]), node.axis), node.shape)
    small = list(map(unspread, node.inputs))
    whole = node.axes if isinstance(node, Scan) else (node.axis,) if isinstance(node, Concatenate) else ()
    ignored = {axis for axis in range(len(node.shape)) if all(own.shape[axis] == 1 for own in small)} - {*whole}

    def cut(own: Node) -> tuple[object, ...]:
        return tuple(1 if axis in ignored else extent for axis, extent in enumerate(own.shape))

    if cut(node) == node.shape:
        return node
    inputs = tuple(spread(own, cut(each)) for own, each in zip(small, node.inputs, strict=True))
    return shapes.broadcast(dataclasses.replace(node, inputs=inputs, shape=cut(node)), node.shape)


def _tidying() -> Callable[[Node], Node]:
    known = KnownValues()

    def rule(given: Node) -> Node:
        node = _before_broadcasting(_without_numbers(_without_idle_guards(_without_padding(merge_views(given)))))
        inner = viewed(node)[0]
        if node.dtype.is_float or isinstance(inner, Number) or (values := known.of(inner)) is None or not values.size:
            return node
        first = values.flat[0].item()
        return arithmetic.filled(first, node.shape, node.dtype) if (values == first).all() else node

    return rule


def tidied(graph: Graph) -> Graph:
    return rewritten(graph, _tidying())
