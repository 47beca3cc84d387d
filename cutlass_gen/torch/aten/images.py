"""Pooling and resampling. Each works on one axis at a time, so it keeps whatever layout its input has."""

import functools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cutlass_gen import graph as G
from cutlass_gen.torch.aten.moves import padded
from cutlass_gen.torch.aten.table import Out, along, converts, fixed, is_float, on_axis, per_axis, refuse, wide

_MOST_TAPS = 16  # A longer window is a reduction.
_CUBIC = -0.75


def _spatial(out: Out, x: G.Value, count: int) -> list[tuple[int, int, int]]:
    """Each axis, with its extents before and after."""
    axes = range(x.ndim - count, x.ndim)
    return [(axis, fixed("a spatial axis", x.shape[axis]), fixed("a spatial axis", out.shape[axis])) for axis in axes]


def _over_windows(name: str, x: G.Value, axis: int, count: int, window: Sequence[int], filler: Any) -> G.Value:
    """The sum or the maximum of each of `count` windows."""
    size, stride, padding, dilation = window
    span = (count - 1) * stride + 1
    x = padded(x, axis, padding, span + (size - 1) * dilation - padding - x.shape[axis], filler)
    if size <= _MOST_TAPS:
        taps = (along(x, axis, slice(tap * dilation, tap * dilation + span, stride)) for tap in range(size))
        return functools.reduce(G.add if name == "sum" else G.maximum, taps)
    if dilation == 1 and (size == stride or count == 1):
        windows = x.reshape(*x.shape[:axis], count, size, *x.shape[axis + 1 :])
    else:
        windows = G.take(x, np.arange(count)[:, None] * stride + np.arange(size) * dilation, axis)
    result: G.Value = getattr(G, name)(windows, axis + 1)
    return result


def _max_pool(
    count: int, out: Out, x: G.Value, size: Any, stride: Any, padding: Any, dilation: Any, ceils: bool
) -> Any:
    windows = zip(*(per_axis(own, count) for own in (size, stride or size, padding, dilation)), strict=True)
    lowest = -math.inf if is_float(x.dtype) else int(np.iinfo(x.dtype).min)
    for (axis, _, after), window in zip(_spatial(out, x, count), windows, strict=True):
        x = _over_windows("max", x, axis, after, window, lowest)
    return [x]


def _average_pool(count: int, out: Out, x: G.Value, size: Any, stride: Any, padding: Any, *rest: Any) -> G.Value:
    _, counts_padding, divisor = rest
    refuse(not is_float(x.dtype), "whole numbers")
    windows = zip(*(per_axis(own, count) for own in (size, stride or size, padding, 1)), strict=True)
    total = wide(x)
    for (axis, before, after), (taps, step, margin, _) in zip(_spatial(out, x, count), windows, strict=True):
        total = _over_windows("sum", total, axis, after, (taps, step, margin, 1), 0)
        starts, spare = np.arange(after) * step - margin, margin * counts_padding
        counts = np.minimum(starts + taps, before + spare) - np.maximum(starts, -spare)
        total = total if divisor else total * _factors(1 / counts, axis, x.ndim)
    return total / divisor if divisor else total


def _factors(values: NDArray[Any], axis: int, rank: int) -> Any:
    return float(values[0]) if (values == values[0]).all() else on_axis(G.constant(values), axis, rank)


