"""Reads a configuration that came from outside."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from cutlass_gen.core.checks import flag, one_of, whole_number
from cutlass_gen.core.errors import InputError, not_one_of
from cutlass_gen.core.target import Arch
from cutlass_gen.ops import FAMILIES
from cutlass_gen.ops.config import Config
from cutlass_gen.ops.intervals import Choices
from cutlass_gen.ops.operation import Operation
from cutlass_gen.ops.ranged import AnyConfig, RangedConfig, Sizes, cases


def read_plain_config(op: Operation, fields: object) -> Config:
    """Checks names and types only. Fields are numbers and flags, so none can carry text into a source."""
    if not isinstance(fields, Mapping):
        raise InputError(f"config: expected one of cg.candidates(op) or its JSON form, got {fields!r}")
    kernels = {f"{known.backend} {known.form}": known for known in FAMILIES[op.family].kernels}
    kernel = kernels[one_of("config: backend and form", f"{fields.get('backend')} {fields.get('form')}", kernels)]
    declared = kernel.declared_fields()
    values: dict[str, Any] = {}
    for name, value in fields.items():
        if name in declared:
            label = f"config: {name}"
            values[name] = flag(label, value) if declared[name].type is bool else whole_number(label, value, 0, 2**16)
        elif name not in ("backend", "form"):
            raise not_one_of("config", name, declared)
    required = (name for name, field in declared.items() if field.default is dataclasses.MISSING)
    if missing := [name for name in required if name not in values]:
        raise InputError(f"config: lacks {', '.join(missing)}")
    make: Callable[..., Config] = kernel
    return make(**values)


def read_sizes(field: str, op: Operation, sizes: object) -> Sizes:
    if not isinstance(sizes, list | tuple) or len(sizes) != len(op.dims):
        raise InputError(f"{field}: expected a size for each of {[dim.name for dim in op.dims]}, got {sizes!r}")
    limits = zip(op.dims, sizes, op.largest_sizes, strict=True)
    return tuple(whole_number(f"{field}: {dim.name}", size, max(1, dim.low), high) for dim, size, high in limits)


def read_config(op: Operation, fields: object) -> AnyConfig:
    if not op.dims:
        return read_plain_config(op, fields)
    if not isinstance(fields, list | tuple) or not all(isinstance(p, list | tuple) and len(p) == 2 for p in fields):
        raise InputError(f"config: with ranges, expected pairs of upper sizes and a configuration, got {fields!r}")
    return RangedConfig.of((read_sizes("config", op, upper), read_plain_config(op, own)) for upper, own in fields)


def legal_config(op: Operation, arch: Arch, fields: object) -> AnyConfig:
    """With ranges, one plain configuration stands for all sizes."""
    if op.dims and isinstance(fields, Mapping):
        plain = read_plain_config(op, fields)
        config: AnyConfig = Choices(op, arch, plain.backend, [(op.largest_sizes, plain)]).finish()
    else:
        config = read_config(op, fields)
    cases(op, config, arch)
    return config
