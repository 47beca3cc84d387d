"""Realistic operands for attention, and the same keys as PyTorch needs them: unpaged, and in the queries' type."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from cutlass_gen.core.sizes import ceil_div
from cutlass_gen.ops.attention.description import Attention
from cutlass_gen.ops.attention.samples import shuffled_table
from cutlass_gen.profiler.peers.epilogue import Arguments

# They have so few bits that a widened cache is exact.
_SCALES = {"k_scale": 0.75, "v_scale": 1.25}


def unpaged(op: Attention) -> Attention:
    """With every sequence full, or with an even share of a pool that is too small for that."""
    if not op.is_paged:
        return replace(op, kv_lengths=False)
    keys = min(op.seq_kv, max(1, op.sizes["pages"] // op.batch) * op.sizes["page_size"])
    return replace(op, seq_kv=keys, kv_lengths=False, page_size=None, pages=None, page_stride=None, ldk=None, ldv=None)


def realistic(op: Attention, arguments: Arguments, lengths: ArrayLike | None = None) -> Arguments:
    """Replaces what cannot be just any numbers. Pages are shuffled, and `lengths` default to those of `unpaged`."""
    random = np.random.default_rng(0)
    values: dict[str, Any] = dict(op.sample_indices(random)) if op.varlen else {}
    if op.has_lengths and (lengths is not None or not op.varlen):
        values["lengths_kv"] = np.full(op.batch, unpaged(op).seq_kv if lengths is None else lengths)
        if op.is_paged:
            values["page_table"] = shuffled_table(op.sizes, values["lengths_kv"], random)
    values |= _SCALES if op.kv_dtype else {}
    for operand in op.formula.operands if op.formula else ():
        slopes = 2 ** (-8 * np.arange(1, op.heads + 1) / op.heads)  # ALiBi's.
        values[operand.name] = slopes if "h" in operand.axes and operand.dtype.is_float else 1
    filled = {name: torch.empty_like(arguments[name]).copy_(torch.as_tensor(own)) for name, own in values.items()}
    return {**arguments, **filled}


def tensor_of(op: Attention, arguments: Arguments, role: str) -> Any:
    """q, k or v, also out of a stacked tensor."""
    if not op.is_stacked:
        return arguments[role]
    start, width = op.places[role].start, op.places[role].width
    heads = op.sizes["heads" if role == "q" else "kv_heads"]
    return arguments["qkv"][..., start : start + heads * width].unflatten(-1, (heads, width))


def cached(op: Attention, arguments: Arguments, role: str, index: int) -> Any:
    """One sequence's k or v as [tokens, heads, width], in the queries' type or, from float8, in float32."""
    tensor = tensor_of(op, arguments, role)
    tensor = tensor.transpose(1, 2) if op.layout == "bhsd" else tensor
    length = int(arguments["lengths_kv"][index]) if op.has_lengths else op.seq_kv
    if op.is_paged:
        tokens = tensor[arguments["page_table"][index, : ceil_div(length, op.sizes["page_size"])]].flatten(0, 1)
    else:
        tokens = tensor[slice(*arguments["offsets_kv"][index : index + 2].tolist()) if op.varlen else index]
    return tokens[:length].float() * arguments[f"{role}_scale"] if op.kv_dtype else tokens[:length]


def with_unpaged(op: Attention, arguments: Arguments) -> Arguments:
    """Adds the copies that peers read, so that making them is not timed. Lengths must be even."""
    if op.varlen or not (op.is_paged or op.kv_dtype):
        return arguments

    def gathered(role: str) -> Any:
        own = [cached(op, arguments, role, index).to(arguments["q"].dtype) for index in range(op.batch)]
        return torch.stack([tokens.transpose(0, 1) for tokens in own] if op.layout == "bhsd" else own)

    return {**arguments, **{f"unpaged {role}": gathered(role) for role in "kv"}}


def by_head(op: Attention, tensor: Any) -> Any:
    """From the operation's layout to PyTorch's, or back."""
    return tensor if op.layout == "bhsd" else tensor.transpose(1, 2)


def peer_inputs(op: Attention, arguments: Arguments) -> list[Any]:
    return [by_head(op, arguments.get(f"unpaged {role}", tensor_of(op, arguments, role))) for role in "qkv"]
