"""The back ends of PyTorch's scaled_dot_product_attention. Peers are spared lse, and give only the output."""

from functools import cache
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from cutlass_gen.ops.attention.description import Attention
from cutlass_gen.profiler.peers import flex
from cutlass_gen.profiler.peers.attention_operands import by_head, peer_inputs, unpaged
from cutlass_gen.profiler.peers.epilogue import Arguments, Peer
from cutlass_gen.profiler.peers.scores import is_seen

_BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
_TILE_ROWS = 128  # Folding helps where it fills a tile.


def _needs_mask(op: Attention) -> bool:
    """Whether queries differ in the keys that they see, otherwise than `is_causal` says."""
    return bool(op.causal and op.seq_q > 1 and (op.window or op.diagonal))


def _sdpa(op: Attention, backend: Any, fold: int) -> Peer:
    """`fold` heads of a group become rows of one head, which reads their keys once."""
    keys = op.visible_keys(0, op.seq_q - 1)
    is_masked = _needs_mask(op) or bool(op.causal and op.seq_q > 1 and fold > 1)

    @cache  # The first call is never timed.
    def mask_on(device: Any, dtype: Any) -> Any:
        if backend != SDPBackend.CUDNN_ATTENTION and not (op.window or op.bias or fold > 1):
            return causal_lower_right(op.seq_q, op.seq_kv)
        rows, columns = torch.arange(op.seq_q, device=device), torch.arange(keys.start, keys.stop, device=device)
        seen = is_seen(op, rows.repeat(fold)[:, None] + op.diagonal, columns)
        return torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, -torch.inf)

    def run(arguments: Arguments) -> Any:
        q, k, v = peer_inputs(op, arguments)
        mask = mask_on(q.device, q.dtype) if is_masked else None
        if op.bias:
            bias = arguments["bias"][..., keys.start : keys.stop] if "k" in op.bias else arguments["bias"]
            mask = bias.contiguous() if mask is None else bias + mask  # A slice may be misaligned.
        with sdpa_kernel(backend):
            result = torch.nn.functional.scaled_dot_product_attention(
                q.unflatten(1, (-1, fold)).flatten(2, 3) if fold > 1 else q,
                *(own[:, :, keys.start : keys.stop] for own in (k, v)),
                attn_mask=mask,
                is_causal=bool(op.causal and op.seq_q > 1 and not is_masked),
                scale=op.scale,
                enable_gqa=op.group > fold,
            )
        return by_head(op, result.unflatten(2, (fold, -1)).flatten(1, 2) if fold > 1 else result)

    return run


def _is_only_for_flex(op: Attention) -> bool:
    has_blind_rows = not all(op.visible_keys(row, row) for row in (0, op.seq_q - 1))  # Some back ends make them NaN.
    return bool(op.score or op.sinks or has_blind_rows or op.softmax_scale <= 0)  # cuDNN then gives NaN too.


def peers(op: Attention) -> dict[str, Peer]:
    """They take the arguments of `with_unpaged`."""
    if op.varlen:
        return {}
    if _is_only_for_flex(op := unpaged(op)):
        return flex.peers(op)
    found = {name: _sdpa(op, backend, 1) for name, backend in _BACKENDS.items()}
    if op.group > 1 and op.group * op.seq_q <= _TILE_ROWS and not op.bias:
        able = (name for name in _BACKENDS if name != "flash" or not op.causal or op.seq_q == 1)  # It takes no mask.
        found |= {f"{name}, folded": _sdpa(op, _BACKENDS[name], op.group) for name in able}
    return found


def to_compile(op: Attention) -> dict[str, Peer]:
    """Further peers, where cuDNN has to read a mask that FlexAttention computes."""
    return flex.peers(unpaged(op)) if not op.varlen and _needs_mask(unpaged(op)) else {}
