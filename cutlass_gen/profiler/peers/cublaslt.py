"""The cuBLASLt that PyTorch has loaded, through ctypes. PyTorch itself runs only the heuristic's first choice."""

import ctypes
import weakref
from collections.abc import Mapping
from ctypes import byref, c_float, c_int8, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from enum import IntEnum, IntFlag
from functools import cache
from typing import Any

import torch

from cutlass_gen.core.tensor import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, INT8, INT32, Tensor

WORKSPACE_BYTES = 64 * 2**20
_MOST_ALGORITHMS = 64  # Far more than the heuristic offers.

# The numbers are those of cublasLt.h and library_types.h.
_TYPES = {FLOAT32: 0, FLOAT16: 2, INT8: 3, INT32: 10, BFLOAT16: 14, FLOAT8: 28}
_COMPUTE_32F, _COMPUTE_32I, _COMPUTE_TF32 = 68, 72, 77
_BATCH_COUNT, _BATCH_STRIDE = 5, 6
_MAX_WORKSPACE_BYTES = 1


class Attribute(IntEnum):
    """Of a product's descriptor. cuBLASLt's matrices are column-major, so its A is our b."""

    TRANSPOSE_B = 3
    TRANSPOSE_A = 4
    EPILOGUE = 7
    BIAS = 8
    SCALE_OF_B = 17
    SCALE_OF_A = 18
    FAST_SUMS = 25


class Fusion(IntFlag):
    NONE = 0
    RELU = 2
    BIAS = 4
    GELU_TANH = 32


class Algorithm(ctypes.Structure):
    """A cublasLtMatmulHeuristicResult_t, which starts with the algorithm itself."""

    _fields_ = (
        ("data", c_uint64 * 8),
        ("workspace_bytes", c_size_t),
        ("status", c_int32),
        ("waves", c_float),
        ("reserved", c_int32 * 4),
    )


@cache
def _library() -> Any:
    try:
        library = ctypes.CDLL(f"libcublasLt.so.{str(torch.version.cuda).partition('.')[0]}")
    except OSError as error:
        raise RuntimeError(str(error)) from None
    library.cublasLtGetStatusName.restype = ctypes.c_char_p
    return library


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_library(), f"cublasLt{function}")(*arguments):
        raise RuntimeError(_library().cublasLtGetStatusName(status).decode())


@cache
def _handle(device: int) -> c_void_p:
    _call("Create", byref(handle := c_void_p()))
    return handle


class _Descriptor:
    def __init__(self, kind: str, *arguments: object) -> None:
        self._kind, self._as_parameter_ = kind, c_void_p()  # ctypes passes the latter in this object's place.
        _call(f"{kind}Create", byref(self._as_parameter_), *arguments)
        weakref.finalize(self, _call, f"{kind}Destroy", self._as_parameter_).atexit = False

    def set(self, attribute: int, value: Any) -> None:
        _call(f"{self._kind}SetAttribute", self, int(attribute), byref(value), c_size_t(ctypes.sizeof(value)))


def _layout(matrix: Tensor, batches: int) -> _Descriptor:
    """A row-major matrix is its own transpose in column-major."""
    *batch_axis, rows, columns = matrix.shape
    layout = _Descriptor(
        "MatrixLayout", _TYPES[matrix.dtype], c_uint64(columns), c_uint64(rows), c_int64(matrix.strides[-2])
    )
    if batches > 1:
        layout.set(_BATCH_COUNT, c_int32(batches))
        layout.set(_BATCH_STRIDE, c_int64(matrix.strides[0] if batch_axis else 0))
    return layout


class Matmul:
    """out = fusion(a @ b + residual), on the current device. Without `transposes`, a is [m, k] and b is [k, n]."""

    def __init__(
        self, a: Tensor, b: Tensor, out: Tensor, transposes: tuple[bool, bool], math: str | None, fusion: Fusion
    ) -> None:
        is_integer, batches = a.dtype.is_integer, out.shape[0] if len(out.shape) == 3 else 1
        compute = _COMPUTE_32I if is_integer else _COMPUTE_TF32 if math == "tf32" else _COMPUTE_32F
        self._product = _Descriptor("MatmulDesc", compute, _TYPES[INT32 if is_integer else FLOAT32])
        self._product.set(Attribute.TRANSPOSE_A, c_int32(transposes[0]))
        self._product.set(Attribute.TRANSPOSE_B, c_int32(transposes[1]))
        self._product.set(Attribute.EPILOGUE, c_int32(fusion or 1))
        self._product.set(Attribute.FAST_SUMS, c_int8(math == "fast"))
        self._a, self._b, self._out = (_layout(matrix, batches) for matrix in (a, b, out))
        self._number: Any = c_int32 if is_integer else c_float
        self._workspace = torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")
        self._handle = _handle(torch.cuda.current_device())

    def point_at(self, tensors: Mapping[Attribute, Any]) -> None:
        """The bias and the scales. The heuristic reads their alignment too."""
        for attribute, tensor in tensors.items():
            self._product.set(attribute, c_void_p(tensor.data_ptr()))

    def algorithms(self) -> list[Algorithm]:
        """All that the heuristic offers, its favourite first."""
        preference, found, count = _Descriptor("MatmulPreference"), (Algorithm * _MOST_ALGORITHMS)(), c_int32()
        preference.set(_MAX_WORKSPACE_BYTES, c_uint64(WORKSPACE_BYTES))
        problem = (self._handle, self._product, self._b, self._a, self._out, self._out)
        _call("MatmulAlgoGetHeuristic", *problem, preference, len(found), found, byref(count))
        if not count.value:
            raise RuntimeError("it offers no algorithm")
        return list(found[: count.value])

    def run(self, algorithm: Algorithm, a: Any, b: Any, out: Any, residual: Any = None) -> None:
        def address(tensor: Any) -> c_void_p:
            return c_void_p(tensor.data_ptr())

        alpha, beta = self._number(1), self._number(residual is not None)
        _call(
            "Matmul",
            *(self._handle, self._product),
            *(byref(alpha), address(b), self._b, address(a), self._a),
            *(byref(beta), address(out if residual is None else residual), self._out, address(out), self._out),
            *(byref(algorithm), address(self._workspace), c_size_t(WORKSPACE_BYTES)),
            c_void_p(torch.cuda.current_stream().cuda_stream),
        )
