"""Sources for the profiler: candidates, and the checkers of their results."""

from dataclasses import dataclass
from functools import lru_cache

from cutlass_gen.codegen.kernels import KernelText, launcher_unit
from cutlass_gen.codegen.rendering import render
from cutlass_gen.core.storage import digest
from cutlass_gen.core.target import Arch
from cutlass_gen.ops.config import Config
from cutlass_gen.ops.operation import Operation
from cutlass_gen.toolchain.compiler import Unit

# Stands for a checker's namespace while its text is digested. Users' names cannot hold two underscores in a row.
_UNNAMED_SCOPE = "unnamed__scope"
_CANDIDATES: dict[str, "Probe"] = {}  # One serves many sizes.


@dataclass(frozen=True)
class Probe:
    """Its exported names end in `scope`, which is unique to its text."""

    unit: Unit
    scope: str


@lru_cache(maxsize=4096)  # A search asks when it starts compiling, and again when it times.
def candidate_probe(op: Operation, config: Config, arch: Arch) -> Probe:
    """The kernel as it ships, behind an entry point that takes any sizes."""
    kernel = KernelText(op, config, config.plan(op, arch), arch)
    if (scope := kernel.scope) not in _CANDIDATES:
        code = kernel.alone + render("common/probe.cpp.j2", op=op, config=config, scope=scope)
        _CANDIDATES[scope] = Probe(launcher_unit(code, scope, {"kernel": kernel}), scope)
    return _CANDIDATES[scope]


def checker_probe(op: Operation) -> Probe:
    code = render(f"{op.family}/check.cu.j2", op=op, scope=_UNNAMED_SCOPE)
    scope = f"checker_{digest(code)}"
    return Probe(Unit(code.replace(_UNNAMED_SCOPE, scope)), scope)
