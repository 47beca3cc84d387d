"""Reads the arrays that users give as weights. PyTorch is not imported: whoever holds a tensor has loaded it."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from cutlass_gen.core.checks import reading
from cutlass_gen.core.errors import InputError
from cutlass_gen.core.tensor import FLOATS, GRAPH_DTYPES_BY_ARRAY_NAME, DType

Checkpoint = Mapping[str, Callable[[], Any]]  # Each array is read only when it is needed.


@dataclass(frozen=True)
class WeightSource:
    """What a checkpoint must hold."""

    names: tuple[str, ...]  # Of a tied weight, any one will do.
    dtype: DType
    shape: tuple[int, ...]
    is_optional: bool  # Like a buffer that PyTorch leaves out of a state_dict. Nothing is computed from it beforehand.

    def converted(self, array: Any) -> NDArray[Any]:
        dtype, shape = type_and_shape(self.names[0], array)
        if shape != self.shape or not (dtype == self.dtype or {dtype, self.dtype} <= {*FLOATS}):
            expected = f"{self.dtype.name} {list(self.shape)}"
            raise InputError(f"{self.names[0]}: expected {expected}, got {dtype.name} {list(shape)}")
        try:
            with np.errstate(over="raise"):
                return as_numpy(array).astype(self.dtype.numpy, copy=False)
        except FloatingPointError:
            raise InputError(f"{self.names[0]}: has values that are too large for {self.dtype.name}") from None


def _is_tensor(array: Any) -> bool:
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def type_and_shape(name: str, array: Any) -> tuple[DType, tuple[int, ...]]:
    """As for constants, float64 counts as float32."""
    if not (isinstance(array, np.ndarray | np.generic) or _is_tensor(array)):
        raise InputError(f"{name}: expected a NumPy array or a PyTorch tensor, got {type(array).__name__}")
    if _is_tensor(array) and (array.is_meta or array.layout != sys.modules["torch"].strided):
        raise InputError(f"{name}: expected a dense tensor that has data")
    found = str(array.dtype).removeprefix("torch.") if _is_tensor(array) else array.dtype.name
    found = found.replace("float64", "float32")
    if (dtype := GRAPH_DTYPES_BY_ARRAY_NAME.get(found)) is None:
        raise InputError(f"{name}: a graph has no type {array.dtype}")
    return dtype, tuple(array.shape)


def as_numpy(array: Any) -> NDArray[Any]:
    """It shares the memory of whatever is on the host."""
    if not _is_tensor(array):
        return np.asarray(array)
    torch, tensor = sys.modules["torch"], array.detach().resolve_neg().cpu()
    if tensor.is_floating_point() and tensor.element_size() < 4:  # PyTorch does not know NumPy's narrow floats.
        bits = tensor.view(torch.int16 if tensor.element_size() == 2 else torch.uint8)
        return np.asarray(bits.numpy().view(type_and_shape("tensor", tensor)[0].numpy))
    return np.asarray(tensor.numpy())


def _read_tensor(path: str | os.PathLike[str], name: str) -> Any:
    """The file is opened for each, since the pages of an open one would add up in memory."""
    with reading(f"{path}: {name}"), safetensors.safe_open(path, "numpy") as file:
        return file.get_tensor(name)


def read_checkpoint(given: object) -> Checkpoint:
    """Arrays by name, or the paths of safetensors files."""
    if isinstance(given, Mapping):
        return {name: partial(given.__getitem__, name) for name in given}
    paths = given if isinstance(given, Sequence) and not isinstance(given, str) else [given]
    found: dict[str, Callable[[], Any]] = {}
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"checkpoint: expected arrays by name, or paths of safetensors files, got {path!r}")
        try:
            with safetensors.safe_open(path, "numpy") as file:
                names = file.keys()
        except (safetensors.SafetensorError, OSError) as error:
            raise InputError(f"{path}: cannot be read as a safetensors file: {error}") from error
        found |= {name: partial(_read_tensor, path, name) for name in names}
    return found
