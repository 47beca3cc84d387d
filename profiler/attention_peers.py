"""The back ends of PyTorch's scaled_dot_product_attention."""

import contextlib
import functools
import warnings
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from cutlass_gen.ops.attention.description import Attention
from profiler.gemm_peers import Arguments, Contender

SIZES = "batch, queries, keys, heads, key heads, width"
_BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def _attend(op: Attention, backend: Any, arguments: Arguments) -> Any:
    def by_head(tensor: Any) -> Any:
        return tensor if op.layout == "bhsd" else tensor.transpose(1, 2)

    with sdpa_kernel(backend):
        result = torch.nn.functional.scaled_dot_product_attention(
            *(by_head(arguments[name]) for name in "qkv"),
            attn_mask=arguments.get("bias"),
            is_causal=bool(op.causal),
            scale=op.scale,
            enable_gqa=op.group > 1,
        )
    return by_head(result)


def check(op: Attention, arguments: Arguments, found: Any, is_peer: bool) -> None:
    """Compares the last key head's group in the last sequence, since all scores at once would not fit in memory."""

    def last(tensor: Any, heads: int) -> Any:
        return (tensor[-1:, -heads:] if op.layout == "bhsd" else tensor[-1:, :, -heads:]).double()

    part = {name: last(arguments[name], op.group if name == "q" else 1) for name in "qkv"}
    bias = {"bias": arguments["bias"][-1:, -op.group :].double()} if op.bias else {}
    tolerance = torch.finfo(found.dtype).eps * (4 if is_peer else 1)
    assert found.isfinite().all()
    expected = _attend(op, SDPBackend.MATH, part | bias)
    torch.testing.assert_close(last(found, op.group), expected, rtol=tolerance, atol=tolerance)


def sizes(op: Attention) -> str:
    return ", ".join(map(str, (op.batch, op.seq_q, op.seq_kv, op.heads, op.kv_heads, op.head_dim)))


def peers(op: Attention, sample: Arguments) -> dict[str, Contender]:
    """Those that take the case."""
    if op.is_stacked or op.is_ragged or op.window or op.causal == "bottom_right":
        raise ValueError(f"{op.name}: scaled_dot_product_attention has no direct form of this")
    found: dict[str, Contender] = {}
    for name, backend in _BACKENDS.items():
        with contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
            _attend(op, backend, sample)
            found[name] = functools.partial(_attend, op, backend)
    return found
