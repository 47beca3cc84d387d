"""Chooses how to sort, and keeps the work around sorted or gathered rows in few launches."""

import dataclasses
import functools
import math
from collections.abc import Callable

from cutlass_gen.core.sizes import bounds
from cutlass_gen.core.tensor import BOOL, FLOAT32, INT64
from cutlass_gen.graph import arithmetic, ordering, shapes
from cutlass_gen.graph.limits import limits
from cutlass_gen.graph.nodes import (
    Apply,
    Arange,
    Argsort,
    Cast,
    LaunchOutput,
    Node,
    Number,
    Reduce,
    Scatter,
    Sort,
    Stored,
    Take,
    Top,
)
from cutlass_gen.graph.passes.rules import PLAIN_REDUCTIONS
from cutlass_gen.graph.views import spread

_MOST_KEYS, _MOST_COMPARISONS = 1024, 2**27  # A block reads the whole list for each key.
_SHORT = 16
# As in templates/include/cutlass_gen_sort.cuh. Longer rows are merged through two lists of keys and indices.
_RUN, _MERGING_BYTES = 2048, 2 * (8 + 4)


def _counted(keys: Node, most: int) -> Node:
    """A row for each value finds where that value's elements go.

    The last row has none. It gives the kernel the shape of `(keys < arange(values + 1)[:, None]).sum(1)`, the offsets.
    """
    length = keys.size
    row, values = shapes.reshape(keys, (1, length)), shapes.reshape(Arange((), (most + 2,), INT64), (most + 2, 1))
    is_own = arithmetic.apply("equal", row, values)
    start = arithmetic.reduce("sum", arithmetic.apply("less", row, values), (1,))
    places = arithmetic.apply("subtract", arithmetic.apply("add", start, ordering.cumsum(is_own, 1)), 1)
    indices = shapes.broadcast(Arange((), (length,), INT64), is_own.shape)
    return Scatter((indices, places, is_own), (length,), INT64, "scatter", (1,), True)


def sort_by_counting(node: Node) -> Node:
    """For one list of small keys. The inverse order, and elementwise work on either, join the same kernel."""
    sources = {each.without_reshapes() for each in node.inputs if not isinstance(each, Number)}
    if isinstance(node, Argsort) and node.size == node.shape[-1] and not node.descending:
        (source,), (low, high) = sources or node.inputs, limits(node.inputs[0])
        if isinstance(source, Scatter) and source.is_order:
            indices, places, mask = source.inputs
            return shapes.reshape(source.with_inputs((places, indices, mask)), node.shape)
        if 0 <= low <= high < _MOST_KEYS and (high + 1) * bounds(node.size)[1] <= _MOST_COMPARISONS:
            return shapes.reshape(_counted(node.inputs[0], int(high)), node.shape)
    if isinstance(node, Apply | Cast) and len(sources) == 1 and isinstance(source := sources.pop(), Scatter):
        values, *where = source.inputs
        inputs = (spread(each, values.shape) if isinstance(each, Number) else values for each in node.inputs)
        moved = dataclasses.replace(node, inputs=tuple(inputs), shape=values.shape)
        is_order = source.is_order and isinstance(node, Cast) and node.dtype.is_integer and node.dtype.bits >= 32
        return shapes.reshape(
            dataclasses.replace(source, inputs=(moved, *where), dtype=node.dtype, is_order=is_order), node.shape
        )
    return node


def launch_sort(node: Node) -> Node:
    if not isinstance(node, Argsort):
        return node
    (keys,), (*leading, length) = node.inputs, node.shape
    function = f"argsort<{keys.dtype.cuda}, /*Descending*/ {str(node.descending).lower()}>"
    workspace = _MERGING_BYTES * node.size if bounds(length)[1] > _RUN else 0
    launch = Sort((keys,), (), BOOL, function, ((node.shape, INT64),), (math.prod(leading), length), workspace)
    return LaunchOutput((launch,), node.shape, INT64, 0)


def unrolling_short_reductions() -> Callable[[Node], Node]:
    """Those of a few gathered rows, or of a row's top few, become elementwise work, which any kernel can take on."""
    origins: dict[Node, frozenset[type[Node]]] = {}  # The reductions and takes that a kernel would compute with a node.

    def rule(node: Node) -> Node:
        found = frozenset[type[Node]]().union(*(origins.get(each, ()) for each in node.inputs))
        if isinstance(node, Reduce) and node.name in PLAIN_REDUCTIONS and found == {Take} and len(node.axes) == 1:
            (source,), (axis,) = node.inputs, node.axes
            if isinstance(count := source.shape[axis], int) and 0 < count <= _SHORT:
                parts = shapes.split(arithmetic.cast(source, FLOAT32 if source.dtype.is_float else INT64), count, axis)
                step = functools.partial(arithmetic.apply, PLAIN_REDUCTIONS[node.name])
                node = arithmetic.cast(functools.reduce(step, parts), node.dtype)
        if isinstance(node, Top | Take):
            found = frozenset([Take])
        origins[node] = (
            frozenset() if isinstance(node, Stored) else frozenset([Reduce]) if type(node) is Reduce else found
        )
        return node

    return rule
