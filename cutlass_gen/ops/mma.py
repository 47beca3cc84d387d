"""Limits and rates that the `direct` kernels on mma.sync share."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cutlass_gen.core.target import Arch, Feature, needs
from cutlass_gen.core.tensor import BFLOAT16, FLOAT8, FLOAT16, DType
from cutlass_gen.ops.config import slowest, type_rejection
from cutlass_gen.ops.occupancy import SCHEDULERS

CHUNK_BYTES = 16  # Of one cp.async.
SLICE_BYTES = 32  # Of k, in one instruction.
BANK_BYTES = 128  # What shared memory moves in a clock.
_LONGEST_PITCH = 2**36  # Kernels count the chunks between rows in 32 bits.
_FEATURES = Feature.CP_ASYNC | Feature.WIDE_MMA


def rejection(arch: Arch, inputs: DType, allowed: Sequence[DType] = (FLOAT16, BFLOAT16)) -> str | None:
    if not arch.has(_FEATURES):
        return needs(_FEATURES)
    if reason := type_rejection(inputs, allowed):
        return reason
    if inputs == FLOAT8 and not arch.has(Feature.FLOAT8):
        return f"{needs(Feature.FLOAT8)} for dtype {inputs.name}"
    return None


def can_copy(byte_offsets: Iterable[int], row_bytes: int) -> bool:
    """Whether rows that start at sums of those offsets, `row_bytes` apart, are whole chunks."""
    return row_bytes < _LONGEST_PITCH and not any(offset % CHUNK_BYTES for offset in byte_offsets)


def starts(arch: Arch) -> tuple[bool, ...]:
    """The values of `overlap`."""
    return (True, False) if arch.has(Feature.PDL) else (False,)


def start_rejection(arch: Arch, overlap: bool) -> str | None:
    return None if overlap in starts(arch) else f"{needs(Feature.PDL)} for overlap"


class StepCost(NamedTuple):
    """The clocks that one block's step takes of a multiprocessor's units."""

    warps: int
    products: float
    shared_memory: float
    others: float  # Of its schedulers, for all other instructions.
    loads: float  # From L2.
    latency: float  # Which its warps spend waiting.
    alone: float  # Times its instructions' clocks, when no other block fills the gaps between them.

    def clocks(self, blocks: int) -> float:
        """For that many blocks side by side. One's work fills the time in which another waits."""
        crowding = SCHEDULERS / self.warps  # Fewer warps than schedulers leave some idle.
        turns = max(1, blocks, crowding)
        together = slowest(turns * self.products, turns * self.others, blocks * self.shared_memory, blocks * self.loads)
        alone = crowding * (self.products + self.others)
        return slowest(together, self.alone * alone + self.latency)
