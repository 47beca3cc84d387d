"""What differs between array libraries. None is imported: whoever holds one of its arrays has loaded it."""

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache, partial
from typing import Any

import numpy as np

from cutlass_gen.core.errors import InputError
from cutlass_gen.core.tensor import Tensor
from cutlass_gen.runtime import driver
from cutlass_gen.runtime.views import ArrayView, check_view, protocol_view

Allocate = Callable[[], tuple[Any, int]]  # Gives a new array and its address.
_AS_IT_IS = nullcontext()
_MORE_THAN_ANY_OFFSET = 2**44


class Framework:
    """Any array with DLPack or __cuda_array_interface__. With no stream or allocator to borrow, calls synchronise."""

    synchronous = True
    accepts_writes = True
    array_type = ("", "")  # Its module and name.

    def owns(self, array: object) -> bool:
        module, name = self.array_type
        return module in sys.modules and isinstance(array, getattr(sys.modules[module], name))

    def view(self, name: str, array: Any, stream: int) -> ArrayView:
        return protocol_view(name, array, stream)

    def view_beside(self, name: str, array: Any, stream: int) -> ArrayView:
        """Of any library's array, which may still be in the making on that library's stream."""
        owner = framework_of(array)
        is_ordered = owner is self or owner.synchronous
        view = (GENERIC if owner is NUMPY else owner).view(name, array, stream)
        return view if is_ordered else protocol_view(name, array, stream)

    def describe(self, arrays: Sequence[Any]) -> tuple[Hashable, list[int]]:
        """Quickly: all that their views hold, as a key and the addresses. The key is None if they need real views."""
        return None, []

    def current_stream(self, like: Any) -> int:
        return 0

    def allocating(self, device: int, stream: int, is_current: bool, for_scratch: bool) -> AbstractContextManager[Any]:
        """An allocator reuses memory in the order of the stream that it was allocated on."""
        return driver.on_device(device, stream)

    def _empty(self, tensor: Tensor, like: Any) -> Any:
        namespace = like.__array_namespace__()
        return namespace.empty(tensor.shape, dtype=getattr(namespace, tensor.dtype.name), device=like.device)

    def allocator(self, tensor: Tensor, like: Any, stream: int) -> Allocate:
        if not hasattr(like, "__array_namespace__"):
            raise InputError(f"out: required, because there is no standard way to make a new {type(like).__name__}")
        if tensor.span != tensor.size:
            raise InputError(f"out: a new {type(like).__name__} cannot have the strides {tensor.strides}")

        def allocate() -> tuple[Any, int]:
            check_view(tensor, view := self.view(tensor.name, array := self._empty(tensor, like), stream), 1)
            return array, view.pointer

        return allocate

    def scratch_allocator(self, tensor: Tensor, like: Any, stream: int) -> Allocate:
        return lambda: (buffer := driver.DeviceBuffer(tensor.size), buffer.pointer)

    def mark_written(self, array: Any) -> None:
        pass


class NumPy(Framework):
    def owns(self, array: object) -> bool:
        return array is None or isinstance(array, np.ndarray | np.generic)  # A graph may have no input.

    def view(self, name: str, array: Any, stream: int) -> ArrayView:
        return ArrayView(array.ctypes.data, array.shape, array.strides, array.dtype.name, array.itemsize, None)


class Jax(Framework):
    accepts_writes = False
    array_type = ("jax", "Array")

    def view(self, name: str, array: Any, stream: int) -> ArrayView:
        if isinstance(array, sys.modules["jax"].core.Tracer):
            raise InputError(f"{name}: a traced JAX value has no memory; call the kernel outside jit")
        return protocol_view(name, array.block_until_ready(), stream)

    def _empty(self, tensor: Tensor, like: Any) -> Any:
        """Outside its 64-bit mode, JAX would quietly make int32 for int64."""
        jax = sys.modules["jax"]
        with (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True):
            return super()._empty(tensor, like)


def _has_memory(tensor: Any, address: int) -> bool:
    """A PyTorch tensor that wraps others, or whose storage was freed, gives its offset alone as its address."""
    return bool(address > _MORE_THAN_ANY_OFFSET or address > tensor.storage_offset() * tensor.element_size())


