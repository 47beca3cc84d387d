"""Attention over one sequence, in NumPy and float64."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def unstack(stacked: Array, heads_and_widths: Sequence[tuple[int, ...]]) -> list[Array]:
    parts = np.split(stacked, np.cumsum([heads * width for heads, width in heads_and_widths])[:-1], axis=-1)
    return [part.reshape(*part.shape[:-1], *shape) for part, shape in zip(parts, heads_and_widths, strict=True)]


def attend(q: Array, k: Array, v: Array, bias: Any, scale: float, causal: str | bool, window: int | None) -> Array:
    """q, k, v and the result are [tokens, heads, width]."""
    queries, keys, group = len(q), len(k), q.shape[1] // k.shape[1]
    k, v = (array.swapaxes(0, 1).repeat(group, axis=0) for array in (k, v))
    scores = scale * (q.swapaxes(0, 1) @ k.mT)
    if bias is not None:
        scores += np.asarray(bias[:, :queries, :keys], np.float64)
    allowed, diagonal = np.ones((queries, keys), bool), keys - queries if causal == "bottom_right" else 0
    if causal:
        allowed = np.tril(allowed, diagonal)
    if window:
        allowed = np.triu(allowed, diagonal - window + 1)
    scores = np.where(allowed, scores, -np.inf)
    top = scores.max(axis=-1, keepdims=True, initial=-np.inf)
    weights = np.exp(scores - np.where(np.isneginf(top), 0, top))
    result: Array = weights @ v / np.maximum(weights.sum(axis=-1, keepdims=True), 1)
    return result.swapaxes(0, 1)
