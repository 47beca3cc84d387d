"""Turns one layer of a 4-bit checkpoint into what kernels take. Arguments are named as the checkpoint's tensors are."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cutlass_gen.core.checks import one_of
from cutlass_gen.core.errors import InputError
from cutlass_gen.core.sizes import ceil_div
from cutlass_gen.core.tensor import BFLOAT16, FLOAT16, dtype_named
from cutlass_gen.ops.gemm.description import GROUP_SIZES
from cutlass_gen.ops.gemm.int4 import MIDDLE, pack_int4

_IN_ORDER = np.arange(8)
_AWQ_PLACES = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # Of 8 neighbouring columns, within their word.


@dataclass(frozen=True, eq=False)
class Int4Weights:
    """Use as `cg.Gemm(m=..., **weights.fields)`, and call its kernel with `**weights.tensors`."""

    b: NDArray[np.uint8]
    b_scale: NDArray[Any]
    b_zero: NDArray[Any] | None  # None if every zero point is 8.
    k: int

    @property
    def fields(self) -> dict[str, Any]:
        (groups, n), dtype = self.b_scale.shape, self.b_scale.dtype.name
        fields = {"n": n, "k": self.k, "dtype": dtype, "b_dtype": "int4", "group_size": self.k // groups}
        return fields | {"zero_points": self.b_zero is not None}

    @property
    def tensors(self) -> dict[str, NDArray[Any]]:
        return {"b": self.b, "b_scale": self.b_scale} | ({} if self.b_zero is None else {"b_zero": self.b_zero})


def _array(name: str, given: ArrayLike, axes: int = 2) -> NDArray[Any]:
    try:
        array = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name}: expected a NumPy array, as safetensors.numpy loads it: {error}") from None
    if array.ndim != axes or array.size == 0:
        raise InputError(f"{name}: expected {axes} axes, none of them empty; got shape {array.shape}")
    return array


def _nibbles(name: str, given: ArrayLike, axis: int, shape: tuple[int, int], places: NDArray[Any] = _IN_ORDER) -> Any:
    """Unpacks words along an axis, to `shape`."""
    words = _array(name, given)
    packed = tuple(ceil_div(extent, 8) if own == axis else extent for own, extent in enumerate(shape))
    if words.dtype.name not in ("int32", "uint32") or words.shape != packed:
        raise InputError(
            f"{name}: expected int32 of shape {packed}, got {words.dtype} of {words.shape}. "
            "Only 4 bits are supported, and not a layout that was repacked for another kernel."
        )
    rows = words if axis else words.T
    values = np.stack([(rows >> int(4 * place) & 15).astype(np.uint8) for place in places], -1).reshape(len(rows), -1)
    return (values if axis else values.T)[: shape[0], : shape[1]]


def _check_order(name: str, group_index: ArrayLike | None, k: int, groups: int) -> None:
    if group_index is not None and not np.array_equal(
        _array(name, group_index, 1), np.arange(k) // ceil_div(k, groups)
    ):
        raise InputError(f"{name}: reordered groups (desc_act, actorder) are not supported; each must be a run along k")


def _converted(name: str, values: NDArray[Any], scales: NDArray[Any], zeros: Any, dtype: str | None) -> Int4Weights:
    """`values` are [n, k]. The scales, which are called `name`, and the zero points are [groups, n]."""
    k, groups = values.shape[1], len(scales)
    if scales.dtype.name not in ("float16", "bfloat16", "float32"):
        raise InputError(f"{name}: expected floats, got {scales.dtype}")
    if dtype is None and scales.dtype.itemsize != 2:
        raise InputError(f"dtype: {name} is {scales.dtype}, so say whether activations are float16 or bfloat16")
    wanted = dtype_named("dtype", dtype or scales.dtype.name, (FLOAT16, BFLOAT16)).numpy
    # A group that is several of ours long repeats its scale.
    size = k if groups == 1 else next((own for own in GROUP_SIZES[::-1] if k % (own * groups) == 0), None)
    if size is None:
        raise InputError(f"{name}: {groups} groups along a k of {k} are not supported; each must be a multiple of 32")

    def laid_out(array: NDArray[Any]) -> NDArray[Any]:
        return np.ascontiguousarray(array.repeat(k // groups // size, 0).astype(np.float32).astype(wanted))

    with np.errstate(over="ignore"):
        b_scale = laid_out(scales)
    if not np.isfinite(b_scale).all():
        raise InputError(f"{name}: not all are finite in {wanted.name}")
    return Int4Weights(pack_int4(values), b_scale, None if np.all(zeros == MIDDLE) else laid_out(zeros), k)


def from_gptq(
    qweight: ArrayLike,
    qzeros: ArrayLike,
    scales: ArrayLike,
    g_idx: ArrayLike | None = None,
    *,
    checkpoint_format: str = "gptq",
    dtype: str | None = None,
) -> Int4Weights:
    """`checkpoint_format` is as in its `quantization_config`. The first, "gptq", stores each zero point less one."""
    is_first = one_of("checkpoint_format", checkpoint_format, ("gptq", "gptq_v2")) == "gptq"
    scales, k = _array("scales", scales), 8 * len(_array("qweight", qweight))
    zeros = _nibbles("qzeros", qzeros, 1, (len(scales), scales.shape[1])) + is_first & 15
    values = _nibbles("qweight", qweight, 0, (k, scales.shape[1])).T
    _check_order("g_idx", g_idx, k, len(scales))
    return _converted("scales", values, scales, zeros, dtype)


def from_awq(qweight: ArrayLike, qzeros: ArrayLike, scales: ArrayLike, *, dtype: str | None = None) -> Int4Weights:
    """Of its usual version, "gemm"."""
    scales, k = _array("scales", scales), len(_array("qweight", qweight))
    values = _nibbles("qweight", qweight, 1, (k, scales.shape[1]), _AWQ_PLACES).T
    zeros = _nibbles("qzeros", qzeros, 1, (len(scales), scales.shape[1]), _AWQ_PLACES)
    return _converted("scales", values, scales, zeros, dtype)


def from_compressed_tensors(
    weight_packed: ArrayLike,
    weight_scale: ArrayLike,
    weight_shape: ArrayLike,
    weight_zero_point: ArrayLike | None = None,
    weight_g_idx: ArrayLike | None = None,
    *,
    dtype: str | None = None,
) -> Int4Weights:
    """Of the format "pack-quantized". It stores signed values and zero points plus 8."""
    scales, shape = _array("weight_scale", weight_scale), _array("weight_shape", weight_shape, 1)
    if shape.dtype.kind not in "iu" or len(shape) != 2 or shape[0] != len(scales):
        raise InputError(f"weight_shape: expected [n, k] with a row of weight_scale for each n, got {shape.tolist()}")
    (n, k), groups = shape.tolist(), scales.shape[1]
    values = _nibbles("weight_packed", weight_packed, 1, (n, k))
    zeros = MIDDLE if weight_zero_point is None else _nibbles("weight_zero_point", weight_zero_point, 0, (n, groups)).T
    _check_order("weight_g_idx", weight_g_idx, k, groups)
    return _converted("weight_scale", values, scales.T, zeros, dtype)
