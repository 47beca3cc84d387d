"""Builds writes to some slots of a tensor."""

import math

from cutlass_gen.core.errors import InputError
from cutlass_gen.core.sizes import bounds, exact_quotient
from cutlass_gen.core.tensor import INT64
from cutlass_gen.graph import ordering, shapes
from cutlass_gen.graph.arithmetic import apply, cast, filled, reduce, where
from cutlass_gen.graph.nodes import (
    Arange,
    IndexCopy,
    Input,
    Node,
    Reshape,
    Stored,
    Transpose,
    Written,
    in_order,
    underlying,
)
from cutlass_gen.graph.passes.rules import operands
from cutlass_gen.graph.shapes import text
from cutlass_gen.graph.views import unspread

_MOST_COMPARED = 4096  # More slots are sorted, rather than each compared with all.


def _in_memory(node: Node) -> Node:
    return Written((node,), node.shape, node.dtype)


def _without_offsets(index: Node) -> Node:
    """It repeats where the index does. Layers that differ only in an offset then share the search for repeats."""
    for function in ("add", "subtract"):
        for rest, offset in operands(index, function):
            if unspread(offset).size == 1:
                return _without_offsets(rest)
    return index


def _is_repeated_later(index: Node) -> Node:
    (count,) = index.shape
    places = Arange((), (count,), INT64)
    if bounds(count)[1] <= _MOST_COMPARED:
        is_equal = apply("equal", shapes.reshape(index, (count, 1)), index)
        last = reduce("max", where(is_equal, places, -1), (1,))
        return apply("less", places, shapes.reshape(last, (count,)))
    order = ordering.argsort(index, 0, descending=False)
    following = apply("add", places, 1)
    ordered = shapes.take(index, order, 0)
    has_twin = apply("equal", ordered, shapes.take(ordered, following, 0))
    is_repeated = apply("logical_and", has_twin, apply("less", following, count))
    return _written(filled(0, (count,), is_repeated.dtype), 0, order, is_repeated)


def _written(x: Node, axis: int, index: Node, source: Node) -> Node:
    """For slots that differ."""
    root = x.without_reshapes()
    along = shapes.reshape(index, [extent if own == axis else 1 for own, extent in enumerate(source.shape)])

    def apart(node: Node) -> Node:
        """A kernel must not read what it writes."""
        near = in_order([node], lambda own: () if isinstance(own, Stored) else own.inputs)
        return _in_memory(node) if underlying(root) in map(underlying, near) else node

    target = root if isinstance(root, Input | Written) else Written((root,), root.shape, root.dtype, is_target=True)
    copy = IndexCopy((target, shapes.broadcast(apart(along), source.shape), apart(source)), x.shape, x.dtype, axis)
    return _in_memory(copy)


def _may_be_overwritten(node: Node) -> bool:
    """Any other is copied first, and that copy can transpose it too."""
    while isinstance(node, Reshape | Transpose):
        (node,) = node.inputs
    return isinstance(node, Written) or (isinstance(node, Input) and node.writable)


def _written_through_views(x: Node, axis: int, index: Node, source: Node) -> Node:
    """Where the slots are a reshape of a transpose, it writes their runs of neighbouring elements where those lie."""
    if not isinstance(turned := x.without_reshapes(), Transpose) or not _may_be_overwritten(turned):
        return _written(x, axis, index, source)
    (inner,), before, after = turned.inputs, math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    has_runs = turned.axes[-1] == len(turned.axes) - 1 and exact_quotient(after, inner.shape[-1]) is not None
    run, runs = (inner.shape[-1], (*inner.shape[:-1], 1)) if has_runs else (1, inner.shape)
    numbers = shapes.transpose(shapes.reshape(Arange((), (math.prod(runs),), INT64), runs), turned.axes)
    chosen = shapes.take(shapes.reshape(numbers, (before, x.shape[axis], -1)), index := cast(index, INT64), 1)
    exists = apply("logical_and", apply("greater_equal", index, 0), apply("less", index, x.shape[axis]))
    places = shapes.reshape(where(shapes.reshape(exists, (-1, 1)), chosen, -1), (-1,))
    written = _written_through_views(shapes.reshape(inner, (-1, run)), 0, places, shapes.reshape(source, (-1, run)))
    return shapes.reshape(shapes.transpose(shapes.reshape(written, inner.shape), turned.axes), x.shape)


def index_copy(x: Node, axis: int, index: Node, source: Node) -> Node:
    if not index.dtype.is_integer or len(index.shape) > 1:
        raise InputError(
            f"index_copy: index must be integers along one axis, not {index.dtype.name} {text(index.shape)}"
        )
    wanted = (*x.shape[:axis], index.size, *x.shape[axis + 1 :])
    if (source.dtype, source.shape) != (x.dtype, wanted):
        found = f"{source.dtype.name} {text(source.shape)}"
        raise InputError(f"index_copy: source must be {x.dtype.name} {text(wanted)}, not {found}")
    if 0 in (x.size, source.size):
        return x
    if isinstance(x, Transpose):
        inner = index_copy(x.inputs[0], x.axes[axis], index, shapes.transpose(source, shapes.inverse_order(x.axes)))
        return shapes.transpose(inner, x.axes)
    slots = shapes.reshape(index, (index.size,))
    # Only the last of equal slots is written, since several threads share each row of the source.
    if bounds(index.size)[1] > 1 and not isinstance(varying := _without_offsets(slots), Arange):
        slots = where(_in_memory(_is_repeated_later(varying)), -1, cast(slots, INT64))
    return _written_through_views(x, axis, slots, source)
