"""Peers of products with 4-bit weights or block scales, and the forms in which those peers take their inputs."""

import contextlib
import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any, TypeVar

import torch

from cutlass_gen.ops.gemm import int4
from cutlass_gen.ops.gemm.description import SCALE_BLOCK, AnyGemm
from cutlass_gen.profiler.peers import algorithms, gemm
from cutlass_gen.profiler.peers.epilogue import Arguments, Peer, finished

AnyKind = TypeVar("AnyKind", bound=AnyGemm)
_INNER_K_TILES = (8, 4, 2)  # Of 16, in PyTorch's own packing.


def _values(op: AnyGemm, packed: Any) -> Any:
    halves = torch.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:-1], -1, int4.RUN)
    return halves[..., int4.ORDER.argsort().tolist()].flatten(-2)[..., : op.k]


def dequantised(op: AnyGemm, arguments: Arguments, name: str, dtype: Any) -> Any:
    """The numbers that a or b stands for, in its own layout."""
    stored, exact = arguments[name], torch.promote_types(dtype, torch.float32)
    if op.is_int4 and name == "b":
        zeros = arguments["b_zero"].mT[..., None] if op.zero_points else int4.MIDDLE
        groups = _values(op, stored).to(exact).unflatten(-1, (-1, op.group_size))
        return groups.sub_(zeros).mul_(arguments["b_scale"].mT[..., None]).flatten(-2).to(dtype)
    if not op.is_block_scaled:
        return stored.to(dtype)
    scales = arguments[f"{name}_scale"].repeat_interleave(SCALE_BLOCK, -1)[..., : op.k]
    if name == "b":
        scales = scales.repeat_interleave(SCALE_BLOCK, -2)[..., : op.sums_per_output * op.n, :]
    is_transposed = op.transpose_a if name == "a" else not op.transpose_b
    return stored.to(exact).mul_(scales.mT if is_transposed else scales).to(dtype)


def unquantised(op: AnyKind) -> AnyKind:
    """The same product of 16-bit inputs."""
    plain = {"b_dtype": None, "group_size": AnyGemm.group_size, "zero_points": False, "scaling": None}
    strides = dict.fromkeys(name for name in op.to_dict() if name in ("lda", "ldb", "batch_stride_a", "batch_stride_b"))
    fields: dict[str, Any] = plain | strides | {"operands": op.fused.declarations}
    return dataclasses.replace(op, dtype=op.dtype if op.is_int4 else "bfloat16", **fields)


def _for_pytorch(op: AnyGemm, arguments: Arguments) -> dict[str, Any]:
    """Its weights are (value - 8) * scale + offset."""
    values, scales = _values(op, arguments["b"]), arguments["b_scale"]
    offsets = (int4.MIDDLE - arguments["b_zero"]) * scales if op.zero_points else torch.zeros_like(scales)
    tiles = next((count for count in _INNER_K_TILES if op.k % (16 * count) == 0), _INNER_K_TILES[-1])
    packed = torch._convert_weight_to_int4pack((values[:, ::2] << 4 | values[:, 1::2]).contiguous(), tiles)
    return {"weights": packed, "scales": torch.stack([scales, offsets], -1)}


def with_other_forms(op: AnyGemm, arguments: Arguments) -> Arguments:
    """Peers are not timed while they convert. The added names are no C identifiers, so no operand has them."""
    if not (op.is_int4 or op.is_block_scaled):
        return arguments
    found = dict(arguments)
    if op.is_int4:
        found["b"].random_(256)
        if op.zero_points:
            found["b_zero"].copy_(torch.randint_like(found["b_zero"], 16))
        with contextlib.suppress(RuntimeError):  # Its peer then fails, with the reason.
            found["for PyTorch"] = _for_pytorch(op, found)
    else:
        found["a_scale by column"] = found["a_scale"].mT.contiguous().mT
    if op.is_int4 or op.is_grouped:
        dtype = getattr(torch, unquantised(op).dtype)
        found["16-bit"] = found | {name: dequantised(op, found, name, dtype).contiguous() for name in "ab"}
    return found


def _int4pack_mm(op: AnyGemm, arguments: Arguments) -> Any:
    own = arguments.get("for PyTorch") or _for_pytorch(op, arguments)
    product = torch._weight_int4pack_mm(arguments["a"], own["weights"], op.group_size, own["scales"])
    return finished(op, arguments, product)


def scaled_mm(op: AnyGemm, arguments: Arguments) -> Any:
    scales = arguments["a_scale by column"], arguments["b_scale"].mT
    return torch._scaled_mm(*gemm.factors(op, arguments), *scales, out_dtype=arguments["out"].dtype)


def on_16_bit_copies(peers: Mapping[str, Peer]) -> dict[str, Peer]:
    def run(peer: Peer, arguments: Arguments) -> object:
        return peer(arguments["16-bit"])

    return {f"{name}, 16-bit": partial(run, peer) for name, peer in peers.items()}


def cublas(op: AnyGemm, sample: Arguments) -> dict[str, Peer]:
    """Of a product with 4-bit weights."""
    return on_16_bit_copies(gemm.peers(wide := unquantised(op)) | algorithms.peers(wide, sample["16-bit"]))


def peers(op: AnyGemm, sample: Arguments) -> dict[str, Peer]:
    if op.is_int4:
        return {"_weight_int4pack_mm": partial(_int4pack_mm, op)} | cublas(op, sample)
    return {"_scaled_mm": lambda arguments: finished(op, arguments, scaled_mm(op, arguments))}
