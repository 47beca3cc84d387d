"""Sources for the profiler: candidates, and the checkers of their results."""

from dataclasses import dataclass
from functools import cache, lru_cache

from cutlass_gen.codegen.operations import UNNAMED_SCOPE, render_kernel
from cutlass_gen.codegen.rendering import TEMPLATES, render
from cutlass_gen.core.storage import digest, folder_digest
from cutlass_gen.core.target import Arch
from cutlass_gen.ops import FAMILIES
from cutlass_gen.ops.config import Config
from cutlass_gen.ops.operation import Operation


@dataclass(frozen=True)
class Probe:
    """A source for the profiler. Its exported names end in `scope`, which is unique to its text."""

    code: str
    scope: str


@cache
def templates_digest(family: str) -> str:
    """Changes with any template that the family could use."""
    folders = ("common", "hopper", *FAMILIES[family].builds_on, family)
    return digest(*(folder_digest(TEMPLATES / folder) for folder in folders))


@lru_cache(maxsize=4096)  # A search asks when it starts compiling, and again when it times.
def candidate_probe(op: Operation, config: Config, arch: Arch) -> Probe:
    """The kernel as it ships, behind an entry point that takes any sizes."""
    plan = config.plan(op, arch)
    scope = f"candidate_{digest(render_kernel(op, config, plan, arch))}"
    entry_point = render("common/probe.cu.j2", op=op, config=config, scope=scope)
    return Probe(render_kernel(op, config, plan, arch, scope) + entry_point, scope)


def checker_probe(op: Operation) -> Probe:
    template = f"{op.family}/check.cu.j2"
    scope = f"checker_{digest(render(template, op=op, scope=UNNAMED_SCOPE))}"
    return Probe(render(template, op=op, scope=scope), scope)
