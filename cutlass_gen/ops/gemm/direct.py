"""What the two `direct` kernels share."""

from cutlass_gen.core.target import Arch
from cutlass_gen.core.tensor import BFLOAT16, FLOAT8, FLOAT16
from cutlass_gen.ops import hopper
from cutlass_gen.ops.config import slowest
from cutlass_gen.ops.gemm import tma
from cutlass_gen.ops.gemm.product import Product
from cutlass_gen.ops.hopper import COSTS

_INSTRUCTIONS_A_STEP = 4


def start_label(overlap: bool, prefetch: int) -> str:
    return f"prefetch {prefetch}" if overlap else "no PDL"


def height_unit(op: Product) -> int:
    """Of tiles whose rows are the instruction's columns. No swizzle of a transposed `a` is narrower than 16."""
    return 16 if op.transpose_a else 8


def rejection(op: Product, arch: Arch) -> str | None:
    return hopper.rejection(arch, op.input_type, (FLOAT16, BFLOAT16, FLOAT8)) or tma.load_rejection(op)


def step_clocks(rows: int, columns: int, busy: float, stages_in_flight: int) -> float:
    """For one stage. The card's clock falls as the share of its multiprocessors that are `busy` grows."""
    products = rows // hopper.MMA_ROWS * _INSTRUCTIONS_A_STEP * hopper.instruction_clocks(columns)
    products *= COSTS["gemm_clock"] + COSTS["gemm_clock_when_busy"] * busy
    loads = COSTS["gemm_line_clocks"] * (rows + columns)
    return slowest(products, loads, COSTS["gemm_latency_clocks"] / stages_in_flight)


def memory_microseconds(op: Product, arch: Arch, busy: float, rereads_b: bool) -> float:
    factor = COSTS["gemm_memory"] + COSTS["gemm_memory_when_idle"] * (1 - busy)
    return op.bytes_moved / arch.memory_bytes_per_us * (factor + rereads_b * COSTS["gemm_memory_when_reread"])


def start_microseconds(leaves_room: bool) -> float:
    """A kernel that leaves half of the GPU free lets the next one set itself up meanwhile."""
    return COSTS["gemm_start_with_room_us"] if leaves_room else COSTS["gemm_start_us"]
