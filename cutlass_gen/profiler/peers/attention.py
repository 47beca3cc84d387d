"""The back ends of PyTorch's scaled_dot_product_attention."""

from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from cutlass_gen.ops.attention.description import Attention
from cutlass_gen.profiler.peers.epilogue import Arguments, Peer

_BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def _inputs(op: Attention, arguments: Arguments) -> list[Any]:
    if not op.is_stacked:
        return [arguments[name] for name in "qkv"]
    shapes = ((op.heads, op.head_dim), (op.kv_heads, op.head_dim), (op.kv_heads, op.head_dim_v))
    parts = arguments["qkv"].split([(heads or 0) * (width or 0) for heads, width in shapes], -1)
    return [part.unflatten(-1, shape) for part, shape in zip(parts, shapes, strict=True)]


def attend(op: Attention, backend: Any, arguments: Arguments) -> Any:
    def by_head(tensor: Any) -> Any:
        return tensor if op.layout == "bhsd" else tensor.transpose(1, 2)

    with sdpa_kernel(backend):
        result = torch.nn.functional.scaled_dot_product_attention(
            *map(by_head, _inputs(op, arguments)),
            attn_mask=arguments.get("bias"),
            is_causal=bool(op.causal),
            scale=op.scale,
            enable_gqa=op.group > 1,
        )
    return by_head(result)


def peers(op: Attention) -> dict[str, Peer]:
    if op.is_ragged or op.window or (op.causal == "bottom_right" and op.seq_q != op.seq_kv):
        return {}
    return {name: partial(attend, op, backend) for name, backend in _BACKENDS.items()}
