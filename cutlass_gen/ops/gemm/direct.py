"""What TMA and the warpgroup instructions ask of a product, and what they cost. `collective` uses them too."""

import math
from collections.abc import Callable
from functools import wraps
from typing import NamedTuple, TypeVar

from cutlass_gen.core.sizes import ceil_div, round_up
from cutlass_gen.core.target import Arch
from cutlass_gen.core.tensor import FLOAT32, Tensor
from cutlass_gen.ops import hopper
from cutlass_gen.ops.config import slowest
from cutlass_gen.ops.costs import COSTS
from cutlass_gen.ops.gemm.description import AnyGemm
from cutlass_gen.ops.gemm.product import MAX_TMA_SIZE, Product

_INSTRUCTIONS_A_STEP = 4
_SECTOR_BYTES = 32
_MOST_SCALED_SUMS = 32  # Up to about so many rows of a, 4-bit kernels scale their sums and not their weights.

Answer = TypeVar("Answer")


class Side(NamedTuple):
    """A tile of one input."""

    rows: float
    sharers: int = 1  # Blocks that each load a part of it.


def once_each(function: Callable[[Product], Answer]) -> Callable[[Product], Answer]:
    """A thousand candidates ask the same of an operation. Like a cached property, the answer stays with it."""
    key = f"{function.__module__}.{function.__name__}"

    @wraps(function)
    def remembered(op: Product) -> Answer:
        known: dict[str, Answer] = op.__dict__
        return known[key] if key in known else known.setdefault(key, function(op))

    return remembered


def even_group(rows: int, near: int) -> int:
    """The height of raster groups that share the rows evenly."""
    return max(1, ceil_div(rows, max(1, round(rows / max(1, near)))))


def start_label(overlap: bool, prefetch: int) -> str:
    return f"prefetch {prefetch}" if overlap else "no PDL"


@once_each
def needs_parts(op: Product) -> bool:
    return op.input_type == FLOAT32 and op.math != "tf32"


@once_each
def promotes(op: Product) -> bool:
    """Whether each step's sums pass through registers of their own."""
    return op.promotes_accumulators or needs_parts(op)


@once_each
def height_unit(op: Product) -> int:
    """Of tiles whose rows are the instruction's columns.

    No swizzle of a transposed `a` is narrower than 16, parts must fill whole patterns, and int8 has fewer instructions.
    """
    return 16 if op.transpose_a or needs_parts(op) or op.input_type.is_integer else 8


@once_each
def columns(op: Product) -> int:
    """Of accumulators. The halves of a gated product take turns, 8 columns at a time."""
    return 2 * round_up(op.n, 8) if op.gated else op.extents["n"]


@once_each
def steps(op: Product) -> int:
    """Along k. Each takes one line of the 128-byte swizzle from every row."""
    return op.steps(op.input_type.elements_in(hopper.LINE_BYTES))


def stride_rejection(matrix: Tensor) -> str | None:
    return hopper.stride_rejection(matrix.name, matrix.byte_strides[:-1])


def size_rejection(op: Product) -> str | None:
    # A tensor map has no empty axis. Nothing is launched for an empty output, which `classic` takes where it can.
    is_never_launched = op.output_size == 0 and bool(op.side_inputs)
    if not is_never_launched and not all(0 < size <= MAX_TMA_SIZE for size in op.extents.values()):
        return f"needs every size to be from 1 to {MAX_TMA_SIZE}"
    return None


def load_rejection(op: Product) -> str | None:
    """Of the inputs as they are."""
    if reason := size_rejection(op):
        return reason
    # The instructions transpose only 16-bit operands.
    if op.input_type.bits != 16 and (op.transpose_a or not op.transpose_b):
        return f"needs transpose_a=False and transpose_b=True for dtype {op.dtype}"
    return stride_rejection(op.matrices[0]) or stride_rejection(op.matrices[1])


@once_each
def store_rejection(op: Product) -> str | None:
    # TMA clips a store only at whole 16 bytes, so it would write into the gap after a ragged row.
    if op.output_type.bytes_for(op.n) % hopper.TMA_ALIGNMENT:
        return f"needs the rows of out to be a multiple of {hopper.TMA_ALIGNMENT} bytes long"
    return stride_rejection(op.out)


def may_pack(op: Product) -> bool:
    return isinstance(op, AnyGemm) and not (op.is_grouped or op.is_int4)


