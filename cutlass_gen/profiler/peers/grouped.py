"""A grouped GEMM as PyTorch computes it."""

from functools import partial
from typing import Any

import numpy as np
import torch

from cutlass_gen.ops.gemm.grouped_description import GemmGrouped
from cutlass_gen.profiler.peers import gemm, quantised
from cutlass_gen.profiler.peers.epilogue import Arguments, Peer, finished


def with_groups(op: GemmGrouped, arguments: Arguments) -> Arguments:
    """The uneven ones with which it is tuned."""
    indices = op.sample_indices(np.random.default_rng(0))
    found = indices | {"group of each row": np.arange(op.groups).repeat(np.diff(indices["offsets"]))}
    return {**arguments, **{name: torch.from_numpy(own).to(arguments["a"].device) for name, own in found.items()}}


def finished_by_row(op: GemmGrouped, arguments: Arguments, product: Any) -> Any:
    names = (operand.name for operand in op.fused.operands if "g" in operand.axes)
    by_row = {name: arguments[name][arguments["group of each row"]] for name in names}
    return finished(op, {**arguments, **by_row}, product)


def _grouped_mm(op: GemmGrouped, arguments: Arguments) -> Any:
    a, b = gemm.factors(op, arguments)
    product = torch._grouped_mm(a[arguments["a_index"]] if op.gather else a, b, offs=arguments["offsets"][1:])
    return finished_by_row(op, arguments, product)


def peers(op: GemmGrouped) -> dict[str, Peer]:
    """PyTorch has no grouped product with block scales or 4-bit weights."""
    found: dict[str, Peer] = {"_grouped_mm" + " + separate" * (op.fused.expression != "acc"): partial(_grouped_mm, op)}
    return quantised.on_16_bit_copies(found) if op.is_int4 or op.is_block_scaled else found
