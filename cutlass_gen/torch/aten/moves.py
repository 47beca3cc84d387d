"""Making tensors, converting them, and moving their elements."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from cutlass_gen import graph as G
from cutlass_gen.core.sizes import Size, bounds, never_negative
from cutlass_gen.graph.nodes import Argsort
from cutlass_gen.graph.value import node_of
from cutlass_gen.torch.aten.table import Out, along, converts, on_axis, refuse, table, typed, with_an_axis

_TO_THE_END = 2**62
_MOST_SCATTERED = 256  # Indices along the axis, since each is compared with every place.


def _filled(out: Out, value: Any) -> G.Value:
    return G.full(out.shape, value, out.dtype)


def _arange(out: Out, start: Any, step: Any) -> G.Value:
    positions = G.arange(out.shape[0])
    return G.add(start, positions if step == 1 else positions * step)


def _span(start: Size | None, end: Size | None, step: int) -> slice:
    return slice(start, None if isinstance(end, int) and end >= _TO_THE_END else end, step)


@converts("cat")
def _concatenate(out: Out, tensors: Sequence[G.Value], dim: int) -> G.Value:
    parts = [typed(own, out.dtype) for own in tensors if own.ndim == len(out.shape)]  # [0] joins with any shape.
    return G.concatenate(parts, dim)


@converts("split_with_sizes")
def _split(out: Out, x: G.Value, sizes: Sequence[Size], dim: int) -> list[G.Value]:
    return G.split(x, [sum(sizes[:count]) for count in range(1, len(sizes))], dim)


@converts("flip")
def _flip(out: Out, x: G.Value, dims: Sequence[int]) -> G.Value:
    for dim in dims if x.ndim else ():
        x = along(x, dim, slice(None, None, -1))
    return x


@converts("repeat")
def _repeat(out: Out, x: G.Value, counts: Sequence[Size]) -> G.Value:
    shape = (*[1] * (len(counts) - x.ndim), *x.shape)
    apart = x.reshape([own for extent in shape for own in (1, extent)])
    return G.broadcast_to(apart, [own for pair in zip(counts, shape, strict=True) for own in pair]).reshape(out.shape)


def padded(x: G.Value, axis: int, before: Size, after: Size, value: Any) -> G.Value:
    """A negative amount cuts."""
    amounts = [(own, 0) if never_negative(own) else (0, -own) for own in (before, after)]
    head, tail = (G.full((*x.shape[:axis], own, *x.shape[axis + 1 :]), value, x.dtype) for own, _ in amounts)
    joined = G.concatenate([head, x, tail], axis)
    return along(joined, axis, slice(amounts[0][1], joined.shape[axis] - amounts[1][1]))


@converts("constant_pad_nd")
def _pad(out: Out, x: G.Value, amounts: Sequence[Size], value: Any) -> G.Value:
    for place in range(len(amounts) // 2):
        x = padded(x, x.ndim - 1 - place, amounts[2 * place], amounts[2 * place + 1], value)
    return x


@converts("slice_scatter")
def _slice_scatter(out: Out, x: G.Value, source: G.Value, dim: int, start: Any, end: Any, step: int) -> G.Value:
    source = typed(source, x.dtype)
    if step == 1:
        head = along(x, dim, slice(start or 0))
        return G.concatenate([head, source, along(x, dim, slice(head.shape[dim] + source.shape[dim], None))], dim)
    places = G.arange(x.shape[dim]) - along(x, dim, slice(start or 0)).shape[dim]
    is_replaced = (places >= 0) & (places % step == 0) & (places // step < source.shape[dim])
    return G.where(on_axis(is_replaced, dim, x.ndim), G.take(source, places // step, dim), x)


@converts("select_scatter")
def _select_scatter(out: Out, x: G.Value, source: G.Value, dim: int, index: Size) -> G.Value:
    return _slice_scatter(out, x, G.expand_dims(source, dim), dim, index, None, 1)


@converts("unfold")
def _unfold(out: Out, x: G.Value, dim: int, size: int, step: int) -> G.Value:
    if not x.ndim:
        return G.broadcast_to(x, out.shape)
    axis = dim % x.ndim
    windows = G.take(x, G.arange(out.shape[axis])[:, None] * step + G.arange(size), axis)
    return windows.transpose(*range(axis + 1), *range(axis + 2, x.ndim + 1), axis + 1)


@converts("diagonal")
def _diagonal(out: Out, x: G.Value, offset: int, dim1: int, dim2: int) -> G.Value:
    others = [axis for axis in range(x.ndim) if axis not in (dim1 % x.ndim, dim2 % x.ndim)]
    flat, width = (
        x.transpose(*others, dim1, dim2).reshape(*out.shape[:-1], x.shape[dim1] * x.shape[dim2]),
        x.shape[dim2],
    )
    return G.take(flat, G.arange(out.shape[-1]) * (width + 1) + (offset if offset > 0 else -offset * width), -1)


@converts("gather")
def _gather(out: Out, x: G.Value, dim: int, index: G.Value, *_: Any) -> G.Value:
    x, index = with_an_axis(x), with_an_axis(index)
    used = x[tuple(slice(None if axis == dim % x.ndim else extent) for axis, extent in enumerate(index.shape))]
    return G.take_along_axis(used, index, dim).reshape(out.shape)


@converts("index.Tensor", "_unsafe_index.Tensor")
def _index(out: Out, x: G.Value, indices: Sequence[G.Value | None]) -> G.Value:
    """As in NumPy, the new axes take the place of indexed neighbours, and otherwise come first."""
    given = {axis: own for axis, own in enumerate(indices) if own is not None}
    refuse(any(own.dtype in ("bool", "uint8") for own in given.values()), "a mask as the index")
    if len(given) == 1:
        return G.take(x, given[min(given)], min(given))
    first = min(given) if max(given) - min(given) + 1 == len(given) else 0
    others = [axis for axis in range(x.ndim) if axis not in given]
    flat: Any = 0
    for axis, index in given.items():
        flat = flat * x.shape[axis] + G.where(index < 0, index + x.shape[axis], index).astype("int64")
    extents = [x.shape[axis] for axis in others]
    merged = [*extents[:first], math.prod(x.shape[axis] for axis in given), *extents[first:]]
    return G.take(x.transpose(*others[:first], *given, *others[first:]).reshape(merged), flat, first)


@converts("index_put")
def _index_put(out: Out, x: G.Value, indices: Sequence[G.Value | None], values: G.Value, adds: bool) -> G.Value:
    (axis, index), *others = ((axis, own) for axis, own in enumerate(indices) if own is not None)
    refuse(others, "indices along several axes")
    if index.dtype == "bool":
        refuse(math.prod(values.shape) != 1, "a mask and more than one value")
        mask, value = index.reshape(*index.shape, *[1] * (x.ndim - axis - index.ndim)), values.reshape(())
        return G.where(mask, x + value if adds else value, x)
    refuse(adds, "accumulate=True")
    before, after, places = x.shape[:axis], x.shape[axis + 1 :], index.reshape(math.prod(index.shape))
    if 0 in places.shape:
        return x
    shape = (*before, *index.shape, *after)
    source = G.broadcast_to(values.reshape(values.shape[-len(shape) :] if shape else ()), shape)
    source = typed(source, x.dtype).reshape(*before, *places.shape, *after)
    if isinstance(node_of(index), Argsort) and index.shape == (x.shape[axis],):  # Every slot is written once.
        return G.take(source, G.argsort(index), axis)
    return G.index_copy(x, axis, G.where(places < 0, places + x.shape[axis], places), source)


def _scatter(out: Out, x: G.Value, dim: int, index: G.Value, source: Any, *, adds: bool = False) -> G.Value:
    """Of equal indices, the last one wins."""
    if 0 in index.shape:
        return x
    x, index = with_an_axis(x), with_an_axis(index)
    axis = dim % x.ndim
    refuse(bounds(index.shape[axis])[1] > _MOST_SCATTERED, f"more than {_MOST_SCATTERED} indices along the axis")

    def rows(own: G.Value, filler: Any) -> G.Value:
        """As [..., 1, indices], with the other axes of x."""
        for other in set(range(x.ndim)) - {axis}:
            own = padded(own, other, 0, x.shape[other] - own.shape[other], filler)
        return own.swapaxes(axis, -1)[..., None, :]

    old, hits = x.swapaxes(axis, -1), rows(index, -1) == G.arange(x.shape[axis])[:, None]
    if not isinstance(source, G.Value):
        return G.where(hits.max(-1), typed(source, x.dtype), old).swapaxes(axis, -1).reshape(out.shape)
    values = rows(with_an_axis(source)[tuple(map(slice, index.shape))], 0)
    if adds:
        new = old + G.where(hits, values, 0).sum(-1)
    else:
        last = G.where(hits, G.arange(index.shape[axis]), -1).max(-1)
        new = G.where(last < 0, old, G.take_along_axis(values[..., 0, :], last, -1))
    return new.swapaxes(axis, -1).reshape(out.shape)


def _triangle(x: G.Value, offset: Size, is_upper: bool) -> G.Value:
    rows, columns = G.arange(x.shape[-2])[:, None] + offset, G.arange(x.shape[-1])
    is_kept = columns >= rows if is_upper else columns <= rows
    return is_kept & x if x.dtype == "bool" else G.where(is_kept, x, 0)


table(
    {
        "full full_like": lambda out, like, value, *_: _filled(out, value),
        "fill.Scalar": lambda out, like, value: _filled(out, value),
        "scalar_tensor": lambda out, value, *_: _filled(out, value),
        "empty.memory_format empty_like empty_strided empty_permuted": lambda out, *_: _filled(out, 0),
        "arange.start_step": lambda out, start, end, step, *_: _arange(out, start, step),
        "alias clone detach lift_fresh_copy _to_copy": lambda out, x, *_: x,
        "copy": lambda out, like, source, *_: G.broadcast_to(source, out.shape),
        "view _unsafe_view unsqueeze squeeze squeeze.dim squeeze.dims": lambda out, x, *_: x.reshape(out.shape),
        "expand": lambda out, x, *_: G.broadcast_to(x, out.shape),
        "permute": lambda out, x, dims: x.transpose(dims) if x.ndim else x,
        "transpose.int": lambda out, x, one, other: x.swapaxes(one, other) if x.ndim else x,
        "t": lambda out, x: x.T if x.ndim else x,
        "slice.Tensor": lambda out, x, dim, *span: along(x, dim, _span(*span)),
        "select.int": lambda out, x, dim, index: along(x, dim, index),
        "embedding": lambda out, weight, indices, *_: G.take(weight, indices, 0),
        "index_select": lambda out, x, dim, index: G.take(x, index, dim if x.ndim else None).reshape(out.shape),
        "scatter.value scatter.src": _scatter,
        "scatter_add": partial(_scatter, adds=True),
        "tril": lambda out, x, offset: _triangle(x, offset, is_upper=False),
        "triu": lambda out, x, offset: _triangle(x, offset, is_upper=True),
    }
)
