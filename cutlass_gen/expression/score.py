"""Binds the names in an expression of attention's scores, and makes it quick enough to run on each."""

import dataclasses
from collections.abc import Collection, Mapping

from cutlass_gen.core.errors import InputError
from cutlass_gen.core.tensor import DType
from cutlass_gen.expression.formula import Formula, operand_names, read_operand
from cutlass_gen.expression.functions import FUNCTIONS
from cutlass_gen.expression.syntax import Call, Node, names_in, parse

VARIABLES = ("score", "q_index", "k_index")
# One instruction, which PTX allows that error. Weights of 16 bits are rounded by as much.
QUICK_TANH = dataclasses.replace(
    FUNCTIONS["tanh"], name="quick_tanh", fast="attention::quick_tanh(x)", instructions=2, relative_error=2**-11
)


def bind(text: object, declared: Mapping[str, str], taken: Collection[str], default: DType) -> Formula:
    """`taken` are the function's other parameters, and `default` is the type of an operand that names none."""
    expression = parse(text, "score")
    names = operand_names("score", expression, VARIABLES, declared, taken)
    for name in names:
        if name == "inf" and name not in declared:
            raise InputError("score: has no infinity; hide a key with -1e30, a mask or a bias")
        if name not in declared:
            raise InputError(
                f"score: {name!r} is not score, q_index or k_index; declare its axes, as in operands={{{name!r}: 'h'}}"
            )
    scalars = tuple(name for name in names if declared[name] == "scalar")
    operands = tuple(read_operand(name, declared[name], "bh", default) for name in names if name not in scalars)
    return Formula(expression, operands, scalars, is_integer=False, variables=VARIABLES)


def _is_worth_inverting(divisor: Node) -> bool:
    """Whether it is the same along a row, and not a number whose inverse float32 lacks."""
    is_extreme = isinstance(divisor, int | float) and not 1e-30 < abs(divisor) < 1e30
    return not (is_extreme or names_in(divisor) & {"score", "k_index"})


def quickened(formula: Formula, dtype: DType) -> Formula:
    """What kernels compute. Conditions stay as they are, since one more rounding could tip them."""

    def rewritten(node: Node) -> Node:
        if not isinstance(node, Call) or node.function.is_predicate:
            return node
        arguments = tuple(map(rewritten, node.arguments))
        if node.function.kind == "choice":
            return Call(node.function, (node.arguments[0], *arguments[1:]))
        if node.function.name == "divide" and _is_worth_inverting(arguments[1]):
            return Call(FUNCTIONS["multiply"], (arguments[0], Call(node.function, (1, arguments[1]))))
        return Call(QUICK_TANH if node.function.name == "tanh" and dtype.bits == 16 else node.function, arguments)

    return dataclasses.replace(formula, expression=rewritten(formula.expression))
