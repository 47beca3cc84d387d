"""Runs a search on a Ray cluster. Each node needs this package, and the same nvcc, g++ and CUTLASS."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache, partial
from pathlib import Path
from typing import Any

import ray

from cutlass_gen.core.errors import CompilerKilledError, DeviceError, Error, InputError, ToolchainError, log, not_one_of
from cutlass_gen.core.target import Arch, Gpu
from cutlass_gen.profiler import channel
from cutlass_gen.profiler.channel import WorkerLostError, WorkerProcess
from cutlass_gen.profiler.executor import Executor
from cutlass_gen.toolchain.binaries import Compiled
from cutlass_gen.toolchain.compiler import Compiler
from cutlass_gen.toolchain.discovery import find_toolchain
from cutlass_gen.toolchain.processes import cancelled

# For a node to start a process, or to free a GPU. Ray takes a minute to replace a process that died as it started.
PATIENCE_SECONDS = 120.0
_RETRIES = 3
_POLL_SECONDS = 0.1

Node = Mapping[str, Any]


def _on(nodes: Sequence[Node]) -> dict[str, str]:
    return {"ray.io/node-id": f"in({','.join(node['NodeID'] for node in nodes)})"}


# ---- On the nodes. Errors of ours come back as values, since Ray would wrap them. ----


def _toolchain_identity() -> str | Error:
    try:
        return find_toolchain().identity
    except Error as error:
        return error


def _compile(arch: Arch, inputs: Mapping[str, bytes], memory: int, flags: Sequence[str]) -> Compiled | Error:
    with ThreadPoolExecutor(1) as thread, Compiler(find_toolchain(), arch, 1) as compiler:
        future = thread.submit(compiler.run, inputs, memory, *flags)
        while not wait([future], _POLL_SECONDS).done:
            pass  # Ray can cancel a task only while it runs Python.
    return error if isinstance(error := future.exception(), Error) else future.result()


def _binaries_in(request: Any) -> Iterator[dict[str, str]]:
    if isinstance(request, dict) and "path" in request:
        yield request
    elif isinstance(request, dict | list):
        for part in request.values() if isinstance(request, dict) else request:
            yield from _binaries_in(part)


@cache  # Probes that were compiled together are one file.
def _unnamed_file(contents: bytes) -> str:
    """It needs no cleaning up when this process is killed."""
    descriptor = os.memfd_create("probe")
    with os.fdopen(descriptor, "wb", closefd=False) as file:
        file.write(contents)
    return f"/proc/{os.getpid()}/fd/{descriptor}"


class _Relay:
    """Holds one GPU, and passes requests on to a worker process, which a candidate may crash."""

    def __init__(self, module: str) -> None:
        self._worker = WorkerProcess(module, 0, find_toolchain().nvcc.shared_runtime)
        self._copies: dict[str, str] = {}  # By the path that the search knows.

    def ask(self, request: dict[str, Any], seconds: float, binaries: Mapping[str, bytes]) -> Any:
        self._copies |= {path: _unnamed_file(binary) for path, binary in binaries.items()}
        for own in _binaries_in(request):
            own["path"] = self._copies[own["path"]]
        try:
            return self._worker.ask(request, seconds)
        except Error as error:
            return error


# ---- On the machine that searches ----


def _result(reference: Any, seconds: float | None, stopped: Callable[[], bool]) -> Any:
    """Ray's own errors all count as a lost worker."""
    start = time.monotonic()
    try:
        while not ray.wait([reference], timeout=_POLL_SECONDS)[0]:
            if stopped() or (seconds is not None and time.monotonic() > start + seconds):
                ray.cancel(reference)
                raise DeviceError("the cluster did not answer in time")
        value = ray.get(reference)
    except ray.exceptions.RayError as error:
        raise WorkerLostError(f"a worker of the cluster failed: {str(error).strip().splitlines()[-1]}") from error
    if isinstance(value, Error):
        raise value
    return value


