"""Finds the causal masks, windows and masks that hide nothing within attention's bias."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cutlass_gen.core.sizes import Size, bounds, never_negative
from cutlass_gen.core.tensor import FLOAT16, FLOAT32, INT32, INT64
from cutlass_gen.graph import arithmetic
from cutlass_gen.graph.access import strided
from cutlass_gen.graph.known import KnownValues
from cutlass_gen.graph.nodes import Apply, Arange, Attend, Cast, Node, Number
from cutlass_gen.graph.passes.rules import number_in
from cutlass_gen.graph.views import spread, unspread, viewed

EXACT_IN_FLOAT32 = 2**24
_MOST_DEPTH = 12
_LOWEST = {True: -6e4, False: -1e30}  # What hides a key, by whether the type is float16.
# As `sign * (left - right) <= limit`.
_COMPARISONS = {"less_equal": (1, 0), "less": (1, -1), "greater_equal": (-1, 0), "greater": (-1, -1)}


class _Band(NamedTuple):
    """The keys that a query sees, as limits on `key - query`."""

    lowest: Size | None = None
    highest: Size | None = None


class _Condition(NamedTuple):
    node: Node
    is_negated: bool
    fill: float  # For the scores where it does not hold.


def _opened(node: Node) -> tuple[str | None, list[Node]]:
    """The function that it applies, behind any views and conversions, and the inputs in the same view."""
    inner, same_view = viewed(node)
    if isinstance(inner, Cast) and inner.dtype.is_float and inner.inputs[0].dtype.is_float:
        return _opened(same_view(inner.inputs[0]))
    return (inner.function.name, list(map(same_view, inner.inputs))) if isinstance(inner, Apply) else (None, [])


def _linear(node: Node, depth: int = _MOST_DEPTH) -> tuple[Size, Size, Size] | None:
    """A whole number as its factors of the query's and the key's positions, and a constant."""
    (name, inputs), (inner, same_view) = _opened(node), viewed(node)
    if node.dtype not in (INT32, INT64, FLOAT32) or not depth:
        return None
    if isinstance(inner, Number):
        if not isinstance(number := inner.value, float):
            return 0, 0, number
        return (0, 0, int(number)) if number.is_integer() and abs(number) < EXACT_IN_FLOAT32 else None
    if isinstance(inner, Arange):
        *others, along_q, along_k = (found := strided(node, node.shape)).strides
        return (along_q, along_k, found.offset) if set(others) <= {0} and None not in (along_q, along_k) else None
    if isinstance(inner, Cast) and inner.inputs[0].dtype.is_integer:
        whole = _linear(same_view(inner.inputs[0]), depth - 1)
        return whole if whole and max(map(abs, bounds(whole[2]))) < EXACT_IN_FLOAT32 else None
    if not isinstance(inner, Apply) or name not in ("add", "subtract", "multiply"):
        return None
    if not (left := _linear(inputs[0], depth - 1)) or not (right := _linear(inputs[1], depth - 1)):
        return None
    if name == "multiply":
        return left if right == (0, 0, 1) else right if left == (0, 0, 1) else None
    sign = 1 if name == "add" else -1
    return left[0] + sign * right[0], left[1] + sign * right[1], left[2] + sign * right[2]


def _compared_positions(condition: _Condition) -> _Band | None:
    name, inputs = _opened(condition.node)
    if name not in _COMPARISONS or not (left := _linear(inputs[0])) or not (right := _linear(inputs[1])):
        return None
    sign, limit = _COMPARISONS[name]
    sign, limit = (-sign, -limit - 1) if condition.is_negated else (sign, limit)
    along_q, along_k, constant = (sign * (one - other) for one, other in zip(left, right, strict=True))
    along_q = -along_k if condition.node.shape[-2] == 1 else along_q  # The only query's position is 0.
    if (along_q, along_k) == (-1, 1):
        return _Band(highest=limit - constant)
    return _Band(lowest=constant - limit) if (along_q, along_k) == (1, -1) else None


def _known_band(condition: _Condition, known: KnownValues) -> _Band | None:
    """Such as a constant triangle."""
    node = unspread(condition.node)
    if set(node.shape[:-2]) - {1} or node.shape[-2:] != condition.node.shape[-2:] or (values := known.of(node)) is None:
        return None
    is_seen = values.reshape(values.shape[-2:]) != condition.is_negated
    distances = np.arange(is_seen.shape[1]) - np.arange(len(is_seen))[:, None]
    if not is_seen.any():
        return None
    lowest, highest = int(distances[is_seen].min()), int(distances[is_seen].max())
    return _Band(lowest, highest) if np.array_equal(is_seen, (lowest <= distances) & (distances <= highest)) else None


def _factors(condition: _Condition, depth: int = _MOST_DEPTH) -> Iterator[_Condition]:
    name, inputs = _opened(condition.node)
    if depth and name in ("logical_not", "logical_or" if condition.is_negated else "logical_and"):
        for each in inputs:
            is_negated = condition.is_negated != (name == "logical_not")
            yield from _factors(_Condition(each, is_negated, condition.fill), depth - 1)
    else:
        yield condition


def _parts(bias: Node, lowest: float, depth: int = _MOST_DEPTH) -> tuple[list[Node], list[_Condition]]:
    """Its terms, and the conditions under which a key is seen."""
    name, inputs = _opened(bias)
    if depth and name == "add":
        (terms, conditions), (more_terms, more) = (_parts(each, lowest, depth // 2) for each in inputs)
        return (terms + more_terms, conditions + more) if conditions or more else ([bias], [])
    for is_negated, (kept, hidden) in enumerate((inputs[1:], inputs[:0:-1])) if depth and name == "where" else ():
        if (fill := number_in(hidden)) is not None and fill <= lowest:
            terms, conditions = _parts(kept, lowest, depth - 1)
            return terms, [*conditions, *_factors(_Condition(inputs[0], bool(is_negated), fill))]
    return [bias] * (number_in(viewed(bias)[0]) != 0), []


def _joined(terms: Sequence[Node], conditions: Sequence[_Condition], like: Node) -> Node:
    add = functools.partial(arithmetic.apply, "add")
    bias = functools.reduce(add, map(unspread, terms)) if terms else arithmetic.filled(0, (), like.dtype)
    for node, is_negated, fill in conditions:
        bias = arithmetic.where(unspread(node), *((fill, bias) if is_negated else (bias, fill)))
    return spread(arithmetic.cast(bias, like.dtype), like.shape)


class Mask(NamedTuple):
    causal: str | bool
    window: int | None
    bias: Node | None  # What is left.


def mask_in(bias: Node, known: KnownValues) -> Mask | None:
    """For a bias with the shape of the scores."""
    terms, conditions = _parts(bias, _LOWEST[bias.dtype == FLOAT16])
    (queries, keys), rest = bias.shape[-2:], []
    lows, highs = set[Size](), set[Size]()
    for condition in conditions:
        if band := _compared_positions(condition) or _known_band(condition, known):
            if band.lowest is not None and not never_negative(1 - queries - band.lowest):
                lows.add(band.lowest)
            if band.highest is not None and not never_negative(band.highest - keys + 1):
                highs.add(band.highest)
        else:
            rest.append(condition)
    if (terms or rest) and len(rest) == len(conditions):
        return None
    # With one query, a causal mask from the bottom right hides nothing.
    highest = highs.pop() if highs else keys - 1 if queries == 1 and lows else None
    causal = highest is not None and {keys - queries: "bottom_right", 0: "top_left"}.get(highest)
    window = highest - lows.pop() + 1 if causal and lows else None
    if causal is None or lows or highs or not (window is None or (isinstance(window, int) and window > 0)):
        return None
    # Where a finite number hides all of a query's keys, it sees them all.
    may_see_none = terms or rest or not never_negative(keys - queries)
    if causal and may_see_none and any(math.isfinite(own.fill) for own in conditions):
        return None
    return Mask(causal, window, _joined(terms, rest, bias) if terms or rest else None)


def recognising_masks() -> Callable[[Node], Node]:
    known = KnownValues()

    def rule(node: Node) -> Node:
        if not isinstance(node, Attend) or "bias" not in node.others or node.longest or "lengths_kv" in node.others:
            return node
        place = 3 + node.others.index("bias")
        if not (mask := mask_in(node.inputs[place], known)) or (mask.causal and node.causal):
            return node
        if mask.causal == "bottom_right" and "q_index" in (node.score or ""):  # That would count from elsewhere.
            return node
        inputs = (*node.inputs[:place], *filter(None, [mask.bias]), *node.inputs[place + 1 :])
        others = tuple(name for name in node.others if name != "bias" or mask.bias)
        found = dataclasses.replace(node, inputs=inputs, others=others)
        return dataclasses.replace(found, causal=mask.causal, window=mask.window) if mask.causal else found

    return rule
