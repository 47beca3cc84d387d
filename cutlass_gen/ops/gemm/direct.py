"""What the two `direct` kernels share."""

from cutlass_gen.core.target import Arch
from cutlass_gen.core.tensor import BFLOAT16, FLOAT8, FLOAT16
from cutlass_gen.ops import hopper
from cutlass_gen.ops.config import slowest
from cutlass_gen.ops.gemm import tma
from cutlass_gen.ops.gemm.product import Product

_INSTRUCTIONS_A_STEP = 4


def start_label(overlap: bool, prefetch: int) -> str:
    return f"prefetch {prefetch}" if overlap else "no PDL"


def height_unit(op: Product) -> int:
    """Of tiles whose rows are the instruction's columns. No swizzle of a transposed `a` is narrower than 16."""
    return 16 if op.transpose_a else 8


def rejection(op: Product, arch: Arch) -> str | None:
    return hopper.rejection(arch, op.input_type, (FLOAT16, BFLOAT16, FLOAT8)) or tma.load_rejection(op)


# The cost models' numbers are rounded from a fit to some 10000 timings of 137 shapes outside the benchmarks.


def step_clocks(rows: int, columns: int, busy: float, stages_in_flight: int) -> float:
    """For one stage. The card's clock falls as the share of its multiprocessors that are `busy` grows."""
    products = rows // hopper.MMA_ROWS * _INSTRUCTIONS_A_STEP * hopper.instruction_clocks(columns)
    return slowest(products * (0.69 + 0.47 * busy), 1.35 * (rows + columns), 1400 / stages_in_flight)


def memory_microseconds(op: Product, arch: Arch, busy: float, rereads_b: bool) -> float:
    return op.bytes_moved / arch.memory_bytes_per_us * (1.05 + 0.27 * (1 - busy) + 0.14 * rereads_b)


def start_microseconds(leaves_room: bool) -> float:
    """A kernel that leaves half of the GPU free lets the next one set itself up meanwhile."""
    return 0.7 if leaves_room else 2
