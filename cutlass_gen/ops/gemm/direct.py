"""What the two `direct` forms share."""

from cutlass_gen.ops import hopper
from cutlass_gen.ops.config import overlapped
from cutlass_gen.ops.gemm.description import MAX_TMA_SIZE, Matmul
from cutlass_gen.target import Arch
from cutlass_gen.tensor import Tensor

STEP_K = 64  # Elements along k in one stage: one line of the 128-byte swizzle.

# Ways to start a kernel: whether it overlaps the previous one, and how many steps it then prefetches.
STARTS = ((True, 4), (True, 2), (True, 0), (True, 8), (False, 0))


def start_label(overlap: bool, prefetch: int) -> str:
    return f"prefetch {prefetch}" if overlap else "no overlap"


def tma_refusal(op: Matmul, arch: Arch, matrices: tuple[Tensor, ...]) -> str | None:
    if reason := hopper.refusal(arch, op.input_type):
        return reason
    # A tensor map has no empty axis.
    if not all(0 < size <= MAX_TMA_SIZE for size in op.sizes.values()):
        return f"needs every size to be from 1 to {MAX_TMA_SIZE}"
    return next(
        filter(None, (hopper.stride_refusal(matrix.name, matrix.byte_strides[:-1]) for matrix in matrices)), None
    )


# The cost models' numbers are rounded from a least-squares fit to some 5000 timings of shapes outside the benchmarks.


def step_clocks(rows: int, columns: int, loaded_bytes: float, stages_in_flight: int) -> float:
    """For one stage. `loaded_bytes` is what the average multiprocessor reads from L2 meanwhile."""
    products = rows // hopper.MMA_ROWS * (STEP_K // 16) * hopper.instruction_clocks(columns)
    return max(0.7 * products, rows + columns, 1300 / stages_in_flight) + loaded_bytes / 110


def microseconds(op: Matmul, arch: Arch, clocks: float, leaves_room: bool) -> float:
    """A kernel that leaves half of the GPU free lets the next one set itself up meanwhile."""
    start = 1 if leaves_room else 2
    return start + overlapped(clocks / arch.clocks_per_us, op.bytes_moved / arch.memory_bytes_per_us)
