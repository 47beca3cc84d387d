"""The table of operators and functions. Epilogues, graphs, checkers and references all render these rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class ScalarFunction:
    """`fast` ships; `exact` is the profiler's float64 version. Both are C++ expressions over x, y and z.

    `fast` may call the helpers in templates/include/cutlass_gen_scalar.cuh.
    """

    name: str
    arity: int
    fast: str
    exact: str
    numpy: Callable[..., NDArray[Any]]
    instructions: int = 1  # Roughly, for the cost models.
    keeps_integers: bool = False
    symbol: str | None = None  # Set for operators, as Python writes them.
    # A checker bounds a smooth function by its values at the ends of a range. A periodic one has peaks between them.
    kind: Literal["smooth", "periodic", "comparison", "logic", "choice", "whole", "library"] = "smooth"
    relative_error: float = 0  # Of `fast`, where that is more than a few roundings.

    @property
    def parameters(self) -> str:
        return "xyz"[: self.arity]

    @property
    def approximate(self) -> bool:
        """Whether `fast` may be off by more than one float32 rounding."""
        return self.symbol is None and not self.keeps_integers

    @property
    def is_predicate(self) -> bool:
        """It gives bool in a graph, and 0 or 1 in an epilogue."""
        return self.kind in ("comparison", "logic")

    @property
    def is_arithmetic(self) -> bool:
        """Whether C++ writes it as an operator too."""
        return self.symbol is not None and not self.is_predicate


def _predicate(name: str, symbol: str, code: str) -> ScalarFunction:
    def numpy(*values: NDArray[Any]) -> Any:
        return getattr(np, name)(*values).astype(np.result_type(*values))

    kind: Any = "logic" if symbol.isalpha() else "comparison"
    return ScalarFunction(name, 1 + ("y" in code), code, code, numpy, keeps_integers=True, symbol=symbol, kind=kind)


_erf = np.vectorize(math.erf, otypes=[float])
_erfc = np.vectorize(math.erfc, otypes=[float])


def _sigmoid(x: NDArray[Any]) -> Any:
    return np.exp(-np.logaddexp(0, -x))


_ROWS = (
    ScalarFunction("add", 2, "x + y", "x + y", np.add, keeps_integers=True, symbol="+"),
    ScalarFunction("subtract", 2, "x - y", "x - y", np.subtract, keeps_integers=True, symbol="-"),
    ScalarFunction("multiply", 2, "x * y", "x * y", np.multiply, keeps_integers=True, symbol="*"),
    ScalarFunction("divide", 2, "x / y", "x / y", np.divide, instructions=10, symbol="/"),
    ScalarFunction("negate", 1, "-x", "-x", np.negative, keeps_integers=True, symbol="-"),
    _predicate("less", "<", "x < y"),
    _predicate("less_equal", "<=", "x <= y"),
    _predicate("greater", ">", "x > y"),
    _predicate("greater_equal", ">=", "x >= y"),
    _predicate("equal", "==", "x == y"),
    _predicate("not_equal", "!=", "x != y"),
    _predicate("logical_and", "and", "x && y"),
    _predicate("logical_or", "or", "x || y"),
    _predicate("logical_not", "not", "!x"),
    ScalarFunction("where", 3, "x ? y : z", "x ? y : z", np.where, keeps_integers=True, kind="choice"),
    ScalarFunction("relu", 1, "larger(x, Value(0))", "::fmax(x, 0.0)", lambda x: np.maximum(x, 0), keeps_integers=True),
    ScalarFunction("abs", 1, "magnitude(x)", "::fabs(x)", np.abs, keeps_integers=True),
    ScalarFunction("min", 2, "smaller(x, y)", "::fmin(x, y)", np.minimum, keeps_integers=True),
    ScalarFunction("max", 2, "larger(x, y)", "::fmax(x, y)", np.maximum, keeps_integers=True),
    ScalarFunction("clamp", 3, "smaller(larger(x, y), z)", "::fmin(::fmax(x, y), z)", np.clip, 2, keeps_integers=True),
    ScalarFunction("exp", 1, "expf(x)", "::exp(x)", np.exp, 10),
    ScalarFunction("log", 1, "logf(x)", "::log(x)", np.log, 20),
    ScalarFunction("sqrt", 1, "sqrtf(x)", "::sqrt(x)", np.sqrt, 10),
    ScalarFunction("rsqrt", 1, "1.f / sqrtf(x)", "1 / ::sqrt(x)", lambda x: 1 / np.sqrt(x), 20),
    ScalarFunction("power", 2, "powf(x, y)", "::pow(x, y)", np.float_power, 80),
    ScalarFunction("sin", 1, "sinf(x)", "::sin(x)", np.sin, 40, kind="periodic"),
    ScalarFunction("cos", 1, "cosf(x)", "::cos(x)", np.cos, 40, kind="periodic"),
    ScalarFunction("erf", 1, "erff(x)", "::erf(x)", _erf, 24),
    ScalarFunction("tanh", 1, "tanhf(x)", "::tanh(x)", np.tanh, 18),
    ScalarFunction("sigmoid", 1, "logistic(x)", "1 / (1 + ::exp(-x))", _sigmoid, 12),
    ScalarFunction("silu", 1, "x * logistic(x)", "x / (1 + ::exp(-x))", lambda x: x * _sigmoid(x), 12),
    ScalarFunction(
        "gelu",
        1,
        "larger(x, -0.f) - weighted_normal_tail(fabsf(x))",
        "0.5 * x * ::erfc(-x / ::sqrt(2.0))",
        lambda x: 0.5 * x * _erfc(-x / math.sqrt(2)),
        12,
    ),
    ScalarFunction(
        "gelu_tanh",
        1,
        # (1 + tanh(u)) / 2 is the logistic of 2u. The tanh instruction is faster but has only 11 good bits.
        "x * logistic_base2(x * fmaf(x * x, 0.10294324f, 2.3022082f))",
        "0.5 * x * (1 + ::tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))",
        lambda x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
        14,
    ),
)


def _whole(name: str, code: str, numpy: Callable[..., NDArray[Any]]) -> ScalarFunction:
    return ScalarFunction(name, 1 + (code != "~x"), code, code, numpy, keeps_integers=True, kind="whole")


# Only graphs have these. Their helpers are in templates/include/cutlass_gen_integers.cuh.
WHOLE_FUNCTIONS = {
    row.name: row
    for row in (
        _whole("floor_divide", "floored_quotient(x, y)", np.floor_divide),
        _whole("remainder", "floored_remainder(x, y)", np.remainder),
        _whole("left_shift", "shifted_left(x, y)", np.left_shift),
        _whole("right_shift", "shifted_right(x, y)", np.right_shift),
        _whole("bitwise_and", "x & y", np.bitwise_and),
        _whole("bitwise_or", "x | y", np.bitwise_or),
        _whole("bitwise_xor", "x ^ y", np.bitwise_xor),
        _whole("invert", "~x", np.invert),
    )
}


def _library(name: str, numpy: Callable[..., NDArray[Any]], arguments: str = "x") -> ScalarFunction:
    code = f"{name}f({arguments})"
    return ScalarFunction(name, len(arguments.split()), code, code, numpy, 40, kind="library")


# Those of C's library that only imported models need.
LIBRARY_FUNCTIONS = {
    row.name: row
    for row in (
        *(_library(name, getattr(np, name)) for name in ("floor", "ceil", "trunc", "rint", "tan", "sinh", "cosh")),
        *(_library(name, getattr(np, name)) for name in ("log1p", "log2", "log10", "expm1", "exp2")),
        *(_library(name, getattr(np, name)) for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh")),
        *(_library(name, getattr(np, name), "x, y") for name in ("fmod", "atan2")),
        _library("erfc", _erfc),
    )
}
FUNCTIONS = {row.name: row for row in _ROWS}
GRAPH_FUNCTIONS = FUNCTIONS | WHOLE_FUNCTIONS | LIBRARY_FUNCTIONS
CALLABLE_NAMES = tuple(row.name for row in _ROWS if row.symbol is None)