class Torch(Framework):
    """It uses the functions under `torch.cuda`'s, since each of the public ones costs as much as a whole call."""

    synchronous = False
    array_type = ("torch", "Tensor")

    def view(self, name: str, array: Any, stream: int) -> ArrayView:
        if not array.is_cuda:
            raise InputError(f"{name}: expected a tensor on a CUDA device, got one on {array.device}")
        if array.layout != sys.modules["torch"].strided or array.is_nested or array.is_neg():
            raise InputError(f"{name}: expected a plain dense tensor")
        layouts, addresses = self.describe([array])
        if array.numel() and (layouts is None or not _has_memory(array, addresses[0])):
            raise InputError(f"{name}: this {type(array).__name__} has no memory of its own; pass a plain tensor")
        item_bytes = array.element_size()
        strides = tuple(stride * item_bytes for stride in array.stride())
        dtype = str(array.dtype).removeprefix("torch.")
        return ArrayView(sum(addresses), tuple(array.shape), strides, dtype, item_bytes, array.get_device())

    def describe(self, arrays: Sequence[Any]) -> tuple[Hashable, list[int]]:
        layouts, addresses = [], []
        try:
            for t in arrays:
                addresses.append(address := 0 if t is None else t.data_ptr())
                layouts.append(
                    t is None or (t.shape, t.stride(), t.dtype, t.get_device(), t.is_neg(), _has_memory(t, address))
                )
        except (AttributeError, RuntimeError, TypeError):
            return None, []
        return tuple(layouts), addresses

    def current_stream(self, like: Any) -> int:
        stream: int = sys.modules["torch"]._C._cuda_getCurrentRawStream(like.get_device()) if like.is_cuda else 0
        return stream

    def allocating(self, device: int, stream: int, is_current: bool, for_scratch: bool) -> AbstractContextManager[Any]:
        return _AS_IT_IS if is_current else self._on_stream(device, stream)

    @staticmethod
    @lru_cache(maxsize=256)
    def _stream_numbers(device: int, stream: int) -> tuple[int, int, int]:
        cuda = sys.modules["torch"].cuda
        own = cuda.ExternalStream(stream, device) if stream else cuda.default_stream(device)
        return own.stream_id, own.device_index, own.device_type

    @contextmanager
    def _on_stream(self, device: int, stream: int) -> Iterator[None]:
        core = sys.modules["torch"]._C
        old_device, old_stream = core._cuda_getDevice(), core._cuda_getCurrentStream(device)
        core._cuda_setStream(*self._stream_numbers(device, stream))  # It also makes the device current.
        try:
            yield
        finally:
            core._cuda_setStream(*old_stream)
            if old_device != device:
                core._cuda_setDevice(old_device)

    def allocator(self, tensor: Tensor, like: Any, stream: int) -> Allocate:
        torch = sys.modules["torch"]
        dtype = getattr(torch, tensor.dtype.array_name)
        empty = partial(torch.empty_strided, tensor.shape, tensor.strides, dtype=dtype, device=like.device)
        return lambda: (array := empty(), array.data_ptr())

    scratch_allocator = allocator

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
    array_type = ("cupy", "ndarray")

    def view(self, name: str, array: Any, stream: int) -> ArrayView:
        return ArrayView(array.data.ptr, array.shape, array.strides, array.dtype.name, array.itemsize, array.device.id)

    def describe(self, arrays: Sequence[Any]) -> tuple[Hashable, list[int]]:
        try:
            layouts = [a is None or (a.shape, a.strides, a.dtype, a.data.device_id) for a in arrays]
            return tuple(layouts), [0 if a is None else a.data.ptr for a in arrays]
        except (AttributeError, ValueError):
            return None, []

    def current_stream(self, like: Any) -> int:
        return int(sys.modules["cupy"].cuda.get_current_stream(like.data.device_id).ptr)

    @contextmanager
    def allocating(self, device: int, stream: int, is_current: bool, for_scratch: bool) -> Iterator[None]:
        # CuPy's pool does not know of graphs: it would hand this memory to another call while a graph still used it.
        if for_scratch and stream and driver.is_capturing(stream):
            raise InputError("workspace: required while a CuPy stream is being captured")
        cuda = sys.modules["cupy"].cuda
        with cuda.Device(device):
            if is_current:
                context = _AS_IT_IS
            elif hasattr(cuda.Stream, "from_external"):
                context = cuda.Stream.from_external(_Handle(stream))
            else:
                context = cuda.ExternalStream(stream)
            with context:
                yield

    def allocator(self, tensor: Tensor, like: Any, stream: int) -> Allocate:
        cupy, size, strides = sys.modules["cupy"], tensor.span_bytes, tensor.byte_strides
        shape, dtype = tensor.shape, tensor.dtype.numpy
        return lambda: (cupy.ndarray(shape, dtype, memory := cupy.cuda.alloc(size), strides), memory.ptr)

    scratch_allocator = allocator


GENERIC, NUMPY = Framework(), NumPy()
_KNOWN = (Torch(), NUMPY, CuPy(), Jax())
_BY_TYPE: dict[type, Framework] = {}


def framework_of(array: object) -> Framework:
    if (found := _BY_TYPE.get(type(array))) is None:
        found = _BY_TYPE[type(array)] = next((known for known in _KNOWN if known.owns(array)), GENERIC)
    return found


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
