"""Arithmetic, comparisons and activations."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from cutlass_gen import graph as G
from cutlass_gen.expression.functions import LIBRARY_FUNCTIONS
from cutlass_gen.graph.arithmetic import read_dtype
from cutlass_gen.graph.value import elementwise
from cutlass_gen.torch.aten.table import Out, converts, is_float, table, typed
from cutlass_gen.torch.symbols import type_name

_SIMPLER_POWERS: dict[float, Callable[[G.Value], G.Value]] = {0.5: G.sqrt, -0.5: G.rsqrt, -1: lambda x: 1 / x}


def _power(out: Out, base: Any, exponent: Any) -> G.Value:
    if isinstance(exponent, G.Value):
        return G.power(base, exponent)
    if exponent == 0:
        return G.full(out.shape, 1)
    return _SIMPLER_POWERS[exponent](base) if exponent in _SIMPLER_POWERS else G.power(typed(base, out.dtype), exponent)


def _differ_in_sign(rest: G.Value, other: Any) -> G.Value:
    return G.bitwise_and(rest != 0, (rest < 0) != elementwise("less", other, 0))


def _rest(out: Out, x: Any, y: Any, mode: str) -> G.Value:
    """With the sign of the divisor if the quotient is floored, else with that of the dividend."""
    if is_float(out.dtype):
        rest = elementwise("fmod", x, y)
        return G.where(_differ_in_sign(rest, y), rest + y, rest) if mode == "floor" else rest
    rest = G.remainder(x, y)
    return rest if mode == "floor" else G.where(_differ_in_sign(rest, x), rest - y, rest)


def _quotient(out: Out, x: Any, y: Any, mode: str | None = None) -> G.Value:
    if mode is None or (mode == "trunc" and is_float(out.dtype)):
        return G.divide(x, y) if mode is None else elementwise("trunc", G.divide(x, y).astype(out.dtype))
    if not is_float(out.dtype):
        floored, is_inexact = G.floor_divide(x, y), G.remainder(x, y) != 0
        return floored if mode == "floor" else G.add(floored, is_inexact & (floored < 0))
    # Through the exact remainder, since the rounded quotient may already be the next whole number.
    rest = elementwise("fmod", x, y)
    return G.where(y == 0, G.divide(x, y), elementwise("rint", (x - rest) / y) - _differ_in_sign(rest, y))


def _times(x: Any, factor: Any) -> Any:
    return x if factor == 1 else x * factor


def _promoted(x: G.Value, y: G.Value) -> str:
    types = (getattr(torch, read_dtype("dtype", own.dtype).array_name) for own in (x, y))
    alike = (torch.empty([0] * own.ndim, dtype=dtype) for own, dtype in zip((x, y), types, strict=True))
    return type_name(torch.empty(0, dtype=torch.result_type(*alike)))


def _compared(comparison: Callable[[Any, Any], Any], out: Out, x: G.Value, y: Any) -> Any:
    """In the type that PyTorch gives both, which may round an integer or wrap a number around."""
    if isinstance(y, G.Value) and x.dtype != y.dtype:
        x, y = x.astype(common := _promoted(x, y)), y.astype(common)
    elif type(y) is int and read_dtype("dtype", x.dtype).is_integer:
        y = int(np.int64(y).astype(x.dtype))
    return comparison(x, y)


def _logical(function: Callable[..., Any], out: Out, *operands: G.Value) -> Any:
    return function(*(own.astype("bool") for own in operands))


def _as_is(function: Callable[..., Any], out: Out, *operands: Any) -> Any:
    return function(*operands)


def _from_library(name: str, out: Out, *operands: G.Value) -> G.Value:
    """Whole numbers need no rounding."""
    return elementwise(name, *operands) if is_float(out.dtype) else operands[0]


@converts("nan_to_num")
def _nan_to_num(out: Out, x: G.Value, nan: Any, high: Any, low: Any) -> G.Value:
    if not is_float(x.dtype):
        return x
    largest = torch.finfo(getattr(torch, x.dtype)).max
    finite = G.where(x == math.inf, largest if high is None else high, G.where(x != x, nan or 0, x))
    return G.where(x == -math.inf, -largest if low is None else low, finite)


@converts("elu")
def _elu(out: Out, x: G.Value, alpha: float, scale: float, input_scale: float) -> G.Value:
    return (G.relu(x) + alpha * elementwise("expm1", G.minimum(x, 0) * input_scale)) * scale


for _name in ("abs", "cos", "erf", "exp", "log", "relu", "rsqrt", "sigmoid", "silu", "sin", "sqrt", "tanh"):
    converts(_name)(partial(_as_is, getattr(G, _name)))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    converts(f"{_name}.Tensor", f"{_name}.Scalar")(partial(_compared, getattr(operator, _name)))
for _name in ("and", "or", "xor"):
    converts(f"logical_{_name}")(partial(_logical, getattr(G, f"bitwise_{_name}")))
    converts(f"bitwise_{_name}.Tensor", f"bitwise_{_name}.Scalar")(partial(_as_is, getattr(G, f"bitwise_{_name}")))
for _name in ("left", "right"):
    _overloads = (f"bitwise_{_name}_shift.Tensor", f"bitwise_{_name}_shift.Tensor_Scalar")
    converts(*_overloads, *(f"__{_name[0]}shift__.{own}" for own in ("Tensor", "Scalar")))(
        partial(_as_is, getattr(G, f"{_name}_shift"))
    )
for _name in LIBRARY_FUNCTIONS.keys() - {"fmod"}:
    converts(_name.replace("rint", "round"))(partial(_from_library, _name))
table(
    {
        "add.Tensor add.Scalar": lambda out, x, y, alpha: G.add(x, _times(y, alpha)),
        "sub.Tensor sub.Scalar": lambda out, x, y, alpha: G.subtract(x, _times(y, alpha)),
        "mul.Tensor mul.Scalar": partial(_as_is, G.multiply),
        "div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode true_divide.Tensor": _quotient,
        "floor_divide floor_divide.Scalar": partial(_quotient, mode="floor"),
        "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": partial(_rest, mode="floor"),
        "fmod.Tensor fmod.Scalar": partial(_rest, mode="trunc"),
        "pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar": _power,
        "neg": partial(_as_is, G.negative),
        "reciprocal": lambda out, x: 1 / x,
        "sign": lambda out, x: (x > 0).astype("int32") - (x < 0),
        "maximum": partial(_as_is, G.maximum),
        "minimum": partial(_as_is, G.minimum),
        "clamp clamp.Tensor hardtanh": partial(_as_is, G.clip),
        "where.self": partial(_as_is, G.where),
        "isnan": lambda out, x: x != x,
        "isinf": lambda out, x: abs(x) == math.inf if is_float(x.dtype) else G.full(out.shape, False),
        "logical_not": partial(_logical, G.invert),
        "bitwise_not": partial(_as_is, G.invert),
        "gelu": partial(_as_is, G.gelu),
        "leaky_relu": lambda out, x, slope: G.relu(x) + G.minimum(x, 0) * slope,  # A `where` would end an epilogue.
    }
)
