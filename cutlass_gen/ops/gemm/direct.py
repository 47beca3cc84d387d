"""What the two `direct` forms share."""

from cutlass_gen.ops import hopper
from cutlass_gen.ops.config import overlapped
from cutlass_gen.ops.gemm import tma
from cutlass_gen.ops.gemm.product import Product
from cutlass_gen.target import Arch
from cutlass_gen.tensor import BFLOAT16, FLOAT8, FLOAT16

_INSTRUCTIONS_A_STEP = 4

# Ways to start a kernel: whether it overlaps the previous one, and how many steps it then prefetches.
STARTS = ((True, 4), (True, 2), (True, 0), (True, 8), (False, 0))


def start_label(overlap: bool, prefetch: int) -> str:
    return f"prefetch {prefetch}" if overlap else "no overlap"


def height_unit(op: Product) -> int:
    """Of tiles whose rows are the instruction's columns. No swizzle of a transposed `a` is narrower than 16."""
    return 16 if op.transpose_a else 8


def refusal(op: Product, arch: Arch) -> str | None:
    return hopper.refusal(arch, op.input_type, (FLOAT16, BFLOAT16, FLOAT8)) or tma.load_refusal(op)


# The cost models' numbers are rounded from a least-squares fit to some 5000 timings of shapes outside the benchmarks.


def step_clocks(rows: int, columns: int, loaded_bytes: float, stages_in_flight: int) -> float:
    """For one stage. `loaded_bytes` is what the average multiprocessor reads from L2 meanwhile."""
    products = rows // hopper.MMA_ROWS * _INSTRUCTIONS_A_STEP * hopper.instruction_clocks(columns)
    return max(0.7 * products, rows + columns, 1300 / stages_in_flight) + loaded_bytes / 110


def microseconds(op: Product, arch: Arch, clocks: float, leaves_room: bool) -> float:
    """A kernel that leaves half of the GPU free lets the next one set itself up meanwhile."""
    start = 1 if leaves_room else 2
    return start + overlapped(clocks / arch.clocks_per_us, op.bytes_moved / arch.memory_bytes_per_us)
