"""PyTorch's symbolic sizes and types, as those of a graph."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch

from cutlass_gen import graph as G
from cutlass_gen.core.errors import InputError
from cutlass_gen.core.sizes import Size, Symbolic, exact_quotient, never_negative
from cutlass_gen.core.tensor import GRAPH_DTYPES_BY_ARRAY_NAME

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_REAL_FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    "Add": G.add,
    "Mul": G.multiply,
    "ToFloat": lambda x: x,
    "OpaqueUnaryFn_sqrt": G.sqrt,
    "OpaqueUnaryFn_log": G.log,
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), G.divide),
    **dict.fromkeys(("Pow", "FloatPow"), G.power),
}


def type_name(tensor: Any) -> str:
    """A float64 without axes is one of Python's numbers."""
    name = "float32" if tensor.dtype == torch.float64 and not tensor.ndim else str(tensor.dtype).removeprefix("torch.")
    if tensor.layout != torch.strided or (found := GRAPH_DTYPES_BY_ARRAY_NAME.get(name)) is None:
        raise InputError(f"a graph has no {name if tensor.layout == torch.strided else tensor.layout} tensors")
    return found.name


def always(size: Size, comparison: str) -> bool:
    """Whether it compares so with 0, at every value of the ranges."""
    if comparison == "!=":
        return always(size, "<") or always(size, ">")
    needs = {"==": [size, -size], ">=": [size], "<=": [-size], ">": [size - 1], "<": [-size - 1]}
    return all(map(never_negative, needs[comparison]))


class Symbols:
    """Each is a number or a range."""

    def __init__(self, meanings: Mapping[Any, Size]) -> None:
        self._meanings = meanings
        self._numbers = {
            symbol: sympy.sympify(own) for symbol, own in meanings.items() if not isinstance(own, Symbolic)
        }

    def value(self, given: Any) -> Any:
        if not isinstance(given, SYMBOLIC):
            return given
        expression = given.node.expr.xreplace(self._numbers)
        if expression.free_symbols - self._meanings.keys():
            raise InputError("a size depends on the data")
        if isinstance(given, torch.SymBool):
            return self._holds(expression)
        return self._real(expression) if isinstance(given, torch.SymFloat) else self._size(expression)

    def shape(self, tensor: Any) -> tuple[Size, ...]:
        return tuple(map(self.value, tensor.shape))

    def _real(self, expression: Any) -> Any:
        """A number, or a value without axes."""
        if expression.is_number:
            return float(expression)
        if (function := _REAL_FUNCTIONS.get(type(expression).__name__)) is None:
            return G.full((), self._size(expression), "float32")
        parts = list(map(self._real, expression.args))
        return functools.reduce(function, parts) if len(parts) > 1 else function(*parts)

    def _holds(self, condition: Any) -> bool:
        """At every size."""
        if isinstance(condition, sympy.logic.boolalg.BooleanAtom):
            return bool(condition)
        if condition.is_Relational and always(self._size(condition.lhs) - self._size(condition.rhs), condition.rel_op):
            return True
        raise InputError(f"{self._named(condition)} does not hold for every size in the ranges")

    def _named(self, expression: Any) -> Any:
        ranged = self._meanings.keys() - self._numbers.keys()
        return expression.xreplace({symbol: sympy.Symbol(self._meanings[symbol].name) for symbol in ranged})

    def _size(self, expression: Any) -> Size:
        if expression.is_Integer or expression.is_Symbol:
            return self._meanings[expression] if expression.is_Symbol else int(expression)
        found, parts = None, list(map(self._size, expression.args))
        match type(expression).__name__:
            case "Add" | "Identity":
                found = sum(parts)
            case "Mul":
                found = math.prod(parts)
            case "Pow" | "PowByNatural" if isinstance(parts[1], int) and parts[1] >= 0:
                found = math.prod([parts[0]] * parts[1])
            case "FloorDiv" | "CleanDiv" | "Mod" | "PythonMod" as name:
                spare = (
                    parts[0].terms.get((), 0) % parts[1]
                    if isinstance(parts[0], Symbolic) and isinstance(parts[1], int)
                    else 0
                )
                quotient = exact_quotient(parts[0] - spare, parts[1])
                found = spare if quotient is not None and name.endswith("Mod") else quotient
            case "Min" | "Max" as name:
                sign = 1 if name == "Max" else -1
                found = next((own for own in parts if all(never_negative(sign * (own - each)) for each in parts)), None)
        if found is None:
            remedy = "fix it, or export it as a multiple such as 2 * Dim(...)"
            raise InputError(f"the size {self._named(expression)} is no sum of products of ranges; {remedy}")
        return found
