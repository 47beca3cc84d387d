"""The CUDA driver, through cuda-python."""

import ctypes
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cutlass_gen.core.errors import DeviceError, InputError
from cutlass_gen.core.target import Gpu

_NO_GPU = "no GPU is visible: check nvidia-smi and CUDA_VISIBLE_DEVICES, and start a container with --gpus"
_LAST_DEFAULT_STREAM = 2  # The handles up to it stand for a stream of whichever context is current.
_ALREADY_THERE = nullcontext()
_SHARE_OF_PEAK = 0.9  # What a large copy reaches of the memory's bandwidth, at two transfers a clock.


@cache
def _api() -> Any:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise DeviceError("no NVIDIA driver was found (libcuda.so.1): install it on a machine with a GPU") from None
    from cuda.bindings import driver

    (status,) = driver.cuInit(0)
    if status == driver.CUresult.CUDA_ERROR_NO_DEVICE:
        raise DeviceError(_NO_GPU)
    if status:
        raise DeviceError(f"the NVIDIA driver did not start ({status.name}): check nvidia-smi")
    return driver


def _call(function: str, *arguments: object) -> Any:
    status, *results = getattr(_api(), function)(*arguments)
    if status:
        raise DeviceError(f"{function} failed: {status.name}")
    return results[0] if results else None


def bindings_major() -> int:
    return int(_api().CUDA_VERSION) // 1000


def current_device() -> int:
    return int(_call("cuCtxGetDevice")) if int(_call("cuCtxGetCurrent")) else 0


def device_count() -> int:
    return int(_call("cuDeviceGetCount"))


def current_gpu() -> Gpu:
    return gpu_at(current_device())


def _attribute(ordinal: int, name: str) -> int:
    attribute = getattr(_api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(_call("cuDeviceGetAttribute", attribute, _call("cuDeviceGet", ordinal)))


@cache
def gpu_at(ordinal: int) -> Gpu:
    attribute, version = partial(_attribute, ordinal), _call("cuDriverGetVersion")
    return Gpu(
        ordinal,
        _call("cuDeviceGetName", 256, _call("cuDeviceGet", ordinal)).split(b"\0")[0].decode().strip(),
        10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
        attribute("L2_CACHE_SIZE"),
        attribute("MULTIPROCESSOR_COUNT"),
        (version // 1000, version % 1000 // 10),
        _SHARE_OF_PEAK * 2 * attribute("MEMORY_CLOCK_RATE") / 1000 * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8,
    )


def is_held_exclusively(ordinal: int) -> bool:
    """Whether no other process can use the GPU, because of its compute mode and a context of this process."""
    if _attribute(ordinal, "COMPUTE_MODE") != _api().CUcomputemode.CU_COMPUTEMODE_EXCLUSIVE_PROCESS:
        return False
    *_, is_active = _api().cuDevicePrimaryCtxGetState(_call("cuDeviceGet", ordinal))
    return bool(is_active or (int(_call("cuCtxGetCurrent")) and current_device() == ordinal))


def gpu_if_present() -> Gpu | None:
    try:
        return current_gpu()
    except DeviceError:
        return None


@cache
def _primary_context(device: int) -> Any:
    return _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", device))


def on_device(device: int, stream: int = 0) -> AbstractContextManager[None]:
    """Enters the stream's context, else the caller's, else the device's primary one. The first two may be green.

    A library's own copy of the CUDA runtime follows the driver's current context.
    """
    api = _api()
    status, current_device = api.cuCtxGetDevice()
    is_current = not status and int(current_device) == device
    if stream <= _LAST_DEFAULT_STREAM:
        return _ALREADY_THERE if is_current else _entering(_primary_context(device), device)
    context = _call("cuStreamGetCtx", stream)
    is_entered = is_current and int(context) == int(api.cuCtxGetCurrent()[1])
    return _ALREADY_THERE if is_entered else _entering(context, device)


@contextmanager
def _entering(context: Any, device: int) -> Iterator[None]:
    _call("cuCtxPushCurrent", context)
    try:
        if (own := int(_call("cuCtxGetDevice"))) != device:
            raise InputError(f"stream: belongs to device {own}, and the arrays are on device {device}")
        yield
    finally:
        _api().cuCtxPopCurrent()


def device_of(pointer: int) -> int:
    return int(_call("cuPointerGetAttribute", _api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, pointer))


def free_memory() -> int:
    return int(_call("cuMemGetInfo"))


def destroy_stream(stream: int) -> None:
    _call("cuStreamDestroy", stream)


def new_stream() -> int:
    return int(_call("cuStreamCreate", _api().CUstream_flags.CU_STREAM_NON_BLOCKING.value))


def synchronise(stream: int) -> None:
    _call("cuStreamSynchronize", stream)


def synchronise_device() -> None:
    _call("cuCtxSynchronize")


def is_capturing(stream: int) -> bool:
    return bool(_call("cuStreamIsCapturing", stream))


def _release_with(owner: object, function: str, handle: object) -> None:
    def release(device: int) -> None:
        with suppress(DeviceError), on_device(device):  # After a fault, every call fails.
            _call(function, handle)

    weakref.finalize(owner, release, current_device()).atexit = False


class DeviceBuffer:
    """Memory on the current device, freed with this object."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.pointer = int(_call("cuMemAlloc", max(size, 1)))
        _release_with(self, "cuMemFree", self.pointer)

    def fill(self, byte: int, stream: int) -> None:
        _call("cuMemsetD8Async", self.pointer, byte, self.size, stream)

    def upload(self, data: NDArray[np.uint8], stream: int, start: int = 0) -> None:
        _call("cuMemcpyHtoDAsync", self.pointer + start, data.ctypes.data, data.size, stream)
        synchronise(stream)

    def download(self, stream: int, start: int = 0, size: int | None = None) -> NDArray[np.uint8]:
        data = np.empty(self.size - start if size is None else size, np.uint8)
        _call("cuMemcpyDtoHAsync", data.ctypes.data, self.pointer + start, data.size, stream)
        synchronise(stream)
        return data


class CudaGraph:
    """Whatever `enqueue` puts on the stream, ready to replay."""

    def __init__(self, stream: int, enqueue: Callable[[], object]) -> None:
        self._stream = stream
        _call("cuStreamBeginCapture", stream, _api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            enqueue()
        finally:
            captured = _call("cuStreamEndCapture", stream)
        self._executable = _call("cuGraphInstantiate", captured, 0)
        _call("cuGraphDestroy", captured)
        _release_with(self, "cuGraphExecDestroy", self._executable)

    def replay(self) -> None:
        _call("cuGraphLaunch", self._executable, self._stream)


class Event:
    """A moment in a stream: the end of what has been queued so far."""

    def __init__(self, stream: int) -> None:
        self._event = _call("cuEventCreate", 0)
        _release_with(self, "cuEventDestroy", self._event)
        _call("cuEventRecord", self._event, stream)

    def microseconds_since(self, earlier: "Event") -> float:
        _call("cuEventSynchronize", self._event)
        return 1000 * float(_call("cuEventElapsedTime", earlier._event, self._event))
