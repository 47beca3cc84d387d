"""Attention in NumPy and float64, one sequence at a time."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from cutlass_gen.ops.attention.description import Attention


def _by_token_and_head(op: "Attention", arguments: Mapping[str, Any]) -> list[NDArray[Any]]:
    inputs = [np.asarray(arguments[name]).astype(np.float64) for name in op.main_inputs]
    if op.layout == "bhsd":
        return [array.swapaxes(1, 2) for array in inputs]
    if op.is_stacked:
        heads = (op.heads, op.sizes["kv_heads"], op.sizes["kv_heads"])
        widths = (op.head_dim, op.head_dim, op.sizes["head_dim_v"])
        parts = np.split(inputs[0], np.cumsum(np.multiply(heads, widths))[:2], axis=-1)
        return [part.reshape(*part.shape[:-1], *shape) for part, *shape in zip(parts, heads, widths, strict=True)]
    return inputs


def _allowed(op: "Attention", queries: int, keys: int) -> NDArray[np.bool_]:
    allowed = np.ones((queries, keys), bool)
    diagonal = keys - queries if op.causal == "bottom_right" else 0
    if op.causal:
        allowed = np.tril(allowed, diagonal)
    return np.triu(allowed, diagonal - op.window + 1) if op.window else allowed


def attend(op: "Attention", arguments: Mapping[str, Any]) -> NDArray[Any]:
    """Packed tokens that belong to no sequence are NaN, since kernels do not write them."""
    all_q, all_k, all_v = _by_token_and_head(op, arguments)
    out = np.full((*all_q.shape[:-1], all_v.shape[-1]), np.nan)
    for index in range(op.batch):
        own_q, own_kv = (
            slice(*arguments[name][index : index + 2]) if op.varlen else index for name in ("offsets_q", "offsets_kv")
        )
        length = arguments["lengths_kv"][index] if op.kv_lengths else None
        q = all_q[own_q].swapaxes(0, 1)
        k, v = (array[own_kv][:length].swapaxes(0, 1).repeat(op.group, axis=0) for array in (all_k, all_v))
        queries, keys = q.shape[1], k.shape[1]
        scores = op.softmax_scale * (q @ k.mT)
        if op.bias:
            scores += np.asarray(arguments["bias"][index if "b" in op.bias else 0, :, :queries, :keys], np.float64)
        scores = np.where(_allowed(op, queries, keys), scores, -np.inf)
        top = scores.max(axis=-1, keepdims=True, initial=-np.inf)
        weights = np.exp(scores - np.where(np.isneginf(top), 0, top))
        out[own_q] = (weights @ v / np.maximum(weights.sum(axis=-1, keepdims=True), 1)).swapaxes(0, 1)
    return out.swapaxes(1, 2) if op.layout == "bhsd" else out