def _unpacked_rejection(op: Product) -> str | None:
    """Of a grouped or a 4-bit product."""
    if op.n % 8 and (op.is_int4 or op.gated):
        return "needs n to be a multiple of 8"
    if op.gated and op.matrices[1].span_bytes >= hopper.TMA_STRIDE_LIMIT:
        return "needs a gated b to be under 2^40 bytes"
    if op.is_grouped and op.is_int4 and (op.output_type.bits != 16 or store_rejection(op)):
        return "needs a 16-bit out with aligned rows"
    return load_rejection(op) or gather_rejection(op)


def gather_rejection(op: Product) -> str | None:
    a = op.matrices[0]
    if op.gather and (a.dtype.bytes_for(op.k) % hopper.TMA_ALIGNMENT or a.byte_strides[0] >= 2**32):
        return f"gathers only rows that are a multiple of {hopper.TMA_ALIGNMENT} bytes long, and under 4 GB apart"
    return None


def rejection(op: Product, arch: Arch) -> str | None:
    if op.is_grouped or op.is_int4:
        return hopper.rejection(arch, op.input_type, op.input_types) or _unpacked_rejection(op)
    if may_pack(op):
        return hopper.rejection(arch, op.input_type, op.input_types) or size_rejection(op)
    return hopper.rejection(arch, op.input_type) or load_rejection(op)


@once_each
def row_alignments(op: Product) -> list[int]:
    """Of `a`, `b` and `out`, in bytes."""
    return [math.gcd(hopper.LINE_BYTES, matrix.byte_strides[-2]) for matrix in op.matrices]


def straddling(alignment: int) -> float:
    """How much more a load costs where rows do not start at L2's lines, or not even at its sectors."""
    if alignment == hopper.LINE_BYTES:
        return 1
    return COSTS["gemm_across_sectors"] if alignment < _SECTOR_BYTES else COSTS["gemm_across_lines"]


def step_clocks(
    rows: float,
    columns: float,
    busy: float,
    stages_in_flight: int,
    passes: int = 1,
    lines: float = 0,
    requests: float = 0,
) -> float:
    """For one stage. The card's clock falls as the share of its multiprocessors that are `busy` grows."""
    products = passes * (rows / hopper.MMA_ROWS) * _INSTRUCTIONS_A_STEP * hopper.instruction_clocks(columns)
    products *= COSTS["gemm_clock"] + COSTS["gemm_clock_when_busy"] * busy
    loads = COSTS["gemm_line_clocks"] * (lines or rows + columns)
    requests *= COSTS["gemm_request_clocks"] + COSTS["gemm_request_clocks_when_busy"] * busy
    return slowest(products, loads, requests, COSTS["gemm_latency_clocks"] / stages_in_flight)


def int4_step_clocks(a: Side, b: Side, depth: int, busy: float, stages_in_flight: int, warpgroups: int) -> float:
    """`warpgroups` widen weights at the same time."""
    instructions = b.rows / hopper.MMA_ROWS * depth / 16
    # Measured times are near the sum of the widening and the products, not the longer of them.
    scaling = COSTS["int4_scaling_clocks"] * (a.rows > _MOST_SCALED_SUMS)
    products = instructions * (COSTS["int4_widening_clocks"] + scaling + COSTS["int4_row_clocks"] * a.rows)
    products += b.rows / hopper.MMA_ROWS * COSTS["int4_step_clocks"]
    widening = instructions * (COSTS["int4_lone_widening_clocks"] + a.rows / 4) / warpgroups
    of_a, of_b = a.rows * depth / 64, b.rows * max(0.5, depth / 256)  # Lines.
    requests = (of_a / a.sharers + of_b) * (
        COSTS["gemm_request_clocks"] + COSTS["gemm_request_clocks_when_busy"] * busy
    )
    loads = COSTS["gemm_line_clocks"] * (of_a + of_b)
    return slowest(products, widening, loads, requests, COSTS["gemm_latency_clocks"] / stages_in_flight)


def memory_microseconds(op: Product, arch: Arch, busy: float, rereads_b: bool) -> float:
    factor = COSTS["gemm_memory"] + COSTS["gemm_memory_when_idle"] * (1 - busy)
    return op.bytes_moved / arch.memory_bytes_per_us * (factor + rereads_b * COSTS["gemm_memory_when_reread"])


def start_microseconds(leaves_room: bool) -> float:
    """A kernel that leaves half of the GPU free lets the next one set itself up meanwhile."""
    return COSTS["gemm_start_with_room_us"] if leaves_room else COSTS["gemm_start_us"]