class _RemoteCompiler(Compiler):
    def __init__(self, nodes: Sequence[Node], arch: Arch, jobs: int | None) -> None:
        self._nodes, self._arch = nodes, arch
        self._task = ray.remote(num_cpus=1, max_retries=_RETRIES, label_selector=_on(nodes))(_compile)
        super().__init__(find_toolchain(), arch, jobs)

    def _job_count(self, requested: int | None) -> int:
        return requested or max(1, int(sum(node["Resources"].get("CPU", 0) for node in self._nodes)))

    def run(self, inputs: Mapping[str, bytes], memory: int, *flags: str) -> Compiled:
        if self._processes.stopped:
            raise cancelled()
        # A task that asks for more than any node has would wait for ever.
        most = max(node["Resources"]["memory"] for node in self._nodes if "CPU" in node["Resources"])
        task = self._task.options(memory=int(min(most, memory)))
        try:
            reference = task.remote(self._arch, inputs, memory, flags)
            compiled: Compiled = _result(reference, None, lambda: self._processes.stopped)
        except DeviceError as error:
            raise CompilerKilledError(str(error)) from error
        return compiled


class _RemoteWorker:
    def __init__(self, nodes: Sequence[Node], stopped: Callable[[], bool] = bool) -> None:
        actor: Any = ray.remote(num_cpus=0, num_gpus=1, label_selector=_on(nodes))(_Relay)
        self._relay = actor.remote(channel.WORKER_MODULE)
        self._placed = self._relay.__ray_ready__.remote()
        self._sent: set[str] = set()
        self._stopped = stopped

    def ask(self, request: dict[str, Any], seconds: float) -> Any:
        if not self._sent:
            _result(self._placed, PATIENCE_SECONDS, self._stopped)
        new = {own["path"] for own in _binaries_in(request)} - self._sent
        self._sent |= new
        reference = self._relay.ask.remote(request, seconds, {path: Path(path).read_bytes() for path in new})
        return _result(reference, seconds + PATIENCE_SECONDS, self._stopped)

    def kill(self) -> None:
        ray.kill(self._relay)

    close = kill


def _answers(question: Callable[[Node, Callable[[], bool]], Any], nodes: Sequence[Node]) -> list[tuple[Node, Any]]:
    """Asks all at once. A node that fails is left out, with a warning."""
    answers, stopped = [], threading.Event()
    with ThreadPoolExecutor(max(1, len(nodes))) as pool:
        try:
            for node, future in [(node, pool.submit(question, node, stopped.is_set)) for node in nodes]:
                try:
                    answers.append((node, future.result()))
                except Error as error:
                    log.warning("Leaving out the node %s: %s", node["NodeManagerAddress"], error)
        finally:
            stopped.set()
    return answers


def _check_toolchain(node: Node, stopped: Callable[[], bool]) -> None:
    task = ray.remote(num_cpus=0, label_selector=_on([node]))(_toolchain_identity)
    if _result(task.remote(), PATIENCE_SECONDS, stopped) != find_toolchain().identity:
        raise ToolchainError("its nvcc, g++ or CUTLASS is not the version that this machine has")


def _find_gpu(node: Node, stopped: Callable[[], bool]) -> Gpu:
    with contextlib.closing(_RemoteWorker([node], stopped)) as worker:
        return Gpu(**worker.ask({"describe": None}, PATIENCE_SECONDS))


def _executor(model: str | None) -> Executor:
    usable = [node for node, _ in _answers(_check_toolchain, [node for node in ray.nodes() if node["Alive"]])]
    if not any("CPU" in node["Resources"] for node in usable):
        raise ToolchainError("ray: no node of the cluster has CPUs, cutlass-gen and this machine's compilers")
    found = _answers(_find_gpu, [node for node in usable if node["Resources"].get("GPU", 0) >= 1])
    gpus = {gpu.model: gpu for _, gpu in found}
    if not gpus:
        raise DeviceError("ray: no usable node of the cluster has a free GPU")
    if model is None and len(gpus) > 1:
        raise InputError(f"gpu: the cluster has several models; choose one of {', '.join(gpus)}")
    if model is not None and model not in gpus:
        raise not_one_of("gpu", model, gpus)
    chosen = gpus[model or next(iter(gpus))]
    timing = [node for node, gpu in found if gpu.model == chosen.model]
    count = int(sum(node["Resources"]["GPU"] for node in timing))
    return Executor(chosen, partial(_RemoteCompiler, usable), lambda: [partial(_RemoteWorker, timing)] * count)


@contextlib.contextmanager
def connected(address: str, model: str | None) -> Iterator[Executor]:
    """A program that is already connected to a cluster keeps its connection."""
    find_toolchain()
    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            stack.enter_context(contextlib.redirect_stdout(sys.stderr))  # Ray prints there when a worker dies.
            try:
                ray.init(address, log_to_driver=False, configure_logging=False)
            except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
                raise DeviceError(f"ray: cannot connect to {address}: {error}") from error
            stack.callback(ray.shutdown)
        yield _executor(model)
