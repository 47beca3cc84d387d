"""Binds an epilogue's names to operands."""

from collections.abc import Collection, Mapping

from cutlass_gen.core.errors import InputError
from cutlass_gen.core.frozen import FrozenDict
from cutlass_gen.core.tensor import DType
from cutlass_gen.expression.formula import Formula, operand_names, read_operand
from cutlass_gen.expression.syntax import Call, Node, names_in, parse, unparse, walk

# The generated function's other parameters, and its one local variable.
_TAKEN = frozenset({"out", "batch", "m", "n", "k", "workspace", "workspace_bytes", "stream", "status"})
# They need no declaration. None stands for all of the output's axes.
STANDARD_OPERANDS = {"bias": "n", "residual": None, "alpha": "scalar", "beta": "scalar"}
# What an expression calls the sums that it finishes.
PLAIN, GATED = ("acc",), ("gate", "up")


def bind(
    text: object,
    declared: Mapping[str, str],
    *,
    axes: str,
    factors: Collection[str],
    inputs: DType,
    output: DType,
    accumulators: tuple[str, ...] = PLAIN,
    standard: Mapping[str, str] = FrozenDict(),
) -> Formula:
    """`axes` are the output's, such as "bmn". `factors` name the product's inputs. `standard` gives other axes."""
    expression = parse(text)
    if accumulators == GATED and "acc" in names_in(expression):
        raise InputError(f"epilogue: {unparse(expression)!r} reads acc, but a gated product has gate and up instead")
    names = operand_names("epilogue", expression, accumulators, declared, _TAKEN | {*factors})
    specifications = {name: own or axes for name, own in STANDARD_OPERANDS.items()} | {**standard, **declared}
    for name in names:
        if name not in specifications:
            raise InputError(
                f"epilogue: {name!r} is not {', '.join(accumulators)}, bias, residual, alpha or beta; "
                f"declare its axes, as in operands={{{name!r}: 'n'}}" + ", or give a GEMM gated=True" * (name in GATED)
            )
    scalars = tuple(name for name in names if specifications[name] == "scalar")
    default = None if inputs.bits == 8 else output
    operands = tuple(read_operand(name, specifications[name], axes, default) for name in names if name not in scalars)
    dtypes = (inputs, output, *(operand.dtype for operand in operands))
    is_integer = not scalars and all(dtype.is_integer for dtype in dtypes) and _keeps_integers(expression)
    return Formula(expression, operands, scalars, is_integer, accumulators)


def _keeps_integers(expression: Node) -> bool:
    return all(
        node.function.keeps_integers
        if isinstance(node, Call)
        else isinstance(node, str) or (isinstance(node, int) and node < 2**63)
        for node in walk(expression)
    )
