"""What TMA and the warpgroup instructions ask of a product, on `direct` and `collective` alike."""

from cutlass_gen.core.tensor import Tensor
from cutlass_gen.ops import hopper
from cutlass_gen.ops.gemm.product import MAX_TMA_SIZE, Product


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
