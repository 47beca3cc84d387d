"""Every scalar function at the values where floats are odd, against formulas in float64."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest

import cutlass_gen as cg
from cutlass_gen import graph as G

MAGNITUDES = [0.0, 1e-45, 1e-40, 1.2e-38, 6e-8, 0.5, 1.0, 3.0, 20.0, 100.0, 3e38, math.inf]
SPECIAL = np.array([*MAGNITUDES, *(-x for x in MAGNITUDES), math.nan], np.float32)
erf, erfc = (np.vectorize(function, otypes=[float]) for function in (math.erf, math.erfc))


def maximum(x, y):
    """IEEE 754's, in which -0 is below 0. NumPy's answer for that pair depends on the processor."""
    return np.where((x == 0) & (y == 0), x + y, np.maximum(x, y))


def minimum(x, y):
    return -maximum(-x, -y)


# By their text in an epilogue: the function of a graph, and its formula.
FUNCTIONS = {
    "x + y": (G.add, np.add),
    "x - y": (G.subtract, np.subtract),
    "x * y": (G.multiply, np.multiply),
    "x / y": (G.divide, np.divide),
    "max(x, y)": (G.maximum, maximum),
    "min(x, y)": (G.minimum, minimum),
    "clamp(x, y, 1)": (lambda x, y: G.clip(x, y, 1), lambda x, y: minimum(maximum(x, y), np.float64(1))),
    "-x": (G.negative, np.negative),
    "abs(x)": (G.abs, np.abs),
    "1 / abs(x)": (lambda x: 1 / abs(x), lambda x: 1 / np.abs(x)),
    "relu(x)": (G.relu, lambda x: maximum(x, 0.0)),
    "exp(x)": (G.exp, np.exp),
    "log(x)": (G.log, np.log),
    "sqrt(x)": (G.sqrt, np.sqrt),
    "erf(x)": (G.erf, erf),
    "tanh(x)": (G.tanh, np.tanh),
    "sigmoid(x)": (G.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
    "silu(x)": (G.silu, lambda x: x / (1 + np.exp(-x))),
    "gelu(x)": (G.gelu, lambda x: np.where(x == -math.inf, -0.0, x * erfc(-x / 2**0.5) / 2)),
    "gelu_tanh(x)": (
        lambda x: G.gelu(x, "tanh"),
        lambda x: x / (1 + np.exp(-2 * (2 / math.pi) ** 0.5 * (x + 0.044715 * x**3))),
    ),
    "power(x, y)": (G.power, np.power),
    "rsqrt(x)": (G.rsqrt, lambda x: 1 / np.sqrt(x)),
    "sin(x)": (G.sin, np.sin),
    "cos(x)": (G.cos, np.cos),
    "where(x < y, x, y)": (lambda x, y: G.where(x < y, x, y), lambda x, y: np.where(x < y, x, y)),
    "where(x >= y, x, y)": (lambda x, y: G.where(x >= y, x, y), lambda x, y: np.where(x >= y, x, y)),
    "where(x != y, x, y)": (lambda x, y: G.where(x != y, x, y), lambda x, y: np.where(x != y, x, y)),
}


def operands_of(text, x, y):
    return (x, y) if "y" in text else (x,)


def assert_agrees(text, found, formula, x, y, rtol=1e-5):
    """Signs, infinities and NaN exactly. Only the far tails of the activations may be flushed."""
    with np.errstate(all="ignore"):
        expected = formula(*operands_of(text, x.astype(float), y.astype(float))).astype(found.dtype).astype(float)
    lost = 0
    if text.startswith(("sigmoid", "silu", "gelu")):
        lost = (
            float(ml_dtypes.finfo(found.dtype).smallest_subnormal) + 1e-27 * (x.astype(float) < -10) + 4e-7 * (x == -3)
        )
    found = found.astype(float)
    is_close = np.isclose(found, expected, rtol, lost, equal_nan=True)
    wrong = ~is_close | ((np.signbit(found) != np.signbit(expected)) & ~np.isnan(expected))
    assert not wrong.any(), (text, x[wrong][:5], y[wrong][:5], found[wrong][:5], expected[wrong][:5])


class Scalars:
    arch = None

    @pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 1e-5), (np.float16, 1e-3), (ml_dtypes.bfloat16, 8e-3)])
    def test_every_function_of_a_graph(self, dtype, rtol):
        with np.errstate(over="ignore"):
            x, y = np.array(list(itertools.product(SPECIAL, SPECIAL))).T.astype(dtype)
        g, functions = G.Graph("special"), FUNCTIONS
        inputs = [g.input(name, x.shape, dtype) for name in "xy"]
        for index, (text, (function, _)) in enumerate(functions.items()):
            g.output(f"result{index}", function(*operands_of(text, *inputs)))
        for (text, (_, formula)), found in zip(functions.items(), cg.build(g, self.arch)(x, y).values(), strict=True):
            assert_agrees(text, found, formula, x, y, rtol)

    def test_numpy_scalars_keep_their_types(self):
        tensors = {name: np.array([100, 3], name) for name in ("int8", "int32", "float16", "float32")}
        scalars = [np.int8(2), np.int16(300), np.int32(100), np.int64(2**40), np.uint8(200), np.bool_(True)]
        scalars += [np.float16(0.5), np.float32(1000), np.float64(1000), 1.0, 1]
        g, expected = G.Graph("typed"), []
        for name, array in tensors.items():
            x = g.input(name, (2,), name)
            for scalar in scalars:
                for function in (lambda F, x, s: x * s, lambda F, x, s: F.where(x > 50, s, x)):
                    g.output(f"result{len(expected)}", function(G, x, scalar))
                    expected.append(function(np, array, scalar))
        for found, values in zip(cg.build(g, self.arch)(**tensors).values(), expected, strict=True):
            np.testing.assert_allclose(found, values, rtol=1e-6)
            assert found.dtype.kind == values.dtype.kind and found.itemsize >= min(4, values.itemsize)
