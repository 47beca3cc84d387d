"""The conditions on sizes under which a program was traced, such as that of a branch, as expressions in C."""

import ast
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.utils import _pytree as pytree

from cutlass_gen.core.errors import InputError
from cutlass_gen.core.sizes import Size, expression
from cutlass_gen.torch.symbols import Symbols, always
from cutlass_gen.torch.translation import example

_ARITHMETIC = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*"}
_COMPARISONS = {ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}

Term = Size | str  # Text where it is no sum of products.


def keys_of(path: Sequence[Any]) -> list[str]:
    return [str(getattr(key, "key", getattr(key, "name", getattr(key, "idx", "")))) for key in path]


def _in_c(term: Term) -> str:
    text = term if isinstance(term, str) else expression(term)
    return f"({text})" if " " in text else text


def _is_known(one: Term, comparison: str, other: Term) -> bool:
    return not isinstance(one, str) and not isinstance(other, str) and always(one - other, comparison)


def _keys_in(source: ast.expr) -> list[str]:
    """Of L['cache'].layers[0]."""
    match source:
        case ast.Subscript(value=inner, slice=ast.Constant(value=key)) | ast.Attribute(value=inner, attr=key):
            return [*_keys_in(inner), str(key)]
        case ast.Name(id="L"):
            return []
    raise KeyError(source)


class _Guards:
    def __init__(self, inputs: Mapping[str, Any], symbols: Symbols) -> None:
        self._inputs, self._symbols = inputs, symbols

    def _input(self, source: ast.expr) -> Any:
        keys = _keys_in(source)
        return self._inputs[name if (name := "_".join(keys)) in self._inputs else "_".join(keys[1:])]  # For **kwargs.

    def _arithmetic(self, operator: ast.operator, left: Term, right: Term) -> Term:
        if isinstance(operator, ast.Mod | ast.FloorDiv):
            rest = "({0} % {1} + {1}) % {1}".format(*map(_in_c, (left, right)))  # As Python's, also below 0.
            return rest if isinstance(operator, ast.Mod) else f"({_in_c(left)} - {rest}) / {_in_c(right)}"
        if isinstance(operator, ast.Div):
            return f"(double){_in_c(left)} / {_in_c(right)}"
        symbol = _ARITHMETIC[type(operator)]
        if isinstance(left, str) or isinstance(right, str):
            return f"{_in_c(left)} {symbol} {_in_c(right)}"
        return left * right if symbol == "*" else left + right if symbol == "+" else left - right

    def term(self, node: ast.expr) -> Term:
        """A condition that always holds is 1."""
        match node:
            case ast.Constant(value=int() | float() as number):
                return repr(number) if isinstance(number, float) else int(number)
            case ast.Subscript(
                value=ast.Call(func=ast.Attribute(value=source, attr="size")), slice=ast.Constant(value=axis)
            ):
                return self._symbols.value(self._input(source).shape[axis])
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return self._arithmetic(ast.Sub(), 0, self.term(operand))
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return f"!{_in_c(self.term(operand))}"
            case ast.BinOp(left=left, op=operator, right=right):
                return self._arithmetic(operator, self.term(left), self.term(right))
            case ast.BoolOp(op=ast.And(), values=values):
                return " && ".join(_in_c(own) for own in map(self.term, values) if own != 1) or 1
            case ast.BoolOp(op=ast.Or(), values=values):
                terms = [self.term(own) for own in values]
                return 1 if 1 in terms else " || ".join(map(_in_c, terms))
            case ast.Compare(left=left, ops=operators, comparators=others) if len(operators) > 1:
                links = zip([left, *others], operators, others, strict=False)
                return self.term(ast.BoolOp(ast.And(), [ast.Compare(a, [own], [b]) for a, own, b in links]))
            case ast.Compare(left=left, ops=[operator], comparators=[right]):
                one, other, symbol = self.term(left), self.term(right), _COMPARISONS[type(operator)]
                return 1 if _is_known(one, symbol, other) else f"{_in_c(one)} {symbol} {_in_c(other)}"
            case ast.Call(func=ast.Name(id="min" | "max" as name), args=[left, right]):
                one, other, symbol = self.term(left), self.term(right), "<=" if name == "min" else ">="
                if _is_known(one, symbol, other):
                    return one
                return "{0} {2} {1} ? {0} : {1}".format(_in_c(one), _in_c(other), symbol)
        return self._symbols.value(self._input(node))


def conditions(program: Any, inputs: Sequence[Any], symbols: Symbols) -> Iterator[str]:
    """Those that the ranges do not imply. `inputs` are the placeholders of the user's arguments."""
    positional, named = program.call_spec.in_spec.unflatten(range(len(inputs)))
    names = program.module_call_graph[0].signature.forward_arg_names or ()
    places = {
        "_".join(keys_of(path)): place
        for path, place in pytree.tree_leaves_with_path(dict(zip(names, positional, strict=False)) | named)
    }
    places |= {f"flat_args_{place}": place for place in range(len(inputs))}
    guards = _Guards({name: example(inputs[place]) for name, place in places.items()}, symbols)
    for code in getattr(program, "_guards_code", ()):
        if ".stride()" in code or ".storage_offset()" in code:  # Inputs are packed, whatever the example was.
            continue
        try:
            found = guards.term(ast.parse(code, mode="eval").body)
        except KeyError:
            raise InputError(
                f"exported: it was traced only for {code}, which cannot be checked; fix that size"
            ) from None
        if found != 1:
            yield found if isinstance(found, str) else expression(found)
