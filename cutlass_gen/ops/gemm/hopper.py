"""Limits and rates that the two `direct` forms share."""

from cutlass_gen.ops.config import CompileCost
from cutlass_gen.ops.gemm.description import MAX_SIZE, Matmul
from cutlass_gen.target import HOPPER, Arch
from cutlass_gen.tensor import Tensor

COMPILE_COST = CompileCost(memory=700 * 2**20, together=16)

STEP_K = 64  # Elements along k in one stage: one line of the 128-byte swizzle.
LINE_BYTES = 128
SWIZZLE_ALIGNMENT = 1024
TMA_ALIGNMENT = 16
MMA_ROWS = 64
BARRIER_BYTES = 8

# Ways to start a kernel: whether it overlaps the previous one, and how many steps it then prefetches.
STARTS = ((True, 4), (True, 2), (True, 0), (True, 8), (False, 0))


def start_label(overlap: bool, prefetch: int) -> str:
    return f"prefetch {prefetch}" if overlap else "no overlap"


def blocks_that_fit(shared_memory: int) -> int:
    """On one multiprocessor. The driver keeps 1 KB for each block."""
    return (HOPPER.shared_memory + 1024) // (shared_memory + 1024)


def tma_refusal(op: Matmul, arch: Arch, matrices: tuple[Tensor, ...]) -> str | None:
    if arch != HOPPER:
        return "needs sm_90a"
    if op.input_type.bytes != 2:
        return f"takes float16 and bfloat16, not dtype {op.dtype}"
    # A tensor map has no empty axis, and a tile's far edge must still be a 32-bit coordinate.
    if not all(0 < size <= MAX_SIZE - 1024 for size in op.sizes.values()):
        return f"needs every size to be from 1 to {MAX_SIZE - 1024}"
    for matrix in matrices:
        if any(stride % TMA_ALIGNMENT or stride >= 2**40 for stride in matrix.byte_strides[:-1]):
            return f"needs the strides of {matrix.name} to be multiples of {TMA_ALIGNMENT} bytes, under 2^40"
    return None


# The cost models' numbers are rounded from a least-squares fit to some 5000 timings of shapes outside the benchmarks.


def step_clocks(rows: int, columns: int, loaded_bytes: float, stages_in_flight: int) -> float:
    """For one stage. `loaded_bytes` is what the average multiprocessor reads from L2 meanwhile."""
    # Each instruction rereads its operands from shared memory, which limits narrow ones.
    products = rows // MMA_ROWS * (STEP_K // 16) * max(columns / 2, 16 + columns / 4)
    return max(0.7 * products, rows + columns, 1300 / stages_in_flight) + loaded_bytes / 110


def microseconds(op: Matmul, arch: Arch, clocks: float, leaves_room: bool) -> float:
    """A kernel that leaves half of the GPU free lets the next one set itself up meanwhile."""
    times = (clocks / arch.clocks_per_us, op.bytes_moved / arch.memory_bytes_per_us)
    return (1 if leaves_room else 2) + max(times) + 0.25 * min(times)
