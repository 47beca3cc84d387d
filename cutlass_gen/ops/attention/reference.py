"""Attention in NumPy and float64."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cutlass_gen.core.sizes import ceil_div
from cutlass_gen.expression.formula import Formula
from cutlass_gen.expression.syntax import evaluate

Array = NDArray[Any]


def unstack(stacked: Array, heads_and_widths: Sequence[tuple[int, ...]]) -> list[Array]:
    parts = np.split(stacked, np.cumsum([heads * width for heads, width in heads_and_widths])[:-1], axis=-1)
    return [part.reshape(*part.shape[:-1], *shape) for part, shape in zip(parts, heads_and_widths, strict=True)]


@dataclass(frozen=True)
class Batch:
    given: Mapping[str, Array]  # All arguments but q, k and v.
    scale: float
    formula: Formula | None
    causal: str | bool
    window: int | None

    def attend(self, q: Array, k: Array, v: Array) -> tuple[Array, Array]:
        """The axes of each end in tokens and heads, and then the width but for the second result, which is lse."""
        out, lse = np.full((*q.shape[:-1], v.shape[-1]), np.nan), np.full(q.shape[:-1], np.nan)
        for index in range(len(self.given["offsets_q"]) - 1 if "offsets_q" in self.given else len(q)):
            own = self._tokens("offsets_q", index)
            keys, values = self._cached("k", k, index), self._cached("v", v, index)
            out[own], lse[own] = self._attend_one(index, q[own].astype(np.float64), keys, values)
        return out, lse

    def _tokens(self, offsets: str, index: int) -> slice | int:
        return slice(*self.given[offsets][index : index + 2]) if offsets in self.given else index

    def _cached(self, role: str, array: Array, index: int) -> Array:
        """One sequence's keys or values, as [heads, tokens, width]."""
        length: Any = self.given["lengths_kv"][index] if "lengths_kv" in self.given else None
        if "page_table" in self.given:
            pages = self.given["page_table"][index, : ceil_div(length, array.shape[1])]
            tokens = array[pages].reshape(-1, *array.shape[2:])
        else:
            tokens = array[self._tokens("offsets_kv", index)]
        scaled: Array = tokens[:length].astype(np.float64) * self.given.get(f"{role}_scale", 1)
        return scaled.swapaxes(0, 1)

    def _rescored(self, formula: Formula, index: int, values: dict[str, Array]) -> Array:
        values |= {name: self.given[name].astype(np.float64) for name in formula.scalars}
        for operand in formula.operands:
            own = self.given[operand.name].astype(np.float64)
            values[operand.name] = (own[index] if "b" in operand.axes else own).reshape(-1, 1, 1)
        with np.errstate(all="ignore"):
            return np.broadcast_to(evaluate(formula.expression, values), values["score"].shape)

    def _attend_one(self, index: int, q: Array, k: Array, v: Array) -> tuple[Array, Array]:
        (queries, heads, _), (kv_heads, keys, _) = q.shape, k.shape
        q_index = np.arange(queries, dtype=float)[:, None] + (keys - queries) * (self.causal == "bottom_right")
        k_index, group = np.arange(keys, dtype=float), heads // kv_heads
        grouped = q.swapaxes(0, 1).reshape(kv_heads, group * queries, q.shape[-1])
        scores = self.scale * (grouped @ k.mT).reshape(heads, queries, keys)
        if self.formula:
            scores = self._rescored(self.formula, index, {"score": scores, "q_index": q_index, "k_index": k_index})
        if (bias := self.given.get("bias")) is not None:
            scores = scores + bias[min(index, len(bias) - 1), :, :queries, :keys].astype(np.float64)
        age = q_index - k_index
        is_seen = ((age >= 0) | (not self.causal)) & (age < (self.window or np.inf))
        scores = np.where(is_seen, scores, -np.inf)
        sinks = np.broadcast_to(self.given.get("sinks", np.array(-np.inf)), heads).astype(np.float64)[:, None, None]
        top = np.maximum(scores.max(axis=-1, keepdims=True, initial=-np.inf), sinks)
        shift = np.where(np.isneginf(top), 0, top)
        weights = np.exp(scores - shift)
        total = np.maximum(weights.sum(axis=-1, keepdims=True) + np.exp(sinks - shift), 1)
        values = np.where(is_seen.any(axis=0)[:, None], v, 0)  # Pages before a window may have been freed.
        sums = (weights.reshape(kv_heads, group * queries, keys) @ values).reshape(heads, queries, v.shape[-1])
        return (sums / total).swapaxes(0, 1), (top + np.log(total))[..., 0].T
