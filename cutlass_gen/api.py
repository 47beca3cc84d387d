"""The public functions."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, overload

from cutlass_gen.building import draft, operations_in
from cutlass_gen.codegen.source import Source
from cutlass_gen.core.checks import flag
from cutlass_gen.core.errors import InputError
from cutlass_gen.graph import Graph
from cutlass_gen.ops.intervals import every_candidate
from cutlass_gen.ops.operation import Operation
from cutlass_gen.ops.ranged import AnyConfig
from cutlass_gen.profiler.executor import executor_for
from cutlass_gen.profiler.results import Result
from cutlass_gen.profiler.search import Search
from cutlass_gen.profiler.selection import select, target_arch
from cutlass_gen.runtime.kernel import Kernel
from cutlass_gen.runtime.model import Model
from cutlass_gen.runtime.module import Module
from cutlass_gen.toolchain.capacity import check_jobs

What = Operation | Sequence[Operation] | Graph
ArchName = str | int | None
GivenConfig = Mapping[str, Any] | Sequence[Any] | None


def candidates(op: Operation, arch: ArchName = None, backend: str | None = None) -> list[AnyConfig]:
    """Every legal configuration, best guess first."""
    if not isinstance(op, Operation):
        raise InputError(f"op: expected one operation such as cg.Gemm(...), got {op!r}")
    return list(every_candidate(op, target_arch(arch), backend))


def emit(
    what: What,
    arch: ArchName = None,
    backend: str | None = None,
    config: GivenConfig = None,
    *,
    name: str | None = None,
    gpu: str | None = None,
    require_tuned: bool = False,
    fuse: bool = True,
) -> Source:
    """Source for the cached winners, else the best guesses. Needs neither nvcc nor a GPU."""
    choose = partial(select, backend=backend, config=config, gpu=gpu, require_tuned=require_tuned, tune=False)
    return draft(what, arch, name, fuse, choose).source


@overload
def profile(
    what: Operation,
    effort: str = ...,
    backend: str | None = ...,
    jobs: int | None = ...,
    budget: float | None = ...,
    *,
    devices: Sequence[int] | None = ...,
    ray: str | None = ...,
    gpu: str | None = ...,
) -> Result: ...
@overload
def profile(
    what: Sequence[Operation] | Graph,
    effort: str = ...,
    backend: str | None = ...,
    jobs: int | None = ...,
    budget: float | None = ...,
    *,
    fuse: bool = ...,
    devices: Sequence[int] | None = ...,
    ray: str | None = ...,
    gpu: str | None = ...,
) -> dict[str, Result]: ...
def profile(
    what: What,
    effort: str = "default",
    backend: str | None = None,
    jobs: int | None = None,
    budget: float | None = None,
    *,
    fuse: bool = True,
    devices: Sequence[int] | None = None,
    ray: str | None = None,
    gpu: str | None = None,
) -> Result | dict[str, Result]:
    """Compiles, checks and times candidates, and caches the best. `budget` is in seconds."""
    ops = operations_in(what, fuse)
    search = Search(effort, backend, jobs, budget)
    with executor_for(devices, ray, gpu) as executor:
        results = search.run(ops, executor)
    return results[ops[0].name] if isinstance(what, Operation) else results


@overload
def build(
    what: Operation,
    arch: ArchName = ...,
    backend: str | None = ...,
    config: GivenConfig = ...,
    tune: bool = ...,
    *,
    name: str | None = ...,
    gpu: str | None = ...,
    require_tuned: bool = ...,
    jobs: int | None = ...,
) -> Kernel: ...
@overload
def build(
    what: Sequence[Operation],
    arch: ArchName = ...,
    backend: str | None = ...,
    config: GivenConfig = ...,
    tune: bool = ...,
    *,
    name: str | None = ...,
    gpu: str | None = ...,
    require_tuned: bool = ...,
    jobs: int | None = ...,
) -> Module: ...
@overload
def build(
    what: Graph,
    arch: ArchName = ...,
    backend: str | None = ...,
    config: GivenConfig = ...,
    tune: bool = ...,
    *,
    name: str | None = ...,
    gpu: str | None = ...,
    require_tuned: bool = ...,
    jobs: int | None = ...,
    fuse: bool = ...,
) -> Model: ...
def build(
    what: What,
    arch: ArchName = None,
    backend: str | None = None,
    config: GivenConfig = None,
    tune: bool = True,
    *,
    name: str | None = None,
    gpu: str | None = None,
    require_tuned: bool = False,
    jobs: int | None = None,
    fuse: bool = True,
) -> Any:
    """A kernel, a module of them, or a graph's model. Profiles first where a GPU is present and nothing is cached."""
    check_jobs(jobs)
    options: dict[str, Any] = {
        "backend": backend,
        "config": config,
        "gpu": gpu,
        "require_tuned": require_tuned,
        "jobs": jobs,
    }
    module = draft(what, arch, name, fuse, partial(select, **options, tune=flag("tune", tune))).compile(jobs)
    return module[what.name] if isinstance(what, Operation | Graph) else module
