"""The families of operations. A new family is a folder here, a folder of templates and an entry below."""

from collections.abc import Mapping
from typing import Any

from cutlass_gen.core.checks import one_of
from cutlass_gen.core.errors import InputError
from cutlass_gen.ops import attention, conv, gemm
from cutlass_gen.ops.operation import Operation

FAMILIES = {"gemm": gemm.FAMILY, "attention": attention.FAMILY, "conv": conv.FAMILY}
DESCRIPTIONS = {description.kind: description for family in FAMILIES.values() for description in family.descriptions}


def description_of(fields: Mapping[str, Any]) -> type[Operation]:
    if "op" not in fields:
        raise InputError(f"op: required; one of {', '.join(DESCRIPTIONS)}")
    return DESCRIPTIONS[one_of("op", fields["op"], DESCRIPTIONS)]


def from_dict(fields: Mapping[str, Any]) -> Operation:
    return description_of(fields)(**{name: value for name, value in fields.items() if name != "op"})
