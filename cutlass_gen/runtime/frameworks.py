"""What differs between array libraries. None is imported: whoever holds one of its arrays has loaded it."""

import sys
from contextlib import nullcontext
from typing import Any

import numpy as np

from cutlass_gen.core.errors import InputError
from cutlass_gen.core.tensor import Tensor
from cutlass_gen.runtime import driver
from cutlass_gen.runtime.views import View, protocol_view


class Framework:
    """Any array with DLPack or __cuda_array_interface__. With no stream or allocator to borrow, calls synchronise."""

    synchronous = True
    accepts_out = True

    def owns(self, array: object) -> bool:
        return False

    def view(self, name: str, array: Any, stream: int) -> View:
        return protocol_view(name, array, stream)

    def current_stream(self, like: Any) -> int:
        return 0

    def empty(self, tensor: Tensor, like: Any, stream: int) -> Any:
        if not hasattr(like, "__array_namespace__"):
            raise InputError(f"out: required, because there is no standard way to make a new {type(like).__name__}")
        if tensor.span != tensor.size:
            raise InputError(f"out: a new {type(like).__name__} cannot have the strides {tensor.strides}")
        namespace = like.__array_namespace__()
        return namespace.empty(tensor.shape, dtype=getattr(namespace, tensor.dtype.name), device=like.device)

    def scratch(self, size: int, like: Any, stream: int) -> tuple[int, object]:
        """An address, and the object that owns it."""
        buffer = driver.DeviceBuffer(size)
        return buffer.pointer, buffer

    def mark_written(self, array: Any) -> None:
        pass


class Jax(Framework):
    accepts_out = False

    def owns(self, array: object) -> bool:
        return "jax" in sys.modules and isinstance(array, sys.modules["jax"].Array)

    def view(self, name: str, array: Any, stream: int) -> View:
        if isinstance(array, sys.modules["jax"].core.Tracer):
            raise InputError(f"{name}: a traced JAX value has no memory; call the kernel outside jit")
        return protocol_view(name, array.block_until_ready(), stream)

    def empty(self, tensor: Tensor, like: Any, stream: int) -> Any:
        """Outside its 64-bit mode, JAX would quietly make int32 for int64."""
        jax = sys.modules["jax"]
        with (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True):
            return super().empty(tensor, like, stream)


def has_memory(tensor: Any) -> bool:
    """A PyTorch tensor that wraps others, or whose storage was freed, gives its offset alone as its address."""
    try:
        return bool(tensor.data_ptr() > tensor.storage_offset() * tensor.element_size())
    except RuntimeError:
        return False


class Torch(Framework):
    synchronous = False

    def owns(self, array: object) -> bool:
        return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)

    def view(self, name: str, array: Any, stream: int) -> View:
        self._require_cuda(name, array)
        if array.layout != sys.modules["torch"].strided or array.is_nested or array.is_neg():
            raise InputError(f"{name}: expected a plain dense tensor")
        if array.numel() and not has_memory(array):
            raise InputError(f"{name}: this {type(array).__name__} has no memory of its own; pass a plain tensor")
        item_bytes = array.element_size()
        strides = tuple(stride * item_bytes for stride in array.stride())
        dtype = str(array.dtype).removeprefix("torch.")
        return View(array.data_ptr(), tuple(array.shape), strides, dtype, item_bytes, array.get_device())

    @staticmethod
    def _require_cuda(name: str, array: Any) -> None:
        if not array.is_cuda:
            raise InputError(f"{name}: expected a tensor on a CUDA device, got one on {array.device}")

    def current_stream(self, like: Any) -> int:
        return int(sys.modules["torch"].cuda.current_stream(like.device).cuda_stream) if like.is_cuda else 0

    def _on_stream(self, like: Any, stream: int) -> Any:
        """The allocator reuses memory in the order of the stream that it was allocated on."""
        if stream == self.current_stream(like):
            return nullcontext()
        cuda = sys.modules["torch"].cuda
        return cuda.stream(cuda.ExternalStream(stream, like.device) if stream else cuda.default_stream(like.device))

    def empty(self, tensor: Tensor, like: Any, stream: int) -> Any:
        torch = sys.modules["torch"]
        with self._on_stream(like, stream):
            return torch.empty_strided(
                tensor.shape, tensor.strides, dtype=getattr(torch, tensor.dtype.name), device=like.device
            )

    def scratch(self, size: int, like: Any, stream: int) -> tuple[int, object]:
        torch = sys.modules["torch"]
        with self._on_stream(like, stream):
            buffer = torch.empty(size, dtype=torch.uint8, device=like.device)
        return buffer.data_ptr(), buffer

    def mark_written(self, array: Any) -> None:
        """So that autograd refuses a gradient that needs the old contents."""
        if not array.is_inference():
            sys.modules["torch"].autograd.graph.increment_version(array)


class _Handle:
    """A raw stream, in the protocol that CuPy takes foreign streams through."""

    def __init__(self, stream: int) -> None:
        self._stream = stream

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._stream


class CuPy(Framework):
    synchronous = False

    def owns(self, array: object) -> bool:
        return "cupy" in sys.modules and isinstance(array, sys.modules["cupy"].ndarray)

    def view(self, name: str, array: Any, stream: int) -> View:
        return View(array.data.ptr, array.shape, array.strides, array.dtype.name, array.itemsize, array.device.id)

    def current_stream(self, like: Any) -> int:
        return int(sys.modules["cupy"].cuda.get_current_stream(like.device.id).ptr)

    def _allocate(self, size: int, like: Any, stream: int) -> Any:
        cupy = sys.modules["cupy"]
        with like.device:
            if stream == self.current_stream(like):
                context = nullcontext()
            elif hasattr(cupy.cuda.Stream, "from_external"):
                context = cupy.cuda.Stream.from_external(_Handle(stream))
            else:
                context = cupy.cuda.ExternalStream(stream)
            with context:
                return cupy.empty(size, np.uint8).data

    def empty(self, tensor: Tensor, like: Any, stream: int) -> Any:
        memory = self._allocate(tensor.span_bytes, like, stream)
        return sys.modules["cupy"].ndarray(tensor.shape, tensor.dtype.numpy, memory, tensor.byte_strides)

    def scratch(self, size: int, like: Any, stream: int) -> tuple[int, object]:
        # CuPy's pool does not know of graphs: it would hand this memory to another call while a graph still used it.
        if driver.is_capturing(stream):
            raise InputError("workspace: required while a CuPy stream is being captured")
        memory = self._allocate(size, like, stream)
        return memory.ptr, memory


GENERIC, TORCH = Framework(), Torch()
_KNOWN = (TORCH, CuPy(), Jax())


def framework_of(array: object) -> Framework:
    return next((framework for framework in _KNOWN if framework.owns(array)), GENERIC)


def stream_handle(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        described = stream.__cuda_stream__
        return int((described() if callable(described) else described)[1])
    for attribute in ("cuda_stream", "ptr"):
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    if type(stream).__name__ in ("CUstream", "cudaStream_t") or (type(stream) is int and 0 <= stream < 2**64):
        return int(stream)
    raise InputError(f"stream: expected a stream object or its handle, got {stream!r}")
