"""The public functions."""

import functools
import os
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, cast, overload

from cutlass_gen.codegen.graphs import graph_source
from cutlass_gen.codegen.operations import operations_source
from cutlass_gen.codegen.source import Source, build_library, check_symbols
from cutlass_gen.codegen.variants import EntryPoint, compiled_archs
from cutlass_gen.core.checks import flag
from cutlass_gen.core.errors import InputError, SlowAttentionWarning
from cutlass_gen.core.names import default_module_name, module_name
from cutlass_gen.core.target import CPU, Arch, arch_to_tune
from cutlass_gen.graph import Graph, lowering
from cutlass_gen.graph.sharing import with_shared_writes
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

What = Operation | Graph | Sequence[Operation] | Sequence[Graph]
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
    def __call__(
        self, what: Sequence[Operation] | Sequence[Graph], *args: _Rest.args, **kwargs: _Rest.kwargs
    ) -> _ForMany: ...
    @overload
    def __call__(self, what: Graph, *args: _Rest.args, **kwargs: _Rest.kwargs) -> _ForGraph: ...


def _returns(
    one: type[_ForOne], many: type[_ForMany], graph: type[_ForGraph]
) -> Callable[[Callable[Concatenate[What, _Rest], object]], _Overloaded[_Rest, _ForOne, _ForMany, _ForGraph]]:
    """Tells type checkers what a function gives for each kind of `what`. It leaves the function as it is."""
    return lambda function: cast(Any, function)


def _graphs_in(what: object) -> list[Graph]:
    """Empty if it holds operations."""
    items = list(what) if isinstance(what, list | tuple) else [what]
    graphs = [item for item in items if isinstance(item, Graph)]
    if graphs and len(graphs) < len(items):
        raise InputError("what: a module holds graphs or operations, not both")
    if repeated := [name for name, count in Counter(graph.name for graph in graphs).items() if count > 1]:
        raise InputError(f"name: two graphs are called {repeated[0]!r}; each needs the name of its own C function")
    return graphs


def lower(
    what: object, fuse: bool, archs: Sequence[Arch], backend: str | None, is_plain: bool = False
) -> tuple[list[Graph], list[Operation]]:
    """The graphs, if it holds any, and the operations to tune, each with a name of its own."""
    gpus = [] if CPU in archs else compiled_archs(archs)
    given = with_shared_writes(_graphs_in(what))
    graphs = [lowering.lowered(own, flag("fuse", fuse), gpus, backend, is_plain) for own in given]
    return graphs, list(lowering.operations(*graphs).values()) if graphs else named_operations(what)


def _source(what: object, arch: object, name: str | None, fuse: bool, gpu: object, **selection: Any) -> Source:
    archs, backend = [CPU] if _graphs_in(what) and arch == CPU.name else target_archs(arch), selection["backend"]
    models = list(zip(archs, requested_models(archs, gpu), strict=True))
    graphs, ops = lower(what, fuse, archs, backend)
    if isinstance(what, Graph) and CPU not in archs and ops and not what._weights:  # The first release had no others.
        plain = functools.cache(lambda: lower(what, fuse, archs, backend, is_plain=True))
        suits = (suits_only_plain(ops, lambda: plain()[1], own, gpu=model, **selection) for own, model in models)
        if any(suits) and plain()[1] != ops:
            graphs, ops = plain()
    for message in (own for graph in graphs for own in graph._warnings):
        warnings.warn(message, SlowAttentionWarning, stacklevel=3)
    functions = [graph.name for graph in graphs] or [op.name for op in ops]
    module = default_module_name(functions) if name is None else module_name(name)
    check_symbols(module, functions)
    ops = [] if CPU in archs else ops
    by_arch = [select(ops, own, gpu=model, apart=not graphs, **selection) for own, model in models]
    entries = [EntryPoint.of(variants, backend) for variants in zip(*by_arch, strict=True)]
    return graph_source(module, graphs, archs, entries) if graphs else operations_source(module, archs, entries)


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
    graphs, ops = lower(what, fuse, (), backend)
    search = Search(effort, backend, jobs, budget, apart=not graphs, arch=arch)
    with executor_for(devices, ray, gpu) as executor:
        if graphs:  # Their operations depend on the architecture, which is known only now.
            _, ops = lower(what, fuse, [arch_to_tune(executor.gpu, arch)], backend)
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
    """A kernel, a graph's model, or a module of several. Profiles first if a GPU is present and nothing is cached."""
    check_jobs(jobs)
    selection = {"backend": backend, "config": config, "gpu": gpu, "require_tuned": require_tuned}
    module = Module(
        build_library(_source(what, arch, name, fuse, **selection, tune=flag("tune", tune), jobs=jobs), jobs)
    )
    return module[what.name] if isinstance(what, Operation | Graph) else module


def load(folder: str | os.PathLike[str]) -> Module:
    """Opens a built folder. Needs no nvcc."""
    return Module(BuiltLibrary.read(folder))
