"""Lists an operation's legal configurations, and reads one that came from outside."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from cutlass_gen.errors import InputError, not_one_of
from cutlass_gen.ops import FAMILIES
from cutlass_gen.ops.config import BACKENDS, Config
from cutlass_gen.ops.operation import Operation
from cutlass_gen.target import Arch
from cutlass_gen.values import flag, one_of, whole_number


def backends(op: Operation, arch: Arch) -> list[str]:
    """The back ends that can run the operation."""
    return sorted({form.backend for form in FAMILIES[op.family].forms if form.refusal(op, arch) is None})


def usable_forms(op: Operation, arch: Arch, backend: str | None) -> list[type[Config]]:
    if backend is not None:
        one_of("backend", backend, BACKENDS)
    refusals = {form: form.refusal(op, arch) for form in FAMILIES[op.family].forms if backend in (None, form.backend)}
    if usable := [form for form, refusal in refusals.items() if refusal is None]:
        return usable
    reasons = "; ".join(dict.fromkeys(f"{form.backend} {refusal}" for form, refusal in refusals.items()))
    if others := backends(op, arch):
        reasons = reasons or f"there are no {backend} kernels for {op.kind}"
        raise InputError(f"backend: cannot run {op.name} on {arch.name}: {reasons}. Use {' or '.join(others)}.")
    raise InputError(f"arch: cannot run {op.name} on {arch.name}: {reasons}")


def ranked(op: Operation, arch: Arch, backend: str | None = None) -> dict[Config, float]:
    """Each candidate with its estimate, best first."""
    space = (config for form in usable_forms(op, arch, backend) for config in form.space(op, arch))
    estimates = {config: config.estimate(op, arch) for config in space if config.flaw(op, arch) is None}
    if not estimates:
        raise InputError(f"{', '.join(op.sizes)}: {op.name} is too large for one launch")
    return dict(sorted(estimates.items(), key=lambda item: item[1]))


def read_config(op: Operation, fields: object) -> Config:
    """Checks names and types only. Fields are numbers and flags, so none can carry text into a source."""
    if not isinstance(fields, Mapping):
        raise InputError(f"config: expected one of cg.candidates(op) or its JSON form, got {fields!r}")
    forms = {f"{known.backend} {known.form}": known for known in FAMILIES[op.family].forms}
    form = forms[one_of("config: backend and form", f"{fields.get('backend')} {fields.get('form')}", forms)]
    declared = form.declared_fields()
    values: dict[str, Any] = {}
    for name, value in fields.items():
        if name in declared:
            label = f"config: {name}"
            values[name] = flag(label, value) if declared[name].type is bool else whole_number(label, value, 0, 2**16)
        elif name not in ("backend", "form"):
            raise not_one_of("config", name, declared)
    if missing := [
        name for name, field in declared.items() if name not in values and field.default is dataclasses.MISSING
    ]:
        raise InputError(f"config: lacks {', '.join(missing)}")
    make: Callable[..., Config] = form
    return make(**values)


def legal_config(op: Operation, arch: Arch, fields: object) -> Config:
    config = read_config(op, fields)
    if reason := config.refusal(op, arch) or config.flaw(op, arch):
        raise InputError(f"config: cannot run {op.name} on {arch.name}: {config.backend} {reason}")
    return config
