"""Limits and rates that the `direct` kernels on TMA and WGMMA share."""

from collections.abc import Callable, Iterable, Sequence

from cutlass_gen.core.arena import Arena
from cutlass_gen.core.target import HOPPER, Arch, Feature, needs
from cutlass_gen.core.tensor import BFLOAT16, FLOAT16, DType
from cutlass_gen.ops.config import type_rejection

LINE_BYTES = 128
SWIZZLE_ALIGNMENT = 1024
TMA_ALIGNMENT = 16
TMA_STRIDE_LIMIT = 2**40
MMA_ROWS = 64
BARRIER_BYTES = 8


def rejection(arch: Arch, inputs: DType, allowed: Sequence[DType] = (FLOAT16, BFLOAT16)) -> str | None:
    if not arch.has(Feature.WGMMA):
        return needs(Feature.WGMMA)
    return type_rejection(inputs, allowed)


def stride_rejection(name: str, byte_strides: Iterable[int]) -> str | None:
    if any(stride % TMA_ALIGNMENT or stride >= TMA_STRIDE_LIMIT for stride in byte_strides):
        return f"needs the strides of {name} to be multiples of {TMA_ALIGNMENT} bytes, under 2^40"
    return None


def places_for_clusters(arch: Arch, size: int, resident: int = 1) -> int:
    """How many blocks run at once. A cluster stays within one group of multiprocessors."""
    if size <= 2:
        return arch.multiprocessors * resident
    # Of Hopper's 132, about 120 lie in groups of 16.
    return max(size, 16 * resident // size * size * arch.multiprocessors * 120 // (132 * 16))


def instruction_clocks(columns: float) -> float:
    """Each instruction rereads both operands from shared memory, which limits narrow ones."""
    return max(columns / 2, 16 + columns / 4)


def deepest_pipeline(layout: Callable[[int], Arena], most: int, resident: int) -> int:
    """The most stages, from 3 on, with which `resident` blocks share a multiprocessor. Otherwise 0."""
    return next((stages for stages in range(most, 2, -1) if HOPPER.blocks_that_fit(layout(stages).size) >= resident), 0)
