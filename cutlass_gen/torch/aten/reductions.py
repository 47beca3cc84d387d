"""Sums, extremes, order, softmax and the normalisations."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from cutlass_gen import graph as G
from cutlass_gen.torch.aten.table import Out, converts, is_float, on_axis, refuse, table, typed, wide, with_an_axis


def _reduced(name: str, out: Out, x: G.Value, dims: Any = None, *_: Any) -> G.Value:
    """No dims are all of them."""
    axes = None if dims in (None, [], ()) or not x.ndim else dims
    result: G.Value = getattr(G, name)(x, axes, keepdims=True)
    return result.reshape(out.shape)


def _total(name: str, out: Out, x: G.Value, dims: Any = None, *_: Any) -> G.Value:
    return _reduced(name, out, wide(x) if is_float(out.dtype) else x.astype(out.dtype), dims)


def _any(out: Out, x: G.Value, dims: Any = None, *_: Any) -> G.Value:
    if dims == []:  # Unlike the others, it takes that literally.
        return x.astype("bool")
    return _reduced("max", out, x.astype("bool"), dims) if 0 not in x.shape else G.full(out.shape, False)


def _reversed(x: G.Value) -> G.Value:
    return -x if is_float(x.dtype) else ~x


def _extreme(name: str, out: Out, x: G.Value, dim: int, *_: Any) -> tuple[G.Value, G.Value]:
    return _reduced(name, out, x, dim), _reduced("argmax", out, x if name == "max" else _reversed(x), dim)


@converts("var_mean.correction")
def _variance_and_mean(out: Out, x: G.Value, dims: Any, correction: Any, *_: Any) -> tuple[G.Value, G.Value]:
    axes = dims if dims and x.ndim else range(x.ndim)
    mean, count = wide(x).mean(axes, keepdims=True), math.prod(x.shape[axis] for axis in axes)
    freedom = G.maximum(G.full((), count, "float32") - (1 if correction is None else correction), 0)
    return (((x - mean) ** 2).sum(axes) / freedom).reshape(out.shape), mean.reshape(out.shape)


@converts("linalg_vector_norm")
def _norm(out: Out, x: G.Value, order: float, dims: Any, *_: Any) -> G.Value:
    sizes = abs(wide(x))
    if order == 0 or math.isinf(order):
        return _reduced({0: "sum", math.inf: "max"}.get(order, "min"), out, sizes if order else sizes != 0, dims)
    total = _reduced("sum", out, sizes**order, dims)
    return G.sqrt(total) if order == 2 else total ** (1 / order)


@converts("_softmax")
def _softmax(out: Out, x: G.Value, dim: int, *_: Any) -> G.Value:
    return G.softmax(with_an_axis(x).astype(out.dtype), dim).reshape(out.shape)


@converts("_log_softmax")
def _log_softmax(out: Out, x: G.Value, dim: int, *_: Any) -> G.Value:
    scores = wide(with_an_axis(x))
    shifted = scores - scores.max(dim, keepdims=True)
    return (shifted - G.log(G.exp(shifted).sum(dim, keepdims=True))).reshape(out.shape)


@converts("topk")
def _topk(out: Out, x: G.Value, k: int, dim: int, largest: bool, *_: Any) -> list[G.Value]:
    return [own.reshape(out.shape) for own in G.topk(with_an_axis(x), k, dim, largest)]


def _sort(out: Out, x: G.Value, dim: int, descending: bool) -> list[G.Value]:
    order = G.argsort(with_an_axis(x), dim, descending=descending)
    return [own.reshape(out.shape) for own in (G.take_along_axis(with_an_axis(x), order, dim), order)]


@converts("histc")
def _histogram(out: Out, x: G.Value, bins: int, low: Any, high: Any) -> G.Value:
    if 0 in x.shape:
        return G.full(out.shape, 0)
    values = wide(x).reshape(-1)
    if low == high:
        low, high = values.min(), values.max()
        low, high = low - (low == high), high + (low == high)
    places = G.minimum(((values - low) * bins / (high - low)).astype("int32"), bins - 1)
    return G.sum((places == G.arange(bins)[:, None]) & (values >= low) & (values <= high), 1)


def _standardised(x: G.Value, axes: Sequence[int], eps: float, centre: bool = True) -> list[G.Value]:
    """In float32. Also the mean, and the inverse of the deviation."""
    mean = wide(x).mean(axes, keepdims=True)
    centred = wide(x) - mean if centre else wide(x)
    inverse = G.rsqrt((centred * centred).mean(axes, keepdims=True) + eps)
    return [centred * inverse, mean, inverse]


def _affine(x: G.Value, weight: G.Value | None, bias: G.Value | None) -> G.Value:
    scaled = x if weight is None else x * weight
    return scaled if bias is None else scaled + bias


def _by_channel(x: G.Value, *vectors: G.Value | None) -> list[G.Value | None]:
    return [None if own is None else on_axis(own, 1, x.ndim) for own in vectors]


@converts("native_layer_norm")
def _layer_norm(out: Out, x: G.Value, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> list[G.Value]:
    result, *statistics = _standardised(x, range(x.ndim - len(shape), x.ndim), eps)
    return [_affine(result, weight, bias), *statistics]


@converts("_fused_rms_norm")
def _rms_norm(out: Out, x: G.Value, shape: Sequence[int], weight: Any, eps: float | None) -> list[G.Value]:
    result, _, inverse = _standardised(
        x, range(x.ndim - len(shape), x.ndim), 2**-23 if eps is None else eps, centre=False
    )
    return [_affine(result, weight, None), inverse]


@converts("native_group_norm")
def _group_norm(out: Out, x: G.Value, weight: Any, bias: Any, *sizes: Any) -> list[G.Value]:
    batch, channels, pixels, groups, eps = sizes
    result, *statistics = _standardised(x.reshape(batch, groups, channels // groups, pixels), (2, 3), eps)
    return [_affine(result.reshape(x.shape), *_by_channel(x, weight, bias)), *(own[..., 0, 0] for own in statistics)]


@converts("_native_batch_norm_legit_no_training")
def _batch_norm(out: Out, x: G.Value, weight: Any, bias: Any, mean: G.Value, variance: G.Value, *rest: float) -> Any:
    """Two vectors in float32, which are folded and then join an epilogue."""
    scale = _affine(G.rsqrt(wide(variance) + rest[-1]), weight, None)
    return [_affine(x, *_by_channel(x, scale, _affine(-wide(mean), scale, bias)))]


@converts("native_batch_norm", "cudnn_batch_norm")
def _any_batch_norm(out: Out, x: G.Value, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Any:
    is_training, _, eps = rest
    if not is_training:
        return _batch_norm(out, x, weight, bias, mean, variance, eps)
    refuse(mean is not None, "running statistics to update; call eval() on the model")
    return [_affine(_standardised(x, (0, *range(2, x.ndim)), eps)[0], *_by_channel(x, weight, bias))]


table(
    {
        "sum.dim_IntList": partial(_total, "sum"),
        "sum": lambda out, x, *_: _total("sum", out, x),
        "mean.dim": partial(_total, "mean"),
        "mean": lambda out, x, *_: _total("mean", out, x),
        "amax max": partial(_reduced, "max"),
        "amin min": partial(_reduced, "min"),
        "max.dim": partial(_extreme, "max"),
        "min.dim": partial(_extreme, "min"),
        "argmax": partial(_reduced, "argmax"),
        "argmin": lambda out, x, *rest: _reduced("argmax", out, _reversed(x), *rest),
        "any any.dim any.dims": _any,
        "var.correction": lambda *arguments: _variance_and_mean(*arguments)[0],
        "cumsum": lambda out, x, dim, *_: with_an_axis(typed(x, out.dtype)).cumsum(dim).reshape(out.shape),
        "sort": _sort,
        "sort.stable": lambda out, x, stable, *rest: _sort(out, x, *rest),
        "_native_batch_norm_legit.no_stats": lambda out, x, weight, bias, *rest: _any_batch_norm(
            out, x, weight, bias, None, None, *rest
        ),
    }
)
