"""Reads where an array's elements are, and holds that against what a kernel was built for."""

import ctypes
import math
import sys
from typing import Any, NamedTuple

import numpy as np

from cutlass_gen.core.errors import InputError
from cutlass_gen.core.tensor import Tensor
from cutlass_gen.runtime import driver


class ArrayView(NamedTuple):
    pointer: int
    shape: tuple[int, ...]
    byte_strides: tuple[int, ...]
    dtype: str
    item_bytes: int
    device: int | None  # Unknown for some empty arrays.
    writable: bool = True
    owner: object = None  # Keeps the memory alive.


class ShapeError(InputError):
    def __init__(self, name: str, expected: tuple[int, ...], given: tuple[int, ...]) -> None:
        super().__init__(name, expected, given)
        self.has_larger_batch = expected[:1] == (1,) and len(given) == len(expected) and given[0] > 1

    def __str__(self) -> str:
        return "{}: expected shape {}, got {}".format(*self.args)


def packed_strides(shape: tuple[int, ...], item_bytes: int) -> tuple[int, ...]:
    return tuple(item_bytes * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def check_type_and_shape(tensor: Tensor, dtype: str, shape: tuple[int, ...]) -> None:
    if dtype != (expected := tensor.dtype.array_name):
        is_narrowed = (expected, dtype) == ("int64", "int32") and "jax" in sys.modules
        hint = "; JAX makes int64 only with jax_enable_x64" * is_narrowed
        raise InputError(f"{tensor.name}: expected {expected}, got {dtype}{hint}")
    if shape != tensor.shape and (tensor.shape, shape) != ((), (1,)):
        raise ShapeError(tensor.name, tensor.shape, shape)


def _strides_match(view: ArrayView, expected: tuple[int, ...]) -> bool:
    """The stride of an axis of one element means nothing, and frameworks fill it in differently."""
    axes = zip(view.shape, view.byte_strides, expected, strict=False)
    return 0 in view.shape or all(extent == 1 or found == wanted for extent, found, wanted in axes)


def check_view(tensor: Tensor, view: ArrayView, alignment: int) -> None:
    check_type_and_shape(tensor, view.dtype, view.shape)
    if not _strides_match(view, tensor.byte_strides):
        found = tuple(stride // view.item_bytes for stride in view.byte_strides)
        raise InputError(
            f"{tensor.name}: expected strides {tensor.strides}, got {found}; "
            "copy it to that layout, or describe its strides or transposition in the operation"
        )
    if view.pointer % alignment and tensor.size:
        raise InputError(f"{tensor.name}: this kernel needs its address to be aligned to {alignment} bytes")


def contiguous_bytes(name: str, view: ArrayView) -> int:
    if not _strides_match(view, packed_strides(view.shape, view.item_bytes)):
        raise InputError(f"{name}: must be contiguous")
    return math.prod(view.shape) * view.item_bytes


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_DLPACK_TYPES = {6: "bool", 10: "float8_e4m3fn"}
_DLPACK_CUDA_DEVICES = (2, 13)  # Plain and managed memory.
_LEGACY_STREAM = 1  # How both protocols spell the handle 0.


def read_capsule(capsule: object) -> ArrayView:
    """The capsule is not consumed, so it releases the array when the view goes."""
    tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    shape, item_bytes = tuple(tensor.shape[: tensor.ndim]), tensor.bits * tensor.lanes // 8
    strides = tuple(s * item_bytes for s in tensor.strides[: tensor.ndim]) if tensor.strides else None
    dtype = _DLPACK_TYPES.get(tensor.code) or f"{_DLPACK_KINDS.get(tensor.code, 'unknown')}{tensor.bits}"
    dtype += f"x{tensor.lanes}" if tensor.lanes > 1 else ""
    pointer = tensor.data + tensor.byte_offset
    strides = strides or packed_strides(shape, item_bytes)
    return ArrayView(pointer, shape, strides, dtype, item_bytes, tensor.device_id, owner=capsule)


def protocol_view(name: str, array: Any, stream: int) -> ArrayView:
    """Through DLPack or __cuda_array_interface__, ordering `stream` after the work that produced the array."""
    if hasattr(array, "__dlpack__") and array.__dlpack_device__()[0] in _DLPACK_CUDA_DEVICES:
        try:
            return read_capsule(array.__dlpack__(stream=stream or _LEGACY_STREAM))
        except (BufferError, RuntimeError, ValueError) as error:
            raise InputError(f"{name}: DLPack could not export it: {error}") from error
    interface = getattr(array, "__cuda_array_interface__", None)
    if interface is None or interface.get("mask") is not None:
        raise InputError(f"{name}: expected an array in GPU memory, got {type(array).__name__}")
    if interface.get("stream") not in (None, stream or _LEGACY_STREAM):
        driver.synchronise(interface["stream"])
    (pointer, read_only), shape, dtype = interface["data"], tuple(interface["shape"]), np.dtype(interface["typestr"])
    strides = tuple(interface.get("strides") or packed_strides(shape, dtype.itemsize))
    device = driver.device_of(pointer) if pointer else None
    return ArrayView(pointer, shape, strides, str(dtype), dtype.itemsize, device, not read_only, array)
