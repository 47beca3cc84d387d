"""The table of operators and functions. Every back end and every reference renders these rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Function:
    """`fast` ships; `exact` is the profiler's float64 form. Both are C++ expressions over x, y and z."""

    name: str
    arity: int
    fast: str
    exact: str
    numpy: Callable[..., NDArray[Any]]
    instructions: int = 1  # Roughly, for the cost models.
    keeps_integers: bool = False
    symbol: str | None = None  # Set for operators.

    @property
    def parameters(self) -> str:
        return "xyz"[: self.arity]

    @property
    def approximate(self) -> bool:
        """Whether `fast` may be off by more than one float32 rounding."""
        return self.symbol is None and not self.keeps_integers


_erf = np.vectorize(math.erf, otypes=[float])
_erfc = np.vectorize(math.erfc, otypes=[float])


def _sigmoid(x: NDArray[Any]) -> Any:
    return np.exp(-np.logaddexp(0, -x))


_ROWS = (
    Function("add", 2, "x + y", "x + y", np.add, keeps_integers=True, symbol="+"),
    Function("subtract", 2, "x - y", "x - y", np.subtract, keeps_integers=True, symbol="-"),
    Function("multiply", 2, "x * y", "x * y", np.multiply, keeps_integers=True, symbol="*"),
    Function("divide", 2, "x / y", "x / y", np.divide, instructions=10, symbol="/"),
    Function("negate", 1, "-x", "-x", np.negative, keeps_integers=True, symbol="-"),
    Function("relu", 1, "larger(x, Value(0))", "::fmax(x, 0.0)", lambda x: np.maximum(x, 0), keeps_integers=True),
    Function("abs", 1, "magnitude(x)", "::fabs(x)", np.abs, keeps_integers=True),
    Function("min", 2, "smaller(x, y)", "::fmin(x, y)", np.minimum, keeps_integers=True),
    Function("max", 2, "larger(x, y)", "::fmax(x, y)", np.maximum, keeps_integers=True),
    Function("clamp", 3, "smaller(larger(x, y), z)", "::fmin(::fmax(x, y), z)", np.clip, 2, keeps_integers=True),
    Function("exp", 1, "expf(x)", "::exp(x)", np.exp, 10),
    Function("log", 1, "logf(x)", "::log(x)", np.log, 20),
    Function("sqrt", 1, "sqrtf(x)", "::sqrt(x)", np.sqrt, 10),
    Function("erf", 1, "erff(x)", "::erf(x)", _erf, 24),
    Function("tanh", 1, "tanhf(x)", "::tanh(x)", np.tanh, 18),
    Function("sigmoid", 1, "logistic(x)", "1 / (1 + ::exp(-x))", _sigmoid, 12),
    Function("silu", 1, "x * logistic(x)", "x / (1 + ::exp(-x))", lambda x: x * _sigmoid(x), 12),
    Function(
        "gelu",
        1,
        "larger(x, -0.f) - weighted_normal_tail(fabsf(x))",
        "0.5 * x * ::erfc(-x / ::sqrt(2.0))",
        lambda x: 0.5 * x * _erfc(-x / math.sqrt(2)),
        12,
    ),
    Function(
        "gelu_tanh",
        1,
        # (1 + tanh(u)) / 2 is the logistic of 2u. The tanh instruction is faster but has only 11 good bits.
        "x * logistic_base2(x * fmaf(x * x, 0.10294324f, 2.3022082f))",
        "0.5 * x * (1 + ::tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))",
        lambda x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
        14,
    ),
)

FUNCTIONS = {row.name: row for row in _ROWS}
CALLABLE_NAMES = tuple(row.name for row in _ROWS if row.symbol is None)
