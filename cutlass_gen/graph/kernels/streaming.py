"""Sizes the kernel that streams weights past a few rows: templates/include/cutlass_gen_gemm_streamed.cuh."""

from dataclasses import dataclass
from functools import cached_property

from cutlass_gen.core.arena import Arena, Buffer, lay_out
from cutlass_gen.core.sizes import bounds, ceil_div, round_up
from cutlass_gen.core.target import Arch, Feature, parse_arch
from cutlass_gen.ops import mma
from cutlass_gen.ops.gemm.description import Gemm
from cutlass_gen.ops.gemm.int4 import RUN, packed_bytes
from cutlass_gen.ops.operation import Operation

THREADS = 256
UNIT = 16  # Rows of weights in one instruction.
PROLOGUE_BYTES = 1024  # For its reductions, at the start of shared memory.
_MOST_ROWS = 8  # The instruction's other side.
_STEP_BYTES = 128
_FEWEST_STAGES, _MOST_STAGES = 3, 6
_MOST_ROW_BYTES = 2**16  # Every block reads all of a.
_CLUSTERS = (8, 4, 2, 1)
_SMALLEST_CARD = 0.85  # Its share of the multiprocessors that the architecture's typical card has.
_SMALL_SHARE = 2**18  # Bytes that one block may read while others idle.
_MOST_IMBALANCE = 2.5  # A multiprocessor can read about so many times its share of the bandwidth.


@dataclass(frozen=True)
class Streaming:
    op: Gemm
    arch: Arch
    granule: int = 0  # So many neighbouring columns stay within one cluster, for the work that follows.

    @property
    def rows(self) -> int:
        return int(bounds(self.op.m)[1])

    @property
    def _unit_columns(self) -> int:
        return UNIT // self.op.sums_per_output

    @property
    def granule_units(self) -> int:
        return max(1, self.granule // self._unit_columns)

    @property
    def _granules(self) -> int:
        return ceil_div(self.op.n, self._unit_columns * self.granule_units)

    @property
    def _multiprocessors(self) -> int:
        """Not those of the card at hand, on which a source must not depend."""
        return parse_arch(self.arch.name).multiprocessors

    @property
    def cluster(self) -> int:
        sizes = (own for own in _CLUSTERS if self.granule_units % own == 0 and self.arch.has(Feature.WGMMA))
        return next((own for own in sizes if own * self._granules <= self._multiprocessors), 1)

    def _granules_each(self, share: float) -> int:
        return ceil_div(self._granules, max(1, int(share * self._multiprocessors) // self.cluster))

    @property
    def most_granules(self) -> int:
        """Of one cluster."""
        return self._granules_each(_SMALLEST_CARD)

    @property
    def _step_k(self) -> int:
        return 2 * _STEP_BYTES if self.op.is_int4 else _STEP_BYTES // 2

    def _shared_memory(self, stages: int) -> Arena:
        op, warps = self.op, THREADS // 32
        groups = ceil_div(self._step_k, op.compiled_group_size or self._step_k) if op.is_int4 else 0
        stage = UNIT * _STEP_BYTES + round_up(groups * (1 + op.zero_points) * 2 * UNIT, mma.BANK_BYTES)
        units = self.most_granules * self.granule_units // self.cluster
        return lay_out(
            Buffer("prologue", PROLOGUE_BYTES, PROLOGUE_BYTES),
            Buffer("stages", warps * stages * stage, mma.BANK_BYTES),
            Buffer("rows", self.rows * (2 * round_up(op.k, self._step_k) + mma.CHUNK_BYTES), mma.CHUNK_BYTES),
            Buffer("sums", (units + warps) * self.rows * UNIT * 4, mma.CHUNK_BYTES),
        )

    @cached_property
    def stages(self) -> int:
        """Or 0 if too few fit."""
        counts = range(_MOST_STAGES, _FEWEST_STAGES - 1, -1)
        return next((count for count in counts if self._shared_memory(count).size <= self.arch.shared_memory), 0)

    @property
    def shared_memory(self) -> Arena:
        """Over half of all: two blocks on one multiprocessor would take far longer than the rest."""
        needed = self._shared_memory(self.stages)
        return Arena(needed.offsets, max(needed.size, self.arch.shared_memory // 2 + mma.BANK_BYTES))

    @property
    def fits(self) -> bool:
        """Whether it has the shared memory, and blocks enough to draw the weights at the speed of memory."""
        unit_bytes = UNIT * (packed_bytes(self.op.k) if self.op.is_int4 else 2 * self.op.k)
        busiest = self._granules_each(1) * self.granule_units // self.cluster * unit_bytes
        even = self._granules * self.granule_units * unit_bytes / self._multiprocessors
        return self.stages > 0 and busiest <= max(_SMALL_SHARE, _MOST_IMBALANCE * even)


def can_stream(op: Operation, arch: Arch) -> bool:
    if type(op) is not Gemm or mma.rejection(arch, op.input_type) or op.transpose_a or not op.transpose_b:
        return False
    numbers = (op.n, op.k, *(op.strides[name] for name in ("lda", "ldb", "ldd")))
    if not all(isinstance(own, int) and own > 0 for own in numbers) or not 0 < bounds(op.m)[1] <= _MOST_ROWS:
        return False
    if 2 * op.k * bounds(op.m)[1] > _MOST_ROW_BYTES:
        return False
    row_bytes = [tensor.dtype.bytes_for(tensor.strides[-2]) for tensor in op.matrices[:2]]
    is_aligned = not any(own % mma.CHUNK_BYTES for own in (*row_bytes, 2 * op.k, 2 * op.n * op.is_int4))
    return is_aligned and not (op.is_int4 and op.k % RUN) and Streaming(op, arch).fits
