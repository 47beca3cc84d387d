"""Matrix products and convolutions."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from cutlass_gen import graph as G
from cutlass_gen.core.sizes import Size
from cutlass_gen.torch.aten.moves import padded
from cutlass_gen.torch.aten.table import Out, along, converts, fixed, on_axis, per_axis, refuse

_ALIGNED_CHANNELS = 8


@converts("mm", "bmm", "_int_mm")
def _product(out: Out, a: G.Value, b: G.Value) -> G.Value:
    if a.shape[-1] == 0:
        return G.full(out.shape, 0, out.dtype)
    return (a.astype(out.dtype) * b).reshape(out.shape) if a.shape[-1] == 1 else a @ b


@converts("addmm", "addmv", "baddbmm")
def _product_and_sum(out: Out, addend: G.Value, a: G.Value, b: G.Value, beta: float, alpha: float) -> G.Value:
    product = _product(out, a, b) if alpha == 1 else _product(out, a, b) * alpha
    return product if beta == 0 else product + (addend if beta == 1 else addend * beta)


@converts("_grouped_mm")
@converts("grouped_mm_fallback", library="transformers")  # Its stand-in, where PyTorch traces only bfloat16.
def _grouped_product(out: Out, a: G.Value, b: G.Value, ends: G.Value | None, bias: Any = None, *_: Any) -> G.Value:
    refuse(bias is not None, "a bias")
    if ends is None:
        return _product(out, a, b)
    refuse((a.ndim, b.ndim) != (2, 3), "groups of anything but rows")
    return G.gemm(a, b.mT, offsets=padded(ends.astype("int32"), 0, 1, 0, 0))


def _on_patches(x: G.Value, w: G.Value) -> G.Value:
    """Windows that tile the image. One copy makes them rows, where a convolution of few channels would need two."""
    (batch, channels, height, width), (filters, _, rows, columns) = x.shape, w.shape
    down, across = height // rows, width // columns
    tiles = x[..., : down * rows, : across * columns].reshape(batch, channels, down, rows, across, columns)
    patches = tiles.transpose(0, 2, 4, 1, 3, 5).reshape(batch, down, across, channels * rows * columns)
    return patches @ w.reshape(filters, -1).T


def _channels_last(x: G.Value, w: G.Value, groups: int, **pairs: Any) -> G.Value:
    """From NCHW and OIHW to NHWC."""
    tiles = pairs == {"stride": w.shape[2:], "padding": (0, 0), "dilation": (1, 1)} and math.prod(w.shape[2:]) > 1
    if tiles and groups == 1 and x.shape[1] % _ALIGNED_CHANNELS:
        return _on_patches(x, w)
    return G.conv2d(x.transpose(0, 2, 3, 1), w.transpose(0, 2, 3, 1), groups=groups, **pairs)


def _along_a_range(x: G.Value, w: G.Value, groups: int, length: Size, padding: int, dilation: int) -> G.Value:
    """One axis and a stride of 1, as a product or, with a group for each channel, as elementwise work."""
    rows = padded(x.mT, 1, padding, padding, 0)
    taps = [rows[:, tap * dilation : tap * dilation + length] for tap in range(w.shape[2])]
    if groups == 1:
        return (G.concatenate(taps, 2) @ w.mT.reshape(w.shape[0], -1).T).mT
    return functools.reduce(G.add, (own * w[:, 0, tap] for tap, own in enumerate(taps))).mT


def _for_transposed(x: G.Value, w: G.Value, groups: int, geometry: Sequence[Sequence[int]]) -> tuple[G.Value, G.Value]:
    """An input with zeros between its pixels, and mirrored weights."""
    for axis, (stride, padding, dilation, extra) in enumerate(zip(*geometry, strict=True), 2):
        spaced = padded(G.expand_dims(x, axis + 1), axis + 1, 0, stride - 1, 0)
        margin = dilation * (w.shape[axis] - 1) - padding
        x = spaced.reshape(*x.shape[:axis], x.shape[axis] * stride, *x.shape[axis + 1 :])
        x, w = padded(x, axis, margin, margin + extra - stride + 1, 0), along(w, axis, slice(None, None, -1))
    return x, w.reshape(groups, -1, *w.shape[1:]).swapaxes(1, 2).reshape(groups * w.shape[1], -1, *w.shape[2:])


@converts("convolution")
def _convolution(out: Out, x: G.Value, w: G.Value, bias: G.Value | None, *options: Any) -> G.Value:
    stride, padding, dilation, is_transposed, extra, groups = options
    refuse(x.ndim > 4, "three spatial axes")
    is_simple = x.ndim == 3 and stride[0] == 1 and not is_transposed and (groups == 1 or w.shape[:2] == (groups, 1))
    if is_simple and not isinstance(x.shape[2], int):
        result = _along_a_range(x, w, groups, out.shape[2], padding[0], dilation[0])
        return result if bias is None else result + bias[:, None]
    for extent in x.shape[1:]:
        fixed("every axis but the batch", extent)
    stride, padding, dilation, extra = (per_axis(own, x.ndim - 2) for own in (stride, padding, dilation, extra))
    if is_transposed:
        x, w = _for_transposed(x, w, groups, (stride, padding, dilation, extra))
        stride, padding = [1] * len(stride), [0] * len(padding)
    pairs = {"stride": (1, *stride)[-2:], "padding": (0, *padding)[-2:], "dilation": (1, *dilation)[-2:]}
    if x.ndim == 3:
        result = _channels_last(x[:, :, None], w[:, :, None], groups, **pairs)[:, 0].mT
    else:
        result = _channels_last(x, w, groups, **pairs).transpose(0, 3, 1, 2)
    return result if bias is None else result + on_axis(bias, 1, x.ndim)
