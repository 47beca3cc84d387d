"""Where a search compiles and times."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from cutlass_gen.core.checks import whole_number
from cutlass_gen.core.errors import DeviceError, InputError, log
from cutlass_gen.core.target import Arch, Gpu
from cutlass_gen.profiler import channel
from cutlass_gen.profiler.channel import Channel, WorkerHere, WorkerProcess
from cutlass_gen.runtime import driver
from cutlass_gen.toolchain.compiler import Compiler
from cutlass_gen.toolchain.discovery import find_toolchain


@dataclass(frozen=True)
class Executor:
    gpu: Gpu  # One of those that time, which are all of its model.
    compiler: Callable[[Arch, int | None], Compiler]  # Given the number of jobs.
    workers: Callable[[], Sequence[Callable[[], Channel]]]  # For each GPU, a way to start a worker on it.


def local_executor(gpus: Sequence[Gpu]) -> Executor:
    def compiler(arch: Arch, jobs: int | None) -> Compiler:
        return Compiler(find_toolchain(), arch, jobs)

    return Executor(gpus[0], compiler, lambda: [_worker_on(gpu.ordinal) for gpu in gpus])


def local_gpus(devices: object) -> list[Gpu]:
    """By default the current one."""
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
    return gpus


def _worker_on(device: int) -> Callable[[], Channel]:
    runtime = find_toolchain().nvcc.shared_runtime
    if driver.is_held_exclusively(device):
        log.warning("GPU %d is in exclusive-process mode, so candidates run in this process, which holds it", device)
        return partial(WorkerHere, device, runtime)
    return partial(WorkerProcess, channel.WORKER_MODULE, device, runtime)
