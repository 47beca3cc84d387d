"""A kernel's own text, and the cubin that it becomes. The profiler and a module ask for the same one."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property

from cutlass_gen.codegen.rendering import TEMPLATES, inlined, render
from cutlass_gen.core.storage import digest
from cutlass_gen.core.target import Arch
from cutlass_gen.core.tensor import DType
from cutlass_gen.ops.config import Config, KernelPlan
from cutlass_gen.ops.operation import Operation
from cutlass_gen.toolchain.compiler import DeviceUnit, Unit


@dataclass(frozen=True)
class Wgmma:
    columns: int
    dtype: DType
    left_transposed: bool
    right_transposed: bool
    left_in_registers: bool = False

    @property
    def shape(self) -> str:
        return f"m64n{self.columns}k{self.dtype.elements_in(32)}"

    @property
    def name(self) -> str:
        left = "r" if self.left_in_registers else "nt"[self.left_transposed]
        return f"wgmma_{self.shape}_{left}{'nt'[self.right_transposed]}"


def operation_text(op: Operation, arch: Arch) -> str:
    return render(f"{op.family}/operation.cuh.j2", arch, op=op)


class KernelText:
    def __init__(self, op: Operation, config: Config, plan: KernelPlan, arch: Arch) -> None:
        self.op, self.config, self.arch = op, config, arch
        self.headers = config.headers_for(op)
        self.instructions: list[Wgmma] = []

        def wgmma(*fields: object, **named: object) -> str:
            self.instructions.append(Wgmma(*fields, **named))  # type: ignore[arg-type]
            return self.instructions[-1].name

        template = f"{op.family}/{config.form}.cuh.j2"
        self.text = render(template, arch, op=op, config=config, wgmma=wgmma, **plan.constants)

    @cached_property
    def digest(self) -> str:
        templates = source_digest(self.op.family, self.config.form, self.headers)
        return digest(self.arch.name, operation_text(self.op, self.arch), self.text, templates)[:16]

    @property
    def scope(self) -> str:
        return f"candidate_{self.digest}"

    @property
    def symbols(self) -> dict[str, str]:
        """Of its entries in the cubin."""
        return {entry: f"{entry}_{self.digest}" for entry in (*self.config.entries, *self.config.optional_launches)}

    @cached_property
    def alone(self) -> str:
        return definitions(self.scope, self.op, self.arch, {"kernel": self}, labelled=False)

    @cached_property
    def device_unit(self) -> DeviceUnit:
        code = self.alone + render("common/entries.cu.j2", scope=self.scope, symbols=self.symbols)
        cost, entries = self.config.compile_cost, tuple(self.symbols.values())
        return DeviceUnit(inlined(code), cost.together, cost.memory, f"cubin_{self.digest}", entries, self.arch.name)


def definitions(
    scope: str, op: Operation, arch: Arch, kernels: Mapping[str, KernelText], *more_headers: str, labelled: bool = True
) -> str:
    return render(
        "common/kernels.cuh.j2",
        scope=scope,
        headers=dict.fromkeys([*more_headers, *(name for own in kernels.values() for name in own.headers)]),
        operation=operation_text(op, arch),
        kernels=kernels,
        labels={name: own.config.label for name, own in kernels.items() if labelled},
        instructions=dict.fromkeys(wgmma for own in kernels.values() for wgmma in own.instructions),
    )


def launcher_unit(code: str, scope: str, kernels: Mapping[str, KernelText]) -> Unit:
    """The host's side of `code`, which launches these kernels from their cubins."""
    code = inlined(code + render("common/cubins.cpp.j2", scope=scope, kernels=kernels))
    costs = [kernel.config.compile_cost for kernel in kernels.values()]
    cubins = tuple(kernel.device_unit for kernel in kernels.values())
    if heavy := [cost for cost in costs if cost.launcher_needs_nvcc]:
        # Kernels past the number that one run is meant to hold add to its memory.
        memory = max(*(cost.memory for cost in heavy), sum(cost.memory // cost.together for cost in heavy))
        together = max(1, min(cost.together for cost in heavy) // len(heavy))
        return Unit(f"#ifndef __CUDA_ARCH__\n{code}#endif\n", together, memory, cubins)
    return Unit(code, min(cost.together for cost in costs), cubins=cubins, is_cuda=False)


def _template_texts(name: str) -> list[str]:
    text = (TEMPLATES / name).read_text()
    return [text, *(own for used in re.findall(r'"(\w+/[\w.]+\.j2)"', text) for own in _template_texts(used))]


@cache
def source_digest(family: str, form: str, header_names: tuple[str, ...]) -> str:
    """Changes with the templates and the headers of this kind of kernel, and with no others."""
    own = (f"{family}/operation.cuh.j2", f"{family}/{form}.cuh.j2", "common/kernels.cuh.j2", "common/entries.cu.j2")
    includes = "".join(f'#include "cutlass_gen_{name}.cuh"\n' for name in header_names)
    return digest(inlined(includes), *(text for name in own for text in _template_texts(name)))
