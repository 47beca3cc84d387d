"""Binds the names in an expression of attention's scores, and makes it quick enough to run on each."""

import dataclasses
from collections.abc import Collection, Mapping

from cutlass_gen.core.errors import InputError
from cutlass_gen.core.tensor import DType
from cutlass_gen.expression.formula import Formula, alphabetical, read_operand
from cutlass_gen.expression.functions import CALLABLE_NAMES, FUNCTIONS
from cutlass_gen.expression.syntax import Call, Node, names_in, parse, unparse

VARIABLES = ("score", "q_index", "k_index")
# One instruction, which PTX allows that error. Weights of 16 bits are rounded by as much.
_QUICK_TANH = dataclasses.replace(
    FUNCTIONS["tanh"], fast="attention::quick_tanh(x)", instructions=2, relative_error=2**-11
)


def bind(text: object, declared: Mapping[str, str], taken: Collection[str], default: DType) -> Formula:
    """`taken` are the function's other parameters, and `default` is the type of an operand that names none."""
    expression = parse(text, "score")
    names = sorted(names_in(expression) - {*VARIABLES}, key=alphabetical)
    for name in (*names, *declared):
        if name in taken or name in VARIABLES:
            raise InputError(f"{'operands' if name in declared else 'score'}: {name!r} is taken; choose another name")
        if name not in names:
            raise InputError(f"operands: {name!r} is not an operand of the score {unparse(expression)!r}")
        if name in CALLABLE_NAMES and name not in declared:
            raise InputError(f"score: {name} is a function; write {name}(score)")
        if name not in declared:
            raise InputError(
                f"score: {name!r} is not score, q_index or k_index; declare its axes, as in operands={{{name!r}: 'h'}}"
            )
    scalars = tuple(name for name in names if declared[name] == "scalar")
    operands = tuple(read_operand(name, declared[name], "bh", default) for name in names if name not in scalars)
    return Formula(expression, operands, scalars, is_integer=False, variables=VARIABLES)


def quickened(formula: Formula, dtype: DType) -> Formula:
    """What kernels compute. A divisor that is the same along a row is inverted once."""

    def rewritten(node: Node) -> Node:
        if not isinstance(node, Call):
            return node
        arguments = tuple(map(rewritten, node.arguments))
        if node.function.name == "divide" and not names_in(arguments[1]) & {"score", "k_index"}:
            return Call(FUNCTIONS["multiply"], (arguments[0], Call(node.function, (1, arguments[1]))))
        return Call(_QUICK_TANH if node.function.name == "tanh" and dtype.bits == 16 else node.function, arguments)

    return dataclasses.replace(formula, expression=rewritten(formula.expression))
