"""Runs compilers in parallel. Device code becomes one cubin for each kernel, which each library that uses it embeds."""

import contextlib
import platform
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from cutlass_gen.core.sizes import ceil_div
from cutlass_gen.core.storage import digest
from cutlass_gen.core.target import CPU, Arch
from cutlass_gen.toolchain import binaries, ptxas
from cutlass_gen.toolchain.binaries import Compiled
from cutlass_gen.toolchain.capacity import MemoryBudget, parallel_jobs
from cutlass_gen.toolchain.discovery import Toolchain, arch_flags, compile_flags, find_host_compiler, output_of
from cutlass_gen.toolchain.processes import ProcessGroup, cancelled

_GLIBC_WORKAROUND = Path(__file__).parent / "glibc"
_HIDE_SYMBOLS = ("-Xcompiler", "-fPIC,-fvisibility=hidden")
_LINK_FLAGS = ("-shared", "--no-device-link")
# A probe leaves the CUDA runtime to the process that loads it, so that hundreds of probes share one copy.
_PROBE_FLAGS = (*_LINK_FLAGS, "-cudart=none")
_LIBRARY_FLAGS = (*_LINK_FLAGS, "-cudart=static", "-Xlinker", "--exclude-libs=ALL")
_HOST_FLAGS = ("-c", "-DCUTLASS_GEN_CUBINS", "--threads", "2")  # Preprocesses for both sides at once.
_SMALL_COMPILE = 700 * 2**20


@dataclass(frozen=True)
class DeviceUnit:
    """A self-contained source. Up to `together` units may be concatenated and compiled as one."""

    code: str
    together: int
    memory: int  # Bytes that such a run needs.
    symbol: str  # Under which a library holds its cubin.
    entries: tuple[str, ...]
    arch: str


@dataclass(frozen=True)
class Unit:
    """The same for the host's side, with the cubins that it refers to."""

    code: str
    together: int = 1
    memory: int = _SMALL_COMPILE
    cubins: tuple[DeviceUnit, ...] = ()
    is_cuda: bool = True  # Otherwise only the host's compiler sees it.


AnyUnit = TypeVar("AnyUnit", DeviceUnit, Unit)
Output = TypeVar("Output")


def _source_file(bundle: Sequence[DeviceUnit | Unit]) -> dict[str, bytes]:
    """nvcc derives internal symbols from a file's name, and objects that are linked must not share them."""
    code = "\n".join(unit.code for unit in bundle)
    return {f"{digest(code)}.{'cu' if getattr(bundle[0], 'is_cuda', True) else 'cpp'}": code.encode()}


def _embedding(cubins: Mapping[DeviceUnit, Compiled]) -> dict[str, bytes]:
    """Files that define the cubins' symbols."""
    symbols = [unit.symbol for unit in cubins]
    lines = (f'.global {name}; .hidden {name}; .balign 64; {name}: .incbin \\"{name}.bin\\"' for name in symbols)
    code = "".join(f'__asm__(".pushsection .rodata; {line}; .popsection");\n' for line in lines)
    files = {f"{unit.symbol}.bin": own.data for unit, own in cubins.items()}
    return files | {"cubins.c": code.encode()} if files else {}


@dataclass(frozen=True)
class Library:
    """It lasts as long as its compiler, whatever happens to the cache."""

    path: Path
    warnings: tuple[str, ...] = ()


