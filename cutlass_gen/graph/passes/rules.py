"""Rewrites that look at one node and what it is made of."""

import itertools
import math
from collections.abc import Callable

import numpy as np
from numpy.polynomial import Polynomial

from cutlass_gen.core.sizes import bounds
from cutlass_gen.core.tensor import FLOAT32, INT64
from cutlass_gen.graph import arithmetic, shapes
from cutlass_gen.graph.access import rows_and_columns
from cutlass_gen.graph.nodes import (
    Apply,
    Arange,
    ExternalCall,
    Input,
    Node,
    Number,
    Reduce,
    Reshape,
    Softmax,
    Transpose,
)

PLAIN_REDUCTIONS = {"sum": "add", "max": "max", "min": "min"}  # With the functions that they repeat.
_MOST_FACTORS = 8
_GELU_CUBIC = math.sqrt(2 / math.pi) * np.array([0, 1, 0, 0.044715])
# One block takes a whole row, so a few rows this long would leave the GPU idle.
_FEW_ROWS, _LONG_ROW = 64, 2**18
_LONG_SEARCH = 2**15  # argmax takes many more instructions for an element.


def merging_equals() -> Callable[[Node], Node]:
    known: dict[object, Node] = {}
    return lambda node: (
        node if isinstance(node, ExternalCall | Input) else known.setdefault((node.key, node.inputs), node)
    )


def number_in(node: Node) -> float | None:
    return node.value if isinstance(node, Number) and isinstance(node.value, float) else None


def operands(node: Node, function: str) -> list[tuple[Node, ...]]:
    """If it applies the function: its inputs, in each order that means the same."""
    if not (isinstance(node, Apply) and node.function.name == function):
        return []
    return [node.inputs, node.inputs[::-1]] if function in ("add", "multiply") else [node.inputs]


def scaled(node: Node) -> tuple[Node, float] | None:
    """If it is another node times a number, or over one."""
    for function in ("multiply", "divide"):
        for other, factor in operands(node, function):
            if (number := number_in(factor)) and math.isfinite(number):
                return other, number if function == "multiply" else 1 / number
    return None


def _factors(node: Node, whole: Node | None = None) -> tuple[list[Node], float]:
    """What a product is made of, without looking into `whole`."""
    factors, number, waiting = [], 1.0, [node]
    for _ in range(_MOST_FACTORS):
        if not waiting:
            break
        if (next_one := waiting.pop()) is not whole and (found := scaled(next_one)):
            waiting.append(found[0])
            number *= found[1]
        elif next_one is not whole and operands(next_one, "multiply"):
            waiting += next_one.inputs
        else:
            factors.append(next_one)
    return factors + waiting, number


def _normal_distribution(node: Node) -> tuple[Node, float] | None:
    """If it is c * (1 + erf(x / sqrt(2))): x, and 2c."""
    tolerance = 1e-5 if node.dtype == FLOAT32 else 1e-3  # A narrow type's constants have few digits.
    for term, constant in operands(node, "add"):
        erf, weight = scaled(term) or (term, 1.0)
        if number_in(constant) == weight and operands(erf, "erf") and (argument := scaled(erf.inputs[0])):
            return (argument[0], 2 * weight) if math.isclose(argument[1], 0.5**0.5, rel_tol=tolerance) else None
    return None


def recognise_gelu(node: Node) -> Node:
    for factor in _factors(node)[0]:
        if found := _normal_distribution(factor):
            x, weight = found
            factors, number = _factors(node, whole=x)
            if len(factors) == 2 and set(factors) == {x, factor} and number * weight == 1:
                return arithmetic.apply("gelu", x)
    return node


def _polynomial(node: Node, x: Node, depth: int = _MOST_FACTORS) -> Polynomial | None:
    if node is x:
        return Polynomial([0, 1])
    if (number := number_in(node)) is not None:
        return Polynomial([number])
    if not (depth and (operands(node, "add") or operands(node, "multiply"))):
        return None
    left, right = (_polynomial(each, x, depth - 1) for each in node.inputs)
    return None if left is None or right is None else left + right if operands(node, "add") else left * right


def recognise_tanh_gelu(node: Node) -> Node:
    """x / 2 * (1 + tanh(u)), with any spelling of the cubic u."""
    for factor, (term, one) in ((own, pair) for own in _factors(node)[0] for pair in operands(own, "add")):
        near = list(term.inputs) if number_in(one) == 1 and operands(term, "tanh") else []
        for x in itertools.islice(near, 2 * _MOST_FACTORS):  # It grows meanwhile.
            near += x.inputs
            factors, number = _factors(node, whole=x)
            cubic = _polynomial(near[0], x) if (len(factors), {*factors}, number) == (2, {x, factor}, 0.5) else None
            if cubic and len(cubic.coef) == len(_GELU_CUBIC) and np.allclose(cubic.coef, _GELU_CUBIC, 1e-5, 0):
                return arithmetic.apply("gelu_tanh", x)
    return node


def merge_views(node: Node) -> Node:
    """Other rewrites leave transposes that undo each other."""
    if isinstance(node, Transpose):
        return shapes.transpose(node.inputs[0], node.axes)
    return shapes.reshape(node.inputs[0], node.shape) if isinstance(node, Reshape) else node


def expand_softmax(node: Node) -> Node:
    return arithmetic.softmax(node.inputs[0], node.axis) if isinstance(node, Softmax) else node


def spread_argmax(node: Node) -> Node:
    """Finds the best of each part of a few long rows, and then the best part."""
    if not isinstance(node, Reduce) or node.name != "argmax" or node.axes != (len(node.shape) - 1,):
        return node
    (rows, columns), (source,) = rows_and_columns(node), node.inputs
    if bounds(rows)[1] > _FEW_ROWS or not isinstance(columns, int) or columns <= _LONG_SEARCH:
        return node
    if not (length := next((own for own in range(4096, 63, -8) if columns % own == 0), None)):
        return node
    cut, axis = shapes.reshape(source, (*source.shape[:-1], columns // length, length)), len(source.shape)
    tops, places = (shapes.squeeze(arithmetic.reduce(name, cut, (axis,)), [axis]) for name in ("max", "argmax"))
    parts, best = Arange((), tops.shape[-1:], INT64), arithmetic.reduce("argmax", tops, node.axes)
    in_row = arithmetic.apply("add", places, arithmetic.apply("multiply", parts, length))
    return arithmetic.reduce("sum", arithmetic.where(arithmetic.apply("equal", parts, best), in_row, 0), node.axes)


def spread_reduction(node: Node) -> Node:
    """Reduces a few very long rows in two steps, of which the first has many rows."""
    if not isinstance(node, Reduce) or node.name not in PLAIN_REDUCTIONS:
        return node
    (rows, columns), (source,) = rows_and_columns(node), node.inputs
    if bounds(rows)[1] > _FEW_ROWS or bounds(columns)[1] <= _LONG_ROW:
        return node
    last = max(axis for axis in node.axes if source.shape[axis] != 1)
    extent, shape = source.shape[last], source.shape
    divisors = (length for length in range(8192, 63, -1) if extent % length == 0) if isinstance(extent, int) else ()
    if (length := next(iter(divisors), extent)) == columns:
        return node
    wide = arithmetic.cast(source, FLOAT32) if source.dtype.is_float else source
    cut = shapes.reshape(wide, (*shape[:last], -1, length, *shape[last + 1 :]))
    parts = shapes.squeeze(arithmetic.reduce(node.name, cut, (last + 1,)), [last + 1])
    return arithmetic.cast(arithmetic.reduce(node.name, parts, node.axes), node.dtype)
