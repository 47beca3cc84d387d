"""The one layout of 4-bit weights. templates/include/cutlass_gen_int4.cuh says why it is so."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cutlass_gen.core.errors import InputError
from cutlass_gen.core.sizes import round_up

RUN = 32  # Neighbours along k that share 16 bytes.
MIDDLE = 8  # The zero point, unless others are given.
SPREAD = 4.6  # The standard deviation of values that are all equally likely.
# For each half of a byte in a run, the lower first: which of the run's values it holds.
ORDER = np.array([2 * word + 8 * pair + member for word in range(4) for member in range(2) for pair in range(4)])


def packed_bytes(k: int) -> int:
    return round_up(k, RUN) // 2


def pack_int4(values: ArrayLike) -> NDArray[np.uint8]:
    """From [..., n, k] whole numbers of 0 to 15, to the [..., n, ceil(k / 32) * 16] bytes that kernels take as `b`."""
    given = np.asarray(values)
    if given.dtype.kind not in "iu" or given.ndim < 2:
        raise InputError(f"values: expected whole numbers of shape [n, k], got {given.dtype} of shape {given.shape}")
    if given.size and not 0 <= given.min() <= given.max() <= 15:
        raise InputError(f"values: must be from 0 to 15, got {given.min()} to {given.max()}; add 8 to signed ones")
    *rows, k = given.shape
    padded = np.zeros((*rows, round_up(k, RUN)), np.uint8)
    padded[..., :k] = given
    runs = padded.reshape(*rows, padded.shape[-1] // RUN, RUN)
    packed = runs.take(ORDER[::2], -1) | runs.take(ORDER[1::2], -1) << 4
    return packed.astype(np.uint8, copy=False).reshape(*rows, packed_bytes(k))


def unpacked(packed: NDArray[np.uint8], k: int) -> NDArray[np.uint8]:
    *rows, size = packed.shape
    halves = np.stack([packed & 15, packed >> 4], -1).reshape(*rows, 2 * size // RUN, RUN)
    return halves.take(ORDER.argsort(), -1).reshape(*rows, 2 * size)[..., :k].astype(np.uint8, copy=False)


def dequantised(
    packed: NDArray[np.uint8], k: int, scales: NDArray[Any], zeros: NDArray[Any] | None
) -> NDArray[np.float64]:
    def spread(of_groups: NDArray[Any]) -> NDArray[np.float64]:
        return of_groups.astype(np.float64).mT.repeat(k // of_groups.shape[-2], -1)

    return (unpacked(packed, k) - (np.float64(MIDDLE) if zeros is None else spread(zeros))) * spread(scales)
