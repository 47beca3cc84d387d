"""Binds an expression's names to operands: their axes and types."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cutlass_gen.core.errors import InputError
from cutlass_gen.core.tensor import OPERAND_DTYPES, DType, dtype_named
from cutlass_gen.expression.functions import CALLABLE_NAMES, ScalarFunction
from cutlass_gen.expression.syntax import Call, Leaf, Node, parse, unparse, walk

# The generated function's other parameters, and its one local variable.
_TAKEN = frozenset({"out", "batch", "m", "n", "k", "workspace", "workspace_bytes", "stream", "status"})
# They need no declaration. None stands for all of the output's axes.
STANDARD_OPERANDS = {"bias": "n", "residual": None, "alpha": "scalar", "beta": "scalar"}
# What an expression calls the sums that it finishes.
PLAIN, GATED = ("acc",), ("gate", "up")


@dataclass(frozen=True)
class Operand:
    """A tensor that the epilogue reads. With no axes, it is one element on the device."""

    name: str
    axes: str
    dtype: DType

    @property
    def is_matrix(self) -> bool:
        return self.axes.endswith("mn")


@dataclass(frozen=True)
class Epilogue:
    expression: Node
    operands: tuple[Operand, ...]
    scalars: tuple[str, ...]
    is_integer: bool  # Computed exactly in 64-bit integers rather than in float32.
    accumulators: tuple[str, ...] = PLAIN

    @property
    def text(self) -> str:
        return unparse(self.expression)

    @property
    def functions(self) -> list[ScalarFunction]:
        """Each function and operator that it uses, once."""
        return list(dict.fromkeys(node.function for node in walk(self.expression) if isinstance(node, Call)))

    @cached_property
    def instructions(self) -> int:
        calls = (node.function.instructions for node in walk(self.expression) if isinstance(node, Call))
        return sum(calls) + len(self.operands)

    @property
    def declarations(self) -> dict[str, str]:
        tensors = {operand.name: f"{operand.axes}:{operand.dtype.name}" for operand in self.operands}
        return tensors | dict.fromkeys(self.scalars, "scalar")

    def cpp(self, wrap_numbers: str = "{}") -> str:
        """The expression over its accumulators, and each operand's name with `_value`."""

        def leaf(node: Leaf) -> str:
            if isinstance(node, str):
                return node if node in self.accumulators else f"{node}_value"
            return wrap_numbers.format(f"Value({node})" if self.is_integer else f"{np.float32(node)!s}f")

        return unparse(self.expression, leaf, namespace="fn::")


def bind(
    text: object,
    declared: Mapping[str, str],
    *,
    axes: str,
    factors: Collection[str],
    inputs: DType,
    output: DType,
    accumulators: tuple[str, ...] = PLAIN,
) -> Epilogue:
    """`axes` are the output's, such as "bmn". `factors` name the main inputs."""
    expression = parse(text)
    names = sorted({node for node in walk(expression) if isinstance(node, str)} - {*accumulators}, key=_alphabetical)
    if "acc" in names:
        raise InputError(f"epilogue: {unparse(expression)!r} reads acc, but a gated product has gate and up instead")
    if accumulators == GATED and (taken := [name for name in declared if name in GATED]):
        raise InputError(f"operands: {taken[0]!r} is an accumulator of a gated product; choose another name")
    if unused := [name for name in declared if name not in names]:
        raise InputError(f"operands: {unused[0]!r} is not an operand of the epilogue {unparse(expression)!r}")
    specifications = {name: own or axes for name, own in STANDARD_OPERANDS.items()} | dict(declared)
    for name in names:
        if name in _TAKEN or name in factors:
            raise InputError(f"epilogue: {name!r} is taken by the generated function; choose another name")
        if name in CALLABLE_NAMES and name not in specifications:
            raise InputError(f"epilogue: {name} is a function; write {name}({accumulators[0]})")
        if name not in specifications:
            raise InputError(
                f"epilogue: {name!r} is not {', '.join(accumulators)}, bias, residual, alpha or beta; "
                f"declare its axes, as in operands={{{name!r}: 'n'}}" + ", or give a GEMM gated=True" * (name in GATED)
            )
    scalars = tuple(name for name in names if specifications[name] == "scalar")
    default = None if inputs.bits == 8 else output
    operands = tuple(_operand(name, specifications[name], axes, default) for name in names if name not in scalars)
    dtypes = (inputs, output, *(operand.dtype for operand in operands))
    is_integer = not scalars and all(dtype.is_integer for dtype in dtypes) and _keeps_integers(expression)
    return Epilogue(expression, operands, scalars, is_integer, accumulators)


def _alphabetical(name: str) -> tuple[str, str]:
    return name.lower(), name


def _keeps_integers(expression: Node) -> bool:
    return all(
        node.function.keeps_integers
        if isinstance(node, Call)
        else isinstance(node, str) or (isinstance(node, int) and node < 2**63)
        for node in walk(expression)
    )


def _operand(name: str, specification: str, output_axes: str, default: DType | None) -> Operand:
    axes, colon, dtype = specification.partition(":")
    if not specification or not re.fullmatch("".join(f"{axis}?" for axis in output_axes), axes):
        raise InputError(
            f"operands: {name} is {specification!r}; expected 'scalar', or axes out of {output_axes!r} in that order "
            "with an optional type, such as 'm:float32'"
        )
    if colon:
        return Operand(name, axes, dtype_named(f"operands: {name}", dtype, OPERAND_DTYPES))
    if default is None:
        raise InputError(f"operands: with 8-bit inputs {name} needs a type, as in {{{name!r}: '{axes}:float32'}}")
    return Operand(name, axes, default)
