"""The public functions."""

import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, cast, overload

from cutlass_gen.codegen.graphs import graph_source
from cutlass_gen.codegen.operations import operations_source
from cutlass_gen.codegen.source import Source, build_library, check_symbols
from cutlass_gen.codegen.variants import EntryPoint
from cutlass_gen.core.checks import flag
from cutlass_gen.core.errors import InputError, SlowAttentionWarning
from cutlass_gen.core.names import default_module_name, module_name
from cutlass_gen.core.target import CPU, Arch, arch_to_tune
from cutlass_gen.graph import Graph, plan
from cutlass_gen.ops.intervals import every_candidate
from cutlass_gen.ops.operation import Operation
from cutlass_gen.ops.ranged import AnyConfig
from cutlass_gen.profiler.results import Result
from cutlass_gen.profiler.search import Search, executor_for
from cutlass_gen.profiler.selection import (
    named_operations,
    requested_models,
    select,
    suits_only_plain,
    target_arch,
    target_archs,
)
from cutlass_gen.runtime.library import BuiltLibrary
from cutlass_gen.runtime.module import Kernel, Model, Module
from cutlass_gen.toolchain.capacity import check_jobs

What = Operation | Sequence[Operation] | Graph
ArchName = str | int | None
GivenConfig = Mapping[str, Any] | Sequence[Any] | None

_Rest = ParamSpec("_Rest")
_ForOne = TypeVar("_ForOne", covariant=True)
_ForMany = TypeVar("_ForMany", covariant=True)
_ForGraph = TypeVar("_ForGraph", covariant=True)


class _Overloaded(Protocol[_Rest, _ForOne, _ForMany, _ForGraph]):
    @overload
    def __call__(self, what: Operation, *args: _Rest.args, **kwargs: _Rest.kwargs) -> _ForOne: ...
    @overload
    def __call__(self, what: Sequence[Operation], *args: _Rest.args, **kwargs: _Rest.kwargs) -> _ForMany: ...
    @overload
    def __call__(self, what: Graph, *args: _Rest.args, **kwargs: _Rest.kwargs) -> _ForGraph: ...


def _returns(
    one: type[_ForOne], many: type[_ForMany], graph: type[_ForGraph]
) -> Callable[[Callable[Concatenate[What, _Rest], object]], _Overloaded[_Rest, _ForOne, _ForMany, _ForGraph]]:
    """Tells type checkers what a function gives for each kind of `what`. It leaves the function as it is."""
    return lambda function: cast(Any, function)


def _lower(
    what: object, fuse: bool, archs: Sequence[Arch], backend: str | None, is_plain: bool = False
) -> tuple[Graph | None, list[Operation]]:
    """The graph, if it is one, and the operations to tune, each with a name of its own."""
    if not isinstance(what, Graph):
        return None, named_operations(what)
    graph = plan.lowered(what, flag("fuse", fuse), archs, backend, is_plain)
    return graph, list(plan.operations(graph).values())


def _source(what: object, arch: object, name: str | None, fuse: bool, gpu: object, **selection: Any) -> Source:
    archs, backend = [CPU] if isinstance(what, Graph) and arch == CPU.name else target_archs(arch), selection["backend"]
    models = list(zip(archs, requested_models(archs, gpu), strict=True))
    graph, ops = _lower(what, fuse, archs, backend)
    if graph and CPU not in archs and ops and not graph._weights:  # The first release had no weights.
        plain = functools.cache(lambda: _lower(what, fuse, archs, backend, is_plain=True))
        suits = (suits_only_plain(ops, lambda: plain()[1], own, gpu=model, **selection) for own, model in models)
        if any(suits) and plain()[1] != ops:
            graph, ops = plain()
    for message in graph._warnings if graph else ():
        warnings.warn(message, SlowAttentionWarning, stacklevel=3)
    functions = [graph.name] if graph else [op.name for op in ops]
    module = default_module_name(functions) if name is None else module_name(name)
    check_symbols(module, functions)
    ops = [] if CPU in archs else ops
    by_arch = [select(ops, own, gpu=model, apart=graph is None, **selection) for own, model in models]
    entries = [EntryPoint.of(variants, backend) for variants in zip(*by_arch, strict=True)]
    return graph_source(module, graph, archs, entries) if graph else operations_source(module, archs, entries)


def candidates(op: Operation, arch: ArchName = None, backend: str | None = None) -> list[AnyConfig]:
    """Every legal configuration, best guess first."""
    if not isinstance(op, Operation):
        raise InputError(f"op: expected one operation such as cg.Gemm(...), got {op!r}")
    return list(every_candidate(op, target_arch(arch), backend))


def emit(
    what: What,
    arch: ArchName | Sequence[str | int] = None,
    backend: str | None = None,
    config: GivenConfig = None,
    *,
    name: str | None = None,
    gpu: str | Sequence[str] | None = None,
    require_tuned: bool = False,
    fuse: bool = True,
) -> Source:
    """Source for the cached winners, else the best guesses. Needs neither nvcc nor a GPU."""
    return _source(what, arch, name, fuse, backend=backend, config=config, gpu=gpu, require_tuned=require_tuned)


@_returns(Result, dict[str, Result], dict[str, Result])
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
    arch: ArchName = None,
) -> Result | dict[str, Result]:
    """Compiles, checks and times candidates, and caches the best.

    `budget` is in seconds. `arch` may be an earlier architecture, whose code the GPU runs.
    """
    graph, ops = _lower(what, fuse, (), backend)
    search = Search(effort, backend, jobs, budget, apart=graph is None, arch=arch)
    with executor_for(devices, ray, gpu) as executor:
        if graph:  # Its operations depend on the architecture, which is known only now.
            _, ops = _lower(what, fuse, [arch_to_tune(executor.gpu, arch)], backend)
        results = search.run(ops, executor)
    return results[ops[0].name] if isinstance(what, Operation) else results


@_returns(Kernel, Module, Model)
def build(
    what: What,
    arch: ArchName | Sequence[str | int] = None,
    backend: str | None = None,
    config: GivenConfig = None,
    tune: bool = True,
    *,
    name: str | None = None,
    gpu: str | Sequence[str] | None = None,
    require_tuned: bool = False,
    jobs: int | None = None,
    fuse: bool = True,
) -> Any:
    """A kernel, a module of them, or a graph's model. Profiles first where a GPU is present and nothing is cached."""
    check_jobs(jobs)
    selection = {"backend": backend, "config": config, "gpu": gpu, "require_tuned": require_tuned}
    module = Module(
        build_library(_source(what, arch, name, fuse, **selection, tune=flag("tune", tune), jobs=jobs), jobs)
    )
    return module[what.name] if isinstance(what, Operation | Graph) else module


def load(folder: str | os.PathLike[str]) -> Module:
    """Opens a built folder. Needs no nvcc."""
    return Module(BuiltLibrary.read(folder))
