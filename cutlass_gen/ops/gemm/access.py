"""How wide a kernel's memory accesses can be, and what that asks of the caller's pointers."""

import math

from cutlass_gen.core.status import TENSOR_ALIGNMENT
from cutlass_gen.core.tensor import Tensor
from cutlass_gen.ops.gemm.product import Product


def vector_width(matrix: Tensor, most: int = TENSOR_ALIGNMENT) -> int:
    """The most elements in an access that never straddles the end of a row and is always aligned."""
    return math.gcd(most, matrix.dtype.elements_in(TENSOR_ALIGNMENT), matrix.shape[-1], *matrix.strides[:-1])


def operand_alignments(op: Product, width: int) -> dict[str, int]:
    """For an epilogue that reads `width` neighbouring columns at once."""
    return {
        operand.name: min(TENSOR_ALIGNMENT, operand.dtype.bytes_for(width if "n" in operand.axes else 1))
        for operand in op.fused.operands
    }