def _adaptive_pool(name: str, count: int, out: Out, x: G.Value, *_: Any) -> G.Value:
    result, axes = wide(x) if name == "sum" else x, range(x.ndim - count, x.ndim)
    if set(out.shape[-count:]) == {1}:
        return result.mean(axes, keepdims=True) if name == "sum" else result.max(axes, keepdims=True)
    for axis, before, after in _spatial(out, x, count):
        starts, ends = np.arange(after) * before // after, -(np.arange(1, after + 1) * -before // after)
        if before % after == 0:
            result = _over_windows(name, result, axis, after, (before // after, before // after, 0, 1), 0)
        else:
            # A shorter window goes on with zeros from outside the axis, or with its own first element.
            places = starts[:, None] + np.arange((ends - starts).max())
            places = np.where(places < ends[:, None], places, before if name == "sum" else starts[:, None])
            result = getattr(G, name)(G.take(result, places, axis), axis + 1)
        result = result * _factors(1 / (ends - starts), axis, x.ndim) if name == "sum" else result
    return result


def _step(before: int, after: int, scale: float | None, aligns_corners: bool = False) -> np.float32:
    """Of the input, for one of the output. PyTorch finds positions in float32."""
    if aligns_corners:
        return np.float32(before - 1) / np.float32(max(1, after - 1)) * (after > 1)
    return np.float32(1 / scale) if scale else np.float32(before) / np.float32(after)


def _nearest(offset: float, out: Out, x: G.Value, scales: Sequence[float | None]) -> G.Value:
    for (axis, before, after), scale in zip(_spatial(out, x, len(scales)), scales, strict=True):
        ignores_scale = len(scales) == 2 and not offset and after in (before, 2 * before)  # As in PyTorch.
        step = _step(before, after, None if ignores_scale else scale)
        positions = (np.arange(after, dtype=np.float32) + np.float32(offset)) * step
        x = G.take(x, np.minimum(positions.astype(np.int64), before - 1), axis)
    return x


def _linear_weight(distance: NDArray[Any]) -> Any:
    return 1 - distance


def _cubic_weight(distance: NDArray[Any]) -> Any:
    near, far = ((_CUBIC + 2) * distance - _CUBIC - 3) * distance**2 + 1, ((distance - 5) * distance + 8) * distance - 4
    return np.where(distance <= 1, near, far * _CUBIC)


def _interpolated(taps: int, out: Out, x: G.Value, aligns_corners: bool, scales: Sequence[float | None]) -> G.Value:
    refuse(not is_float(x.dtype), "whole numbers")
    weight, result = _linear_weight if taps == 2 else _cubic_weight, wide(x)
    for (axis, before, after), scale in zip(_spatial(out, x, len(scales)), scales, strict=True):
        if before == after and taps == 2:
            continue
        centre = np.float32(0 if aligns_corners else 0.5)
        positions = (np.arange(after, dtype=np.float32) + centre) * _step(before, after, scale, aligns_corners) - centre
        positions = np.maximum(positions, 0) if taps == 2 else positions
        places = (np.floor(positions) + tap for tap in range(1 - taps // 2, 1 + taps // 2))
        terms = [
            G.take(result, own.astype(np.int64).clip(0, before - 1), axis)
            * _factors(weight(abs(own - positions)), axis, x.ndim)
            for own in places
        ]
        result = functools.reduce(G.add, terms)
    return result


def _register_upsampling(name: str, count: int, function: Callable[..., G.Value]) -> None:
    """After the size come any flag, then a scale for each axis, or a list of those."""
    converts(name)(lambda out, x, _, *rest: function(out, x, *rest[:-count], rest[-count:]))
    converts(f"{name}.vec")(lambda out, x, _, *rest: function(out, x, *rest[:-1], rest[-1] or [None] * count))


def _edge_pad(mode: Any, out: Out, x: G.Value, amounts: Sequence[int]) -> G.Value:
    for place, (axis, before, after) in enumerate(reversed(_spatial(out, x, len(amounts) // 2))):
        head, tail = (fixed("the padding", own) for own in amounts[2 * place : 2 * place + 2])
        places = np.pad(np.arange(before), (max(0, head), max(0, tail)), mode)
        x = G.take(x, places[max(0, -head) :][:after], axis)
    return x


for _count, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    _register_upsampling(f"upsample_nearest{_count}d", _count, partial(_nearest, 0))
    _register_upsampling(f"_upsample_nearest_exact{_count}d", _count, partial(_nearest, 0.5))
    _register_upsampling(f"upsample_{_linear}{_count}d", _count, partial(_interpolated, 2))
    converts(f"reflection_pad{_count}d")(partial(_edge_pad, "reflect"))
    converts(f"replication_pad{_count}d")(partial(_edge_pad, "edge"))
_register_upsampling("upsample_bicubic2d", 2, partial(_interpolated, 4))
for _count in (2, 3):
    converts(f"max_pool{_count}d_with_indices")(partial(_max_pool, _count))
    converts(f"avg_pool{_count}d")(partial(_average_pool, _count))
    converts(f"_adaptive_avg_pool{_count}d")(partial(_adaptive_pool, "sum", _count))
    converts(f"adaptive_max_pool{_count}d")(partial(lambda *own: [_adaptive_pool("max", *own)], _count))
