import contextlib
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cutlass_gen as cg
from cutlass_gen.expression.functions import CALLABLE_NAMES, FUNCTIONS
from cutlass_gen.expression.syntax import evaluate, parse, unparse

FORMULAS = {
    "relu": lambda x: max(x, 0),
    "abs": abs,
    "min": min,
    "max": max,
    "clamp": lambda x, low, high: min(max(x, low), high),
    "exp": math.exp,
    "log": math.log,
    "sqrt": math.sqrt,
    "rsqrt": lambda x: x**-0.5,
    "power": math.pow,
    "sin": math.sin,
    "cos": math.cos,
    "where": lambda x, y, z: y if x else z,
    "erf": math.erf,
    "tanh": math.tanh,
    "sigmoid": lambda x: 1 / (1 + math.exp(-x)),
    "silu": lambda x: x / (1 + math.exp(-x)),
    "gelu": lambda x: x * (1 + math.erf(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + math.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
}
VALUES = {"acc": 0.7, "bias": -1.3}

# Each draw is an expression's text with its value.
expressions = st.recursive(
    st.sampled_from([*VALUES.items(), ("2", 2.0), ("0.25", 0.25)]),
    lambda inner: st.one_of(
        inner.map(lambda x: (f"-({x[0]})", -x[1])),
        inner.map(lambda x: (f"tanh({x[0]})", math.tanh(x[1]))),
        st.tuples(inner, inner).map(lambda p: (f"({p[0][0]}) - ({p[1][0]})", p[0][1] - p[1][1])),
        st.tuples(inner, inner).map(lambda p: (f"({p[0][0]})*({p[1][0]})", p[0][1] * p[1][1])),
        inner.map(lambda x: (f"not ({x[0]})", float(not x[1]))),
        st.tuples(inner, inner).map(lambda p: (f"({p[0][0]}) <= ({p[1][0]}) + 0.01", float(p[0][1] <= p[1][1] + 0.01))),
        st.tuples(inner, inner).map(lambda p: (f"({p[0][0]}) and 2 and ({p[1][0]})", float(bool(p[0][1] and p[1][1])))),
        st.tuples(inner, inner).map(lambda p: (f"max({p[0][0]},{p[1][0]})", max(p[0][1], p[1][1]))),
    ),
    max_leaves=12,
)


def bound(epilogue, **fields):
    return cg.Gemm(m=1, n=1, k=1, epilogue=epilogue, **fields).fused


@pytest.mark.parametrize("name", CALLABLE_NAMES)
def test_each_function_matches_its_formula(name):
    for x in (0.1, 0.9, 4.0) if name in ("log", "sqrt", "rsqrt", "power") else (-5.0, -0.3, 0.0, 0.9, 4.0):
        arguments = (x, -1.0, 2.0)[: FUNCTIONS[name].arity]
        found = evaluate(parse(f"{name}({', '.join(map(str, arguments))})"), {})
        assert found == pytest.approx(FORMULAS[name](*arguments), abs=1e-12)


@given(expressions)
def test_printing_keeps_the_tree_and_its_value(expression):
    text, value = expression
    tree = parse(text)
    assert parse(unparse(tree)) == tree
    assert evaluate(tree, {name: np.asarray(x) for name, x in VALUES.items()}) == pytest.approx(value, abs=1e-9)


@given(st.text() | st.text("acbis+-*/(),.1e_ \n\"';#{}\\"))
def test_any_text_is_parsed_or_refused(text):
    with contextlib.suppress(cg.Error):
        assert not set(bound(text).cpp()) & set("\"';#{}\\\n")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("acc +", "not an expression"),
        ("", "not an expression"),
        ("acc ** 2", "Pow"),
        ("0 < acc < 6", "cannot be chained"),
        ("acc in bias", "Compare"),
        ("acc.real", "Attribute"),
        ("acc if bias else 0", "IfExp"),
        ("'acc'", "Constant"),
        ("acc # and more", "comment"),
        ("rleu(acc)", "Did you mean 'relu'"),
        ("relu", r"write relu\(acc\)"),
        ("clamp(acc, 0)", "takes 3"),
        ("acc * 1e39", "too large"),
        ("acc + größe", "C identifier"),
        ("-" * 200 + "acc", "deep"),
        ("acc" + " " * 5000, "longer than"),
        (None, "expected text"),
    ],
)
def test_rejections_give_the_cause(text, cause):
    with pytest.raises(ValueError, match=f"^epilogue: .*{cause}"):
        bound(text)


def test_shorthands():
    found = [bound(short).text for short in ("bias", "bias_relu", "bias_gelu")]
    assert found == ["acc + bias", "relu(acc + bias)", "gelu(acc + bias)"]


@pytest.mark.parametrize(
    ("text", "exact"), [("relu(acc * 2 - 1)", True), ("acc * 2.0", False), ("acc / 2", False), ("acc * alpha", False)]
)
def test_integers_stay_exact_until_a_float_appears(text, exact):
    assert bound(text, dtype="int8").is_integer == exact


def test_an_operand_may_have_the_name_of_a_function():
    epilogue = bound("acc * cos + sin(acc) * sin", operands={"cos": "mn", "sin": "mn"})
    assert [operand.name for operand in epilogue.operands] == ["cos", "sin"]
    assert evaluate(epilogue.expression, {"acc": 2.0, "cos": 3.0, "sin": 4.0}) == pytest.approx(6 + 4 * math.sin(2))
