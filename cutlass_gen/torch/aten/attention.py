"""`scaled_dot_product_attention`, kept whole, and the operators to which PyTorch dispatches it."""

import contextlib
import math
from typing import Any

from cutlass_gen import graph as G
from cutlass_gen.core.errors import InputError
from cutlass_gen.graph import shapes
from cutlass_gen.graph.passes.rules import scaled
from cutlass_gen.graph.passes.spelled_attention import without_repeated_heads
from cutlass_gen.graph.value import derived, node_of
from cutlass_gen.graph.views import viewed
from cutlass_gen.torch.aten.table import Out, fixed, refuse, table, typed, wide


def _unscaled(x: G.Value) -> tuple[G.Value, float]:
    """Scaling q or k would keep its product from being merged with the others."""
    inner, same_view = viewed(node_of(x))
    plain, factor = scaled(inner) or (inner, 1.0)
    return derived(same_view(plain), x), factor


def _fused(out: Out, q: G.Value, k: G.Value, v: G.Value, bias: G.Value | None, causal: Any, scale: float) -> G.Value:
    leading = out.shape[:-2] if len(out.shape) > 2 and isinstance(out.shape[-3], int) else (*out.shape[:-2], 1)

    def by_head(x: G.Value, heads: int, *last: Any) -> G.Value:
        x = x if leading == out.shape[:-2] else G.expand_dims(x, -3)
        return G.broadcast_to(x, (*leading[:-1], heads, *last)).reshape(math.prod(leading[:-1]), heads, *last)

    (q, of_q), (k, of_k), scores = _unscaled(q), _unscaled(k), (q.shape[-2], k.shape[-2])
    kv_heads = max(own.shape[-3] if own.ndim > 2 else 1 for own in (k, v)) if leading == out.shape[:-2] else 1
    cache = without_repeated_heads(*(node_of(by_head(own, kv_heads, *own.shape[-2:]).swapaxes(1, 2)) for own in (k, v)))
    result: G.Value = G.attention(
        by_head(q, leading[-1], *q.shape[-2:]),
        *(derived(shapes.swap_axes(own, 1, 2), k, v) for own in cache),
        bias=None if bias is None else by_head(G.broadcast_to(bias, (*out.shape[:-2], *scores)), leading[-1], *scores),
        scale=scale * of_q * of_k,
        causal=causal,
        layout="bhsd",
    )
    return result.reshape(out.shape)


def _spelled(q: G.Value, k: G.Value, v: G.Value, bias: G.Value | None, causal: Any, scale: float) -> G.Value:
    """For what the operation does not take, such as very wide heads."""
    refuse(q.ndim > 2 and k.ndim > 2 and k.shape[-3] not in (1, q.shape[-3]), "grouped heads of these sizes")
    scores = wide(q @ k.mT) * scale + (0 if bias is None else bias)
    if causal:
        last = G.arange(q.shape[-2])[:, None] + (k.shape[-2] - q.shape[-2] if causal == "bottom_right" else 0)
        scores = G.where(G.arange(k.shape[-2]) <= last, scores, -math.inf)
    sees_nothing = scores.max(-1, keepdims=True) == -math.inf
    return typed(G.where(sees_nothing, 0, G.softmax(scores)), v.dtype) @ v


def _attention(out: Out, qkv: Any, mask: G.Value | None, dropout: float, causal: Any, scale: float | None) -> G.Value:
    refuse(dropout, "dropout; call eval() on the model")
    q, k, v = qkv
    scale = fixed("the width of a head", q.shape[-1]) ** -0.5 if scale is None else scale
    if mask is not None:
        mask = G.where(mask, G.full((), 0, q.dtype), -math.inf) if mask.dtype == "bool" else typed(mask, q.dtype)
    with contextlib.suppress(InputError):
        return _fused(out, q, k, v, mask, causal, scale)
    return _spelled(q, k, v, mask, causal, scale)


def _whole(out: Out, q: Any, k: Any, v: Any, mask: Any, dropout: float, is_causal: bool, scale: Any, *_: Any) -> Any:
    return _attention(out, (q, k, v), mask, dropout, is_causal and "top_left", scale)


def _flash(out: Out, q: Any, k: Any, v: Any, dropout: float, is_causal: bool, _: bool, scale: Any) -> Any:
    return [_attention(out, (q, k, v), None, dropout, is_causal and "bottom_right", scale)]


def _flash_for_cpu(out: Out, q: Any, k: Any, v: Any, dropout: float, is_causal: bool, mask: Any, scale: Any) -> Any:
    return [_whole(out, q, k, v, mask, dropout, is_causal, scale)]


def _with_bias(
    out: Out, q: Any, k: Any, v: Any, mask: Any, _: bool, dropout: float, is_causal: bool, *rest: Any
) -> Any:
    return [_whole(out, q, k, v, mask, dropout, is_causal, rest[-1])]


table(
    {
        "scaled_dot_product_attention": _whole,
        "_scaled_dot_product_flash_attention": _flash,
        "_scaled_dot_product_flash_attention_for_cpu": _flash_for_cpu,
        "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention": _with_bias,
    }
)
