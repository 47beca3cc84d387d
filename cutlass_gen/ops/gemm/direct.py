"""What TMA and the warpgroup instructions ask of a product, and what they cost. `collective` uses them too."""

from cutlass_gen.core.target import Arch
from cutlass_gen.core.tensor import BFLOAT16, FLOAT8, FLOAT16, Tensor
from cutlass_gen.ops import hopper
from cutlass_gen.ops.config import slowest
from cutlass_gen.ops.gemm.product import MAX_TMA_SIZE, Product
from cutlass_gen.ops.hopper import COSTS

_INSTRUCTIONS_A_STEP = 4


def start_label(overlap: bool, prefetch: int) -> str:
    return f"prefetch {prefetch}" if overlap else "no PDL"


def height_unit(op: Product) -> int:
    """Of tiles whose rows are the instruction's columns. No swizzle of a transposed `a` is narrower than 16."""
    return 16 if op.transpose_a else 8


def steps(op: Product) -> int:
    """Along k. Each takes one line of the 128-byte swizzle from every row."""
    return op.steps(op.input_type.elements_in(hopper.LINE_BYTES))


def _stride_rejection(matrix: Tensor) -> str | None:
    return hopper.stride_rejection(matrix.name, matrix.byte_strides[:-1])


def load_rejection(op: Product) -> str | None:
    # A tensor map has no empty axis.
    if not all(0 < size <= MAX_TMA_SIZE for size in op.extents.values()):
        return f"needs every size to be from 1 to {MAX_TMA_SIZE}"
    # The instructions transpose only 16-bit operands.
    if op.input_type.bits != 16 and (op.transpose_a or not op.transpose_b):
        return f"needs transpose_a=False and transpose_b=True for dtype {op.dtype}"
    return _stride_rejection(op.matrices[0]) or _stride_rejection(op.matrices[1])


def store_rejection(op: Product) -> str | None:
    # TMA clips a store only at whole 16 bytes, so it would write into the gap after a ragged row.
    if op.output_type.bytes_for(op.n) % hopper.TMA_ALIGNMENT:
        return f"needs the rows of out to be a multiple of {hopper.TMA_ALIGNMENT} bytes long"
    return _stride_rejection(op.out)


def rejection(op: Product, arch: Arch) -> str | None:
    return hopper.rejection(arch, op.input_type, (FLOAT16, BFLOAT16, FLOAT8)) or load_rejection(op)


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
