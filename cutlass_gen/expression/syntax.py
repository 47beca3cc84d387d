"""Parses, prints and evaluates an expression."""

import ast
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cutlass_gen.core.checks import one_of
from cutlass_gen.core.errors import InputError
from cutlass_gen.core.names import parameter_name
from cutlass_gen.expression.functions import CALLABLE_NAMES, FUNCTIONS, ScalarFunction

MAX_LENGTH = 4096
MAX_DEPTH = 100

SHORTHANDS = {"bias": "acc + bias", "bias_relu": "relu(acc + bias)", "bias_gelu": "gelu(acc + bias)"}
_EXAMPLES = {"epilogue": "relu(acc + bias)", "score": "50 * tanh(score / 50)"}
_OPERATORS: dict[type, str] = {ast.Add: "add", ast.Sub: "subtract", ast.Mult: "multiply", ast.Div: "divide"}
_OPERATORS |= {ast.Lt: "less", ast.LtE: "less_equal", ast.Gt: "greater", ast.GtE: "greater_equal", ast.Eq: "equal"}
_OPERATORS |= {ast.NotEq: "not_equal", ast.And: "logical_and", ast.Or: "logical_or"}
_OPERATORS |= {ast.USub: "negate", ast.Not: "logical_not"}
_LARGEST_FLOAT = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Call:
    function: ScalarFunction
    arguments: tuple["Node", ...]


Leaf = str | int | float
Node = Call | Leaf


def parse(text: object, field: str = "epilogue") -> Node:
    if not isinstance(text, str):
        raise InputError(f"{field}: expected text such as {_EXAMPLES[field]!r}, got {text!r}")
    if len(text) > MAX_LENGTH:
        raise InputError(f"{field}: longer than {MAX_LENGTH} characters")
    stripped = " ".join(text.split())
    if "#" in stripped:
        raise InputError(f"{field}: {text!r} holds a comment")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(SHORTHANDS.get(stripped, stripped) if field == "epilogue" else stripped, mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"{field}: {text!r} is not an expression: {getattr(error, 'msg', error)}") from None
    return _convert(tree.body, field, depth=0)


def _convert(node: ast.expr, field: str, depth: int) -> Node:
    if depth > MAX_DEPTH:
        raise InputError(f"{field}: nested more than {MAX_DEPTH} deep")

    def call(name: str, *arguments: ast.expr) -> Call:
        function = FUNCTIONS[name]
        if len(arguments) != function.arity:
            raise InputError(f"{field}: {name} takes {function.arity} argument(s), not {len(arguments)}")
        return Call(function, tuple(_convert(argument, field, depth + 1) for argument in arguments))

    operator: ast.AST
    match node:
        case ast.Name(id=name):
            return parameter_name(field, name)
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            if not number <= _LARGEST_FLOAT:
                raise InputError(f"{field}: a number is too large for float32")
            return number
        case ast.UnaryOp(op=ast.UAdd(), operand=operand):
            return _convert(operand, field, depth + 1)
        case ast.UnaryOp(op=operator, operand=operand) if type(operator) in _OPERATORS:
            return call(_OPERATORS[type(operator)], operand)
        case ast.Compare(left=left, ops=[operator], comparators=[right]) if type(operator) in _OPERATORS:
            return call(_OPERATORS[type(operator)], left, right)
        case ast.Compare(ops=[_, _, *_]):
            raise InputError(f"{field}: comparisons cannot be chained; join them with `and`")
        case ast.BoolOp(op=operator, values=[*others, last]):
            first = ast.BoolOp(operator, others) if len(others) > 1 else others[0]
            return call(_OPERATORS[type(operator)], first, last)
        case ast.BinOp(left=left, op=operator, right=right) if type(operator) in _OPERATORS:
            return call(_OPERATORS[type(operator)], left, right)
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]):
            return call(one_of(field, name, CALLABLE_NAMES), *arguments)
    construct = type(getattr(node, "op", node)).__name__
    raise InputError(
        f"{field}: {construct} at column {node.col_offset + 1} is not allowed; "
        f"use numbers, operands, + - * /, comparisons, and, or, not, {', '.join(CALLABLE_NAMES)}"
    )


def walk(node: Node) -> Iterator[Node]:
    yield node
    if isinstance(node, Call):
        for argument in node.arguments:
            yield from walk(argument)


def names_in(node: Node) -> set[str]:
    return {leaf for leaf in walk(node) if isinstance(leaf, str)}


def unparse(node: Node, leaf: Callable[[Leaf], str] = str, namespace: str = "") -> str:
    """As Python or, given the namespace of the functions, as C++. Brackets fix the order of rounding."""

    def is_operator(node: Node) -> bool:
        return isinstance(node, Call) and bool(node.function.is_arithmetic if namespace else node.function.symbol)

    if not isinstance(node, Call):
        return leaf(node)
    parts, symbol = [unparse(argument, leaf, namespace) for argument in node.arguments], str(node.function.symbol)
    if not is_operator(node):
        return f"{namespace}{node.function.name}({', '.join(parts)})"
    parts = [f"({part})" if is_operator(own) else part for own, part in zip(node.arguments, parts, strict=True)]
    return f" {symbol} ".join(parts) if len(parts) == 2 else symbol + " " * symbol.isalpha() + parts[0]


def evaluate(node: Node, values: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
    if isinstance(node, Call):
        return node.function.numpy(*(evaluate(argument, values) for argument in node.arguments))
    return values[node] if isinstance(node, str) else np.asarray(node)
