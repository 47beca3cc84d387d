"""An expression whose names are bound to operands, with their axes and types."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cutlass_gen.core.errors import InputError
from cutlass_gen.core.frozen import FrozenDict
from cutlass_gen.core.tensor import OPERAND_DTYPES, DType, dtype_named
from cutlass_gen.expression.functions import CALLABLE_NAMES, ScalarFunction
from cutlass_gen.expression.syntax import Call, Leaf, Node, names_in, unparse, walk


@dataclass(frozen=True)
class Operand:
    """A tensor that a formula reads. With no axes, it is one element on the device."""

    name: str
    axes: str
    dtype: DType

    @property
    def is_matrix(self) -> bool:
        return self.axes.endswith("mn")


@dataclass(frozen=True)
class Formula:
    expression: Node
    operands: tuple[Operand, ...]
    scalars: tuple[str, ...]
    is_integer: bool  # Computed exactly in 64-bit integers rather than in float32.
    variables: tuple[str, ...]  # The names whose values the kernel supplies.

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
        """The expression over its variables, and each operand's name with `_value`."""

        def leaf(node: Leaf) -> str:
            if isinstance(node, str):
                return node if node in self.variables else f"{node}_value"
            return wrap_numbers.format(f"Value({node})" if self.is_integer else f"{np.float32(node)!s}f")

        return unparse(self.expression, leaf, namespace="fn::")


def alphabetical(name: str) -> tuple[str, str]:
    return name.lower(), name


def operand_names(
    field: str, expression: Node, variables: tuple[str, ...], declared: Collection[str], taken: Collection[str]
) -> list[str]:
    """Alphabetically. `taken` are the generated function's other names."""
    names = sorted(names_in(expression) - {*variables}, key=alphabetical)
    for name in (*names, *declared):
        if name in taken:
            raise InputError(f"{field}: {name!r} is taken by the generated function; choose another name")
        if name in variables:
            raise InputError(f"operands: {name!r} is supplied by the kernel; choose another name")
        if name not in names:
            raise InputError(f"operands: {name!r} is not an operand of the {field} {unparse(expression)!r}")
        if name in CALLABLE_NAMES and name not in declared:
            raise InputError(f"{field}: {name} is a function; write {name}({variables[0]})")
    return names


def read_declarations(declared: object, example: Mapping[str, str]) -> Mapping[str, str] | None:
    if declared is None:
        return None
    if not isinstance(declared, Mapping) or not all(isinstance(own, str) for own in declared.values()):
        raise InputError(f"operands: expected names and axes such as {example}, got {declared!r}")
    return FrozenDict(declared) or None


def read_operand(name: str, specification: str, output_axes: str, default: DType | None) -> Operand:
    axes, colon, dtype = specification.partition(":")
    if not specification or not re.fullmatch("".join(f"{axis}?" for axis in output_axes), axes):
        raise InputError(
            f"operands: {name} is {specification!r}; expected 'scalar', or axes out of {output_axes!r} in that order "
            f"with an optional type, such as '{output_axes[-2]}:float32'"
        )
    if colon:
        return Operand(name, axes, dtype_named(f"operands: {name}", dtype, OPERAND_DTYPES))
    if default is None:
        raise InputError(f"operands: with 8-bit inputs {name} needs a type, as in {{{name!r}: '{axes}:float32'}}")
    return Operand(name, axes, default)
