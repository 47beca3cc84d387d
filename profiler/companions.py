"""Operations that lack one feature of a benchmark's row. Our kernels for them show what that feature costs."""

from dataclasses import replace

from cutlass_gen import ops
from cutlass_gen.ops.attention.description import Attention
from cutlass_gen.ops.gemm.description import AnyGemm
from cutlass_gen.ops.operation import Operation
from cutlass_gen.profiler.peers.attention_operands import unpaged

USUAL_PAGE = 16
PLAIN = "plain product"  # Of a gated product's 2n columns.
WIDE = "kernel with a 16-bit cache"
LARGER_PAGES = f"kernel with pages of {USUAL_PAGE}"
UNPAGED = "unpaged kernel"


def companions(op: Operation) -> dict[str, Operation]:
    """By what a row's notes call them."""
    if isinstance(op, AnyGemm) and op.gated and isinstance(op.n, int) and not op.side_inputs:
        dropped = ("gated", "epilogue", "operands", "ldd", "batch_stride_d")
        fields = {name: value for name, value in op.to_dict().items() if name not in dropped}
        return {PLAIN: ops.from_dict(fields | {"name": f"{op.name}_plain", "n": 2 * op.n})}
    if not isinstance(op, Attention) or op.varlen or op.dims:
        return {}
    if op.kv_dtype:
        return {WIDE: replace(op, name=f"{op.name}_wide", kv_dtype=None)}
    if op.is_paged and op.sizes["page_size"] < USUAL_PAGE:
        full = replace(unpaged(op), name=f"{op.name}_larger_pages", page_size=USUAL_PAGE)
        return {LARGER_PAGES: full}
    return {UNPAGED: replace(unpaged(op), name=f"{op.name}_unpaged")} if op.is_paged else {}
