"""Runs nvcc in parallel."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cutlass_gen.core.rounding import ceil_div
from cutlass_gen.core.storage import digest
from cutlass_gen.core.target import Arch
from cutlass_gen.toolchain import binaries, ptxas
from cutlass_gen.toolchain.binaries import Compiled
from cutlass_gen.toolchain.capacity import MemoryBudget, parallel_jobs
from cutlass_gen.toolchain.discovery import Toolchain, compile_flags
from cutlass_gen.toolchain.processes import ProcessGroup, cancelled

_GLIBC_WORKAROUND = Path(__file__).parent / "glibc"
_HIDE_SYMBOLS = ("-Xcompiler", "-fPIC,-fvisibility=hidden")
# A probe leaves the CUDA runtime to the process that loads it, so that hundreds of probes share one copy.
_PROBE_FLAGS = ("-shared", "-cudart=none")
_LIBRARY_FLAGS = ("-shared", "-cudart=static", "-Xlinker", "--exclude-libs=ALL")
_BOTH_SIDES_AT_ONCE = ("--threads", "2")  # Preprocesses for the host and for the device side by side.
_SMALL_COMPILE = 700 * 2**20


@dataclass(frozen=True)
class Unit:
    """A self-contained source. Up to `together` units may be concatenated and compiled as one."""

    code: str
    together: int = 1
    memory: int = _SMALL_COMPILE  # Bytes that such a run needs.


@dataclass(frozen=True)
class Library:
    """It lasts as long as its compiler, whatever happens to the cache."""

    path: Path
    warnings: tuple[str, ...] = ()


class Compiler:
    """Use it in a `with`: leaving stops every nvcc that still runs."""

    def __init__(self, toolchain: Toolchain, arch: Arch, jobs: int | None = None) -> None:
        self._toolchain, self._cache_limit = toolchain, binaries.size_limit()
        self._has_compiled = False
        self._flags = [*compile_flags(arch), *_HIDE_SYMBOLS, *ptxas.FLAGS]
        self._jobs = self._job_count(jobs)
        self._memory = MemoryBudget()
        self._pool = ThreadPoolExecutor(self._jobs)
        self._probes: dict[str, Future[Library]] = {}
        self._lock = threading.Lock()
        self._processes = ProcessGroup()

    def _job_count(self, requested: int | None) -> int:
        return parallel_jobs(requested, _SMALL_COMPILE)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._processes.stop()
        self._pool.shutdown(cancel_futures=True)
        for future in self._probes.values():
            if not future.done():
                future.set_exception(cancelled())
        self._processes.close()
        if self._has_compiled:
            binaries.evict(self._cache_limit)

    def probes(self, units: Sequence[Unit]) -> list[Future[Library]]:
        """Starts compiling, in order, those that are not cached. Each future gives a library that holds its unit."""
        with self._lock:
            if self._processes.stopped:
                raise cancelled()
            missing = []
            for unit in units:
                if unit.code not in self._probes:
                    future = self._probes[unit.code] = Future()
                    if (cached := binaries.read(self._key(unit.code, *_PROBE_FLAGS))) is None:
                        missing.append(unit)
                    else:
                        future.set_result(self._keep(cached))
            for bundle in self._bundles(missing):
                self._pool.submit(self._compile_probes, bundle)
        return [self._probes[unit.code] for unit in units]

    def library(self, name: str, units: Sequence[Unit]) -> Compiled:
        """A shared library that depends on no other part of CUDA than the driver."""
        flags = (*_LIBRARY_FLAGS, "-Xlinker", f"-soname={name}")
        key = self._key(*(unit.code for unit in units), *flags)
        if (library := binaries.read(key)) is None:
            objects = list(self._pool.map(lambda bundle: self.compile(bundle, "-c"), self._bundles(units)))
            folders = (f"-L{folder}" for folder in self._toolchain.nvcc.library_folders)
            linked = self._run_nvcc({f"{index}.o": own.data for index, own in enumerate(objects)}, *flags, *folders)
            library = Compiled(linked.data, tuple(warning for own in objects for warning in own.warnings))
            binaries.store([key], library)
        return library

    def _key(self, *parts: str) -> str:
        return digest(self._toolchain.identity, *self._flags, *parts)

    def _bundles(self, units: Sequence[Unit]) -> Iterator[list[Unit]]:
        """Parsing headers is most of a compile, so units share runs."""
        alike = [unit for unit in units if unit.together > 1]
        spare_jobs = max(1, self._jobs - (len(units) - len(alike)) // 2)
        even_share = ceil_div(len(alike), spare_jobs)

        def size(unit: Unit) -> int:
            # Cores come in pairs that slow each other by more than a few more kernels do, so small runs use half.
            return min(unit.together, max(even_share, min(ceil_div(2 * len(alike), spare_jobs), unit.together // 2)))

        open_bundles: dict[int, list[Unit]] = {}
        bundles = []
        for unit in units:
            bundle = open_bundles.get(unit.together)
            if bundle is None or len(bundle) >= size(unit):
                bundle = open_bundles[unit.together] = []
                bundles.append(bundle)
            bundle.append(unit)
        return iter(bundles)

    def _compile_probes(self, bundle: Sequence[Unit]) -> None:
        keys = [self._key(unit.code, *_PROBE_FLAGS) for unit in bundle]
        try:
            compiled = self.compile(bundle, *_PROBE_FLAGS)
            binaries.store(keys, compiled)
            library = self._keep(compiled)
        except Exception as error:
            if len(bundle) == 1:
                self._probes[bundle[0].code].set_exception(error)
            else:
                for unit in bundle:  # Alone, each fails or succeeds on its own merits.
                    self._compile_probes([unit])
        else:
            for unit in bundle:
                self._probes[unit.code].set_result(library)

    def _keep(self, compiled: Compiled) -> Library:
        return Library(self._processes.keep(f"{digest(compiled.data)}.so", compiled.data), compiled.warnings)

    def compile(self, bundle: Sequence[Unit], *flags: str) -> Compiled:
        code = "\n".join(unit.code for unit in bundle)
        folders = (f"-I{folder}" for folder in (self._toolchain.cutlass, _GLIBC_WORKAROUND))
        with self._memory.reserve(max(unit.memory for unit in bundle)):
            # nvcc derives internal symbols from the file's name, and objects that are linked must not share them.
            return self._run_nvcc({f"{digest(code)}.cu": code.encode()}, *folders, *_BOTH_SIDES_AT_ONCE, *flags)

    def _run_nvcc(self, inputs: dict[str, bytes], *flags: str) -> Compiled:
        self._has_compiled = True
        data, messages = self._processes.run([self._toolchain.nvcc.path, *self._flags, *flags], inputs)
        return Compiled(data, ptxas.warnings_in(messages))