class Compiler:
    """Use it in a `with`: leaving stops every nvcc that still runs."""

    def __init__(self, toolchain: Toolchain, archs: Arch | Sequence[Arch], jobs: int | None = None) -> None:
        self._archs = {arch.name: arch for arch in ([archs] if isinstance(archs, Arch) else archs)}
        for arch in self._archs.values():
            toolchain.nvcc.check_knows(arch)
        self._toolchain, self._cache_limit = toolchain, binaries.size_limit()
        self._has_compiled = False
        # The level is the host's. Launchers gain nothing from a higher one, and take half as long again to compile.
        self._flags = [*(flag.replace("-O3", "-O1") for flag in compile_flags()), *_HIDE_SYMBOLS, *ptxas.FLAGS]
        self._for_all_archs = arch_flags(*self._archs.values())
        self._jobs = self._job_count(jobs)
        self._memory = MemoryBudget()
        self._pool = ThreadPoolExecutor(self._jobs)
        self._unfinished: list[Future[Any]] = []
        self._probes: dict[str, Future[Library]] = {}
        self._cubins: dict[DeviceUnit, Compiled] = {}
        self._lock = threading.RLock()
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
                self._start(partial(self._compile_probes, bundle))
        return [self._probes[unit.code] for unit in units]

    def library(self, name: str, units: Sequence[Unit]) -> Compiled:
        """A shared library that depends on no other part of CUDA than the driver."""
        flags = (*_LIBRARY_FLAGS, "-Xlinker", f"-soname={name}")
        key = self._key(*(unit.code for unit in units), *flags)
        if (library := binaries.read(key)) is None:
            with self._lock:
                bundles = self._bundles(self._missing_cubins(units))
                device = [self._start(partial(self._compile_cubins, bundle)) for bundle in bundles]
                host = [self._start(partial(self._compile_host, bundle)).result for bundle in self._bundles(units)]
            for future in device:
                future.result()
            folders = (f"-L{folder}" for folder in self._toolchain.nvcc.library_folders)
            library = self._link(units, host, *flags, *folders)
            binaries.store([key], library)
        return library

    def _start(self, step: Callable[[], Output]) -> Future[Output]:
        with self._lock:
            if self._processes.stopped:
                raise cancelled()
            self._unfinished.append(future := self._pool.submit(step))
        return future

    def _if_idle(self, step: Callable[[], Output]) -> Callable[[], Output]:
        """Starts a step if a job is free. Otherwise it runs when its result is asked for."""
        with self._lock:
            self._unfinished = [future for future in self._unfinished if not future.done()]
            return self._start(step).result if len(self._unfinished) < self._jobs else step

    def _key(self, *parts: str) -> str:
        return digest(self._toolchain.identity, *self._flags, *self._for_all_archs, *parts)

    def _cubin_key(self, kernel: DeviceUnit) -> str:
        return digest(self._toolchain.identity, *self._flags, *self._archs[kernel.arch].gencodes, kernel.code)

    def _bundles(self, units: Sequence[AnyUnit]) -> list[list[AnyUnit]]:
        """Parsing headers is most of a compile, so units share runs."""
        alike = [unit for unit in units if unit.together > 1]
        spare_jobs = max(1, self._jobs - (len(units) - len(alike)) // 2)
        even_share = ceil_div(len(alike), spare_jobs)

        def size(unit: AnyUnit) -> int:
            # Cores come in pairs that slow each other by more than a few more kernels do, so small runs use half.
            return min(unit.together, max(even_share, min(ceil_div(2 * len(alike), spare_jobs), unit.together // 2)))

        open_bundles: dict[object, list[AnyUnit]] = {}
        bundles = []
        for unit in units:
            bundle = open_bundles.get(kind := (unit.together, unit.is_cuda if isinstance(unit, Unit) else unit.arch))
            if bundle is None or len(bundle) >= size(unit):
                bundle = open_bundles[kind] = []
                bundles.append(bundle)
            bundle.append(unit)
        return bundles

    def _compile_probes(self, bundle: Sequence[Unit]) -> None:
        keys = [self._key(unit.code, *_PROBE_FLAGS) for unit in bundle]
        try:
            host = self._if_idle(partial(self._compile_host, bundle))
            if missing := self._missing_cubins(bundle):
                self._compile_cubins(missing)
            compiled = self._link(bundle, [host], *_PROBE_FLAGS)
            binaries.store(keys, compiled)
            library = self._keep(compiled)
        except Exception as error:
            if self._processes.stopped:
                return  # Leaving fails them all alike, whichever step was cut off.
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

    def _missing_cubins(self, units: Sequence[Unit]) -> list[DeviceUnit]:
        """Takes what the cache has, and returns the rest."""
        kernels = dict.fromkeys(kernel for unit in units for kernel in unit.cubins)
        for kernel in kernels:
            if kernel not in self._cubins and (cached := binaries.read(self._cubin_key(kernel))):
                self._cubins[kernel] = cached
        return [kernel for kernel in kernels if kernel not in self._cubins]

    def _compile_cubins(self, bundle: Sequence[DeviceUnit]) -> None:
        """They share the front end's work, and then ptxas takes each by itself."""
        arch = self._archs[bundle[0].arch]
        shared = self.run(_source_file(bundle), max(kernel.memory for kernel in bundle), "-ptx", arch.gencodes[0]).data

        def assemble(kernel: DeviceUnit) -> None:
            own = {"kernel.ptx": ptxas.only_entries(shared, kernel.entries)}
            # A fatbin holds the PTX as well, for later GPUs.
            self._cubins[kernel] = self.run(
                own, _SMALL_COMPILE, "-fatbin" if arch.is_portable else "-cubin", *arch.gencodes
            )
            binaries.store([self._cubin_key(kernel)], self._cubins[kernel])

        others = [self._if_idle(partial(assemble, kernel)) for kernel in bundle[1:]]
        assemble(bundle[0])
        for finish in others:
            finish()

    def _compile_host(self, bundle: Sequence[Unit]) -> Compiled:
        return self.run(_source_file(bundle), max(unit.memory for unit in bundle), *_HOST_FLAGS, *self._for_all_archs)

    def _link(self, units: Sequence[Unit], host: Sequence[Callable[[], Compiled]], *flags: str) -> Compiled:
        objects = {f"{index}.o": finish() for index, finish in enumerate(host)}
        cubins = {kernel: self._cubins[kernel] for unit in units for kernel in unit.cubins}
        inputs = {name: own.data for name, own in objects.items()} | _embedding(cubins)
        warnings = tuple(warning for part in (*cubins.values(), *objects.values()) for warning in part.warnings)
        self._has_compiled = True
        return Compiled(self.run(inputs, _SMALL_COMPILE, *flags, *self._for_all_archs).data, warnings)

    def run(self, inputs: Mapping[str, bytes], memory: int, *flags: str) -> Compiled:
        """The one step that a cluster may take elsewhere."""
        folders = (f"-I{folder}" for folder in (self._toolchain.cutlass, _GLIBC_WORKAROUND))
        sources = (name for name in inputs if not name.endswith(".bin"))
        command = [str(self._toolchain.nvcc.path), *self._flags, *folders, *flags, *sources]
        with self._memory.reserve(memory):
            data, messages = self._processes.run(command, inputs)
        return Compiled(data, ptxas.warnings_in(messages))


def host_library(name: str, code: str) -> Compiled:
    """Plain C++, for graphs that run on the CPU. It needs nothing of CUDA."""
    compiler = find_host_compiler()
    flags = [*compile_flags(CPU), "-shared", "-fPIC", "-fvisibility=hidden", f"-Wl,-soname={name}"]
    key = digest(output_of(compiler, "--version"), platform.machine(), *flags, code)
    if (library := binaries.read(key)) is None:
        with contextlib.closing(ProcessGroup()) as processes:
            library = Compiled(processes.run([compiler, *flags, "source.cpp"], {"source.cpp": code.encode()})[0])
        binaries.store([key], library)
        binaries.evict(binaries.size_limit())
    return library
