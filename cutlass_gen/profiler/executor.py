"""Where a search compiles and times."""

import importlib.util
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from cutlass_gen.core.checks import whole_number
from cutlass_gen.core.errors import DeviceError, Error, InputError
from cutlass_gen.core.log import log
from cutlass_gen.core.target import Arch, Gpu
from cutlass_gen.profiler import channel
from cutlass_gen.profiler.channel import Channel, WorkerHere, WorkerProcess
from cutlass_gen.runtime import driver
from cutlass_gen.toolchain.compiler import Compiler
from cutlass_gen.toolchain.discovery import find_toolchain


class Executor(Protocol):
    @property
    def gpu(self) -> Gpu:
        """One of those that time, which are all of its model."""

    def compiler(self, arch: Arch, jobs: int | None) -> Compiler: ...

    def workers(self) -> Sequence[Callable[[], Channel]]:
        """For each GPU, a way to start a worker on it."""


@dataclass(frozen=True)
class LocalExecutor:
    gpus: Sequence[Gpu]

    @classmethod
    def on(cls, devices: object) -> "LocalExecutor":
        """By default on the current GPU."""
        if devices is not None and not (isinstance(devices, list | tuple | range) and devices):
            raise InputError(f"devices: expected a list of GPU numbers such as [0, 1], got {devices!r}")
        ordinals = [whole_number("devices", device, 0, 2**16) for device in devices or ()]
        if len(set(ordinals)) < len(ordinals):
            raise InputError("devices: a GPU is named twice, and two workers on one would spoil each other's times")
        try:
            count = driver.device_count()
        except DeviceError as error:
            raise DeviceError(f"profiling needs a GPU, and {error}. `generate` and `build` work without one.") from None
        if absent := [ordinal for ordinal in ordinals if ordinal >= count]:
            raise InputError(f"devices: there is no GPU {absent[0]}; {count} are visible, numbered from 0")
        gpus = [driver.gpu_at(ordinal) for ordinal in ordinals or [driver.current_device()]]
        if len(models := {gpu.model for gpu in gpus}) > 1:
            raise InputError(f"devices: a winner belongs to one model, and these are {' and '.join(sorted(models))}")
        return cls(gpus)

    @property
    def gpu(self) -> Gpu:
        return self.gpus[0]

    def compiler(self, arch: Arch, jobs: int | None) -> Compiler:
        return Compiler(find_toolchain(), arch, jobs)

    def workers(self) -> list[Callable[[], Channel]]:
        return [_worker_on(gpu.ordinal) for gpu in self.gpus]


def _worker_on(device: int) -> Callable[[], Channel]:
    runtime = find_toolchain().nvcc.shared_runtime
    if driver.is_held_exclusively(device):
        log.warning("GPU %d is in exclusive-process mode, so candidates run in this process, which holds it", device)
        return partial(WorkerHere, device, runtime)
    return partial(WorkerProcess, channel.WORKER_MODULE, device, runtime)


def executor_for(devices: object, ray: object, gpu: str | None) -> AbstractContextManager[Executor]:
    if ray is None:
        local = LocalExecutor.on(devices)
        if gpu not in (None, local.gpu.model):
            raise InputError(f"gpu: {gpu!r} is asked for, but the device is {local.gpu.model}")
        return nullcontext(local)
    if devices is not None:
        raise InputError("devices: names GPUs of this machine, so it cannot be used with ray")
    # Ray takes "local" and "" as orders to start a cluster.
    if not isinstance(ray, str) or not re.fullmatch(r"auto|\S+:[0-9]+", ray):
        raise InputError(f"ray: expected a cluster's address as host:port, or auto, got {ray!r}")
    if importlib.util.find_spec("ray") is None:
        raise Error('ray: Ray is not installed; install the extra: pip install ".[ray]"')
    from cutlass_gen.profiler import cluster

    return cluster.connected(ray, gpu)
