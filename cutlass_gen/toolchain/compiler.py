"""Runs nvcc in parallel."""

import contextlib
import os
import re
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cutlass_gen.errors import CompileError, CompilerKilledError
from cutlass_gen.storage import digest, writing_to
from cutlass_gen.target import Arch
from cutlass_gen.toolchain import binaries
from cutlass_gen.toolchain.capacity import MemoryBudget, parallel_jobs
from cutlass_gen.toolchain.discovery import Toolchain, compile_flags
from cutlass_gen.values import ceil_div

_HIDE_SYMBOLS = ("-Xcompiler", "-fPIC,-fvisibility=hidden")
# A probe leaves the CUDA runtime to the process that loads it, so that hundreds of probes share one copy.
_PROBE_FLAGS = ("-shared", "-cudart=none")
_LIBRARY_FLAGS = ("-shared", "-cudart=static", "-Xlinker", "--exclude-libs=ALL")
_BOTH_SIDES_AT_ONCE = ("--threads", "2")  # Preprocesses for the host and for the device side by side.
_SMALL_COMPILE = 700 * 2**20
# The front ends grow their heaps page by page. Large pages save a seventh of their time.
_QUICKER_HEAP = {"GLIBC_TUNABLES": f"glibc.malloc.hugetlb=1:glibc.malloc.top_pad={2**26}"}


@dataclass(frozen=True)
class Unit:
    """A self-contained source. Up to `together` units may be concatenated and compiled as one."""

    code: str
    together: int = 1
    memory: int = _SMALL_COMPILE  # Bytes that such a run needs.


class Compiler:
    """Use it in a `with`: leaving stops every nvcc that still runs."""

    def __init__(self, toolchain: Toolchain, arch: Arch, jobs: int | None = None) -> None:
        self._toolchain = toolchain
        self._flags = [*compile_flags(arch), *_HIDE_SYMBOLS]
        self._jobs = self._job_count(jobs)
        self._memory = MemoryBudget()
        self._pool = ThreadPoolExecutor(self._jobs)
        self._probes: dict[str, Future[Path]] = {}
        self._lock = threading.Lock()
        self._running: set[subprocess.Popen[str]] = set()
        self._stopped = False
        self._uncached = contextlib.ExitStack()

    def _job_count(self, requested: int | None) -> int:
        return parallel_jobs(requested, _SMALL_COMPILE)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._stopped = True
            for process in self._running:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        self._pool.shutdown(cancel_futures=True)
        for future in self._probes.values():
            if not future.done():
                future.set_exception(cancelled())
        self._uncached.close()

    def probes(self, units: Sequence[Unit]) -> list[Future[Path]]:
        """Starts compiling, in order, those that are not cached. Each future gives a library that holds its unit."""
        with self._lock:
            if self._stopped:
                raise cancelled()
            missing = []
            for unit in units:
                if unit.code not in self._probes:
                    future = self._probes[unit.code] = Future()
                    if binaries.read(key := self._key(unit.code, *_PROBE_FLAGS)) is None:
                        missing.append(unit)
                    else:
                        future.set_result(binaries.path_of(key))
            for bundle in self._bundles(missing):
                self._pool.submit(self._compile_probes, bundle)
        return [self._probes[unit.code] for unit in units]

    def library(self, name: str, units: Sequence[Unit]) -> bytes:
        """A shared library that depends on no other part of CUDA than the driver."""
        flags = (*_LIBRARY_FLAGS, "-Xlinker", f"-soname={name}")
        key = self._key(*(unit.code for unit in units), *flags)
        if (binary := binaries.read(key)) is None:
            objects = self._pool.map(lambda bundle: self.compile(bundle, "-c"), self._bundles(units))
            folders = (f"-L{folder}" for folder in self._toolchain.nvcc.library_folders)
            binary = self._run_nvcc({f"{index}.o": data for index, data in enumerate(objects)}, *flags, *folders)
            binaries.store([key], binary)
        return binary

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
            binary = self.compile(bundle, *_PROBE_FLAGS)
            paths = (
                list(map(binaries.path_of, keys)) if binaries.store(keys, binary) else [self._keep(binary)] * len(keys)
            )
        except Exception as error:
            if len(bundle) == 1:
                self._probes[bundle[0].code].set_exception(error)
            else:
                for unit in bundle:  # Alone, each fails or succeeds on its own merits.
                    self._compile_probes([unit])
        else:
            for unit, path in zip(bundle, paths, strict=True):
                self._probes[unit.code].set_result(path)

    def _keep(self, binary: bytes) -> Path:
        """For as long as this compiler lives, where the cache cannot."""
        path = Path(self._uncached.enter_context(scratch_folder()), "probe.so")
        with writing_to(path.parent):
            path.write_bytes(binary)
        return path

    def compile(self, bundle: Sequence[Unit], *flags: str) -> bytes:
        code = "\n".join(unit.code for unit in bundle)
        with self._memory.reserve(max(unit.memory for unit in bundle)):
            # nvcc derives internal symbols from the file's name, and objects that are linked must not share them.
            return self._run_nvcc(
                {f"{digest(code)}.cu": code.encode()}, f"-I{self._toolchain.cutlass}", *_BOTH_SIDES_AT_ONCE, *flags
            )

    def _run_nvcc(self, inputs: dict[str, bytes], *flags: str) -> bytes:
        with scratch_folder() as scratch:
            for name, data in inputs.items():
                Path(scratch, name).write_bytes(data)
            with self._lock:
                if self._stopped:
                    raise cancelled()
                process = subprocess.Popen(
                    [self._toolchain.nvcc.path, *self._flags, *flags, *inputs, "-o", "output"],
                    cwd=scratch,
                    env={**_QUICKER_HEAP, **os.environ, "TMPDIR": scratch},
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    errors="replace",
                    process_group=0,
                )
                self._running.add(process)
            with contextlib.suppress(OSError):  # The process that times kernels must not wait for a core.
                os.setpriority(os.PRIO_PGRP, process.pid, 10)
            messages, _ = process.communicate()
            with self._lock:
                self._running.discard(process)
            if process.returncode:
                raise failure("nvcc", process.returncode, messages)
            return Path(scratch, "output").read_bytes()


@contextlib.contextmanager
def scratch_folder() -> Iterator[str]:
    try:
        with tempfile.TemporaryDirectory(prefix="cutlass-gen-", ignore_cleanup_errors=True) as scratch:
            yield scratch
    except OSError as error:
        raise CompilerKilledError(f"the compiler could not run in TMPDIR: {error.strerror or error}") from error


def cancelled() -> CompileError:
    return CompilerKilledError("the compile was cancelled")


def failure(compiler: str, status: int, messages: str) -> CompileError:
    if status in (-signal.SIGKILL, 128 + signal.SIGKILL) or re.search(r"signal 9\b|\bKilled\b|out of memory", messages):
        return CompilerKilledError(f"{compiler} was killed, probably for lack of memory; try fewer jobs")
    shortage = re.search(r"No space left|Cannot allocate memory|Disk quota|File size limit|signal 15\b", messages)
    if shortage or status < 0:
        return CompilerKilledError(f"{compiler} was stopped: {shortage[0] if shortage else signal.strsignal(-status)}")
    lines = [line for line in messages.splitlines() if re.search(r"error|fatal", line)] or messages.splitlines()
    return CompileError(f"{compiler} failed: " + "\n".join(line[:400] for line in lines[:5]))
