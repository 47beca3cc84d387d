"""Other libraries' products that show a row's limit, or what its feature gains. They need not compute the same."""

import dataclasses
from functools import partial

from cutlass_gen.core.tensor import FLOAT8
from cutlass_gen.ops.gemm.description import AnyGemm, Gemm
from cutlass_gen.ops.operation import Operation
from cutlass_gen.profiler.peers import algorithms, quantised
from cutlass_gen.profiler.peers.epilogue import Arguments, Peer

CEILING = "ceiling"  # cuBLASLt's float8 product. It has one scale for each tensor, so it is no peer.
DENSE = "dense product"  # Of all rows with the first group's weights, and no epilogue.
CUBLAS = "16-bit product in cuBLAS"


def _dense(op: AnyGemm, sample: Arguments) -> dict[str, Peer]:
    shared = {
        field: getattr(op, field) for field in ("m", "k", "dtype", "out_dtype", "math", "transpose_b", "lda", "ldb")
    }
    dense = Gemm(n=op.sums_per_output * op.n, **shared)
    out = sample["out"].new_empty(dense.out.shape)

    def on_first_group(peer: Peer, arguments: Arguments) -> object:
        return peer(
            {**arguments, "out": out} | {name: arguments[name][0] for name in ("b", "b_scale") if name in arguments}
        )

    offered: dict[str, Peer] = {"_scaled_mm": partial(quantised.scaled_mm, dense)}
    if not op.is_block_scaled:
        offered = algorithms.peers(dense, sample)
    return {name: partial(on_first_group, peer) for name, peer in offered.items()}


def yardsticks(op: Operation, sample: Arguments) -> dict[str, dict[str, Peer]]:
    """By what a row's notes call them. The fastest of each counts."""
    if not isinstance(op, AnyGemm):
        return {}
    if op.is_grouped:
        # With few rows, reading one group's weights is far less work.
        is_comparable = not op.is_int4 and op.m >= 128 * op.batches
        return {DENSE: _dense(op, sample)} if is_comparable else {}
    if op.is_int4:
        return {CUBLAS: quantised.cublas(op, sample)}
    if op.input_type == FLOAT8 and not op.gated:
        return {CEILING: algorithms.peers(dataclasses.replace(op, epilogue="acc", operands=None, scaling=None), sample)}
    return {}
