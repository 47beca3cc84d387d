"""Copies NumPy arrays, whatever their strides, to and from the layout that a kernel was built for."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cutlass_gen.core.errors import InputError
from cutlass_gen.core.tensor import Tensor
from cutlass_gen.runtime.driver import DeviceBuffer


def laid_out(tensor: Tensor, memory: NDArray[np.uint8]) -> NDArray[Any]:
    """The tensor's elements within its span of bytes."""
    return np.ndarray(tensor.shape, tensor.dtype.numpy, memory, strides=tensor.byte_strides if tensor.size else None)


def upload(tensor: Tensor, array: NDArray[Any], stream: int) -> DeviceBuffer:
    memory = np.zeros(tensor.span_bytes, np.uint8)
    elements = laid_out(tensor, memory)
    elements[...] = array.reshape(tensor.shape)
    # Only a batch can overlap itself.
    if len(tensor.shape) > 2 and not tensor.is_packed and elements.tobytes() != array.tobytes():
        raise InputError(f"{tensor.name}: with strides {tensor.strides} its matrices overlap, but their values differ")
    buffer = DeviceBuffer(memory.size)
    buffer.upload(memory, stream)
    return buffer
