"""The public functions."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, overload

from cutlass_gen import emitter
from cutlass_gen.emitter import Entry
from cutlass_gen.errors import DeviceError, InputError
from cutlass_gen.names import module_name, module_name_from
from cutlass_gen.ops.config import BACKENDS
from cutlass_gen.ops.intervals import every_candidate
from cutlass_gen.ops.operation import Operation
from cutlass_gen.ops.ranged import AnyConfig
from cutlass_gen.output import library_file
from cutlass_gen.profiler.results import EFFORTS, Result
from cutlass_gen.profiler.search import Search
from cutlass_gen.runtime import driver
from cutlass_gen.runtime.kernel import Kernel
from cutlass_gen.runtime.manifest import Export, Manifest
from cutlass_gen.runtime.module import Module
from cutlass_gen.selection import arch_of, named_operations, select, target_arch
from cutlass_gen.source import Source
from cutlass_gen.storage import digest
from cutlass_gen.toolchain.compiler import Compiler, Unit
from cutlass_gen.toolchain.discovery import find_toolchain
from cutlass_gen.values import flag, one_of, whole_number

What = Operation | Sequence[Operation]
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
) -> Source:
    """Source for the cached winners, else the best guesses. Needs neither nvcc nor a GPU."""
    ops = named_operations(what)
    module = _module_name(ops, name)
    entries = select(
        ops, target_arch(arch), backend=backend, config=config, gpu=gpu, require_tuned=require_tuned, tune=False
    )
    return Source(module, entries)


@overload
def profile(
    what: Operation, effort: str = ..., backend: str | None = ..., jobs: int | None = ..., budget: float | None = ...
) -> Result: ...
@overload
def profile(
    what: Sequence[Operation],
    effort: str = ...,
    backend: str | None = ...,
    jobs: int | None = ...,
    budget: float | None = ...,
) -> dict[str, Result]: ...
def profile(
    what: What,
    effort: str = "default",
    backend: str | None = None,
    jobs: int | None = None,
    budget: float | None = None,
) -> Result | dict[str, Result]:
    """Compiles, checks and times candidates on the current GPU, and caches the best. `budget` is in seconds."""
    ops = named_operations(what)
    one_of("effort", effort, EFFORTS)
    if backend is not None:
        one_of("backend", backend, BACKENDS)
    _check_jobs(jobs)
    if budget is not None and not (isinstance(budget, numbers.Real) and 0 <= budget < math.inf):
        raise InputError(f"budget: expected a number of seconds, got {budget!r}")
    try:
        gpu = driver.current_gpu()
    except DeviceError as error:
        raise DeviceError(f"profiling needs a GPU, and {error}. `generate` and `build` work without one.") from None
    results = Search(gpu, arch_of(gpu), effort, backend, jobs, budget).run(ops)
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
) -> Kernel | Module:
    """A callable kernel, or a module of them. Profiles first where a GPU is present and nothing is cached."""
    ops = named_operations(what)
    module = _module_name(ops, name)
    _check_jobs(jobs)
    entries = select(
        ops,
        target_arch(arch),
        backend=backend,
        config=config,
        gpu=gpu,
        require_tuned=require_tuned,
        tune=flag("tune", tune),
        jobs=jobs,
    )
    built = _compile_module(module, entries, jobs)
    return built[ops[0].name] if isinstance(what, Operation) else built


def _module_name(ops: Sequence[Operation], name: str | None) -> str:
    if name is None:
        name = module_name_from(ops[0].name) if len(ops) == 1 else "kernels"
    emitter.check_symbols(module_name(name), ops)
    return name


def _check_jobs(jobs: int | None) -> None:
    if jobs is not None:
        whole_number("jobs", jobs, 1, 4096)


def _compile_module(name: str, entries: Sequence[Entry], jobs: int | None) -> Module:
    source, arch = Source(name, entries), entries[0].arch
    sources = source._sources
    with Compiler(find_toolchain(), arch, max(file.cost.memory for file in sources.values()), jobs) as compiler:
        library = compiler.library(
            library_file(name), [Unit(file.code, file.cost.together) for file in sources.values()]
        )
    texts = source.files | {"CMakeLists.txt": emitter.module_cmake(name, sources, arch, source.flags)}
    files = {file: text.encode() for file, text in texts.items()} | {library_file(name): library}
    exports = tuple(Export(e.op, e.config, e.tuned, e.workspace_size, e.alignments) for e in entries)
    return Module(Manifest(name, arch, exports, tuple(files), digest(library)), files)
