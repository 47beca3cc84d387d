"""A Llama in plain PyTorch, with merged weights and a static cache: the peer of `profiler.generation`."""

from typing import Any

import torch
from torch.nn import functional
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from examples.generate.checkpoint import Checkpoint

_PRODUCTS = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
    "first_norm": ("input_layernorm",),
    "second_norm": ("post_attention_layernorm",),
}


class PlainDecoder:
    def __init__(self, checkpoint: Checkpoint, batch: int, capacity: int) -> None:
        def weight(*names: str) -> Any:
            parts = [checkpoint.tensors_of(name)["weight"] for name in names]
            return torch.cat(parts) if len(parts) > 1 else parts[0]

        self._config = checkpoint.config
        self._embedding, self._norm = weight("model.embed_tokens"), weight("model.norm")
        self._head = weight(checkpoint.head)
        shape = (batch, self._config.num_key_value_heads, capacity, self._config.head_dim)
        self._layers = [
            {role: weight(*(f"model.layers.{index}.{name}" for name in names)) for role, names in _PRODUCTS.items()}
            | {role: self._norm.new_zeros(shape) for role in ("keys", "values")}
            for index in range(self._config.num_hidden_layers)
        ]
        self._places = torch.arange(capacity, device=self._norm.device)
        angles = self._places[:, None] * LlamaRotaryEmbedding(self._config).inv_freq.repeat(2).to(self._places.device)
        self._cos, self._sin = angles.cos(), angles.sin()

    def _normed(self, x: Any, weight: Any) -> Any:
        return functional.rms_norm(x, x.shape[-1:], weight, self._config.rms_norm_eps)

    def _attend_to_cache(self, q: Any, keys: Any, values: Any, position: Any, spells_attention: bool) -> Any:
        grouped, is_seen = q.reshape(*keys.shape[:2], -1, q.shape[-1]), (self._places <= position)[None]
        if spells_attention:  # As two products, which Inductor turns into its own reductions.
            scores = torch.where(is_seen, (grouped @ keys.mT).float() * q.shape[-1] ** -0.5, -torch.inf)
            return (scores.softmax(-1).to(q.dtype) @ values).reshape(q.shape)
        return functional.scaled_dot_product_attention(grouped, keys, values, is_seen).reshape(q.shape)

    def __call__(self, tokens: Any, positions: Any, spells_attention: bool = False) -> tuple[Any, Any]:
        """Logits and the likeliest tokens, after a prompt for each sequence, or after one more token."""
        config, x, cos, sin = self._config, self._embedding[tokens], self._cos[positions], self._sin[positions]
        counts = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]

        def rotated(heads: Any) -> Any:
            first, second = heads.chunk(2, -1)
            return (heads * cos + torch.cat([-second, first], -1) * sin).to(heads.dtype)

        for layer in self._layers:
            qkv = functional.linear(self._normed(x, layer["first_norm"]), layer["qkv"])
            q, k, v = qkv.unflatten(-1, (-1, config.head_dim)).transpose(1, 2).split(counts, 1)
            q, k = rotated(q), rotated(k)
            layer["keys"][:, :, positions], layer["values"][:, :, positions] = k, v
            if len(positions) > 1:
                attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            else:
                attended = self._attend_to_cache(q, layer["keys"], layer["values"], positions, spells_attention)
            x = x + functional.linear(attended.transpose(1, 2).flatten(2), layer["out"])
            gate, up = functional.linear(self._normed(x, layer["second_norm"]), layer["gate_up"]).chunk(2, -1)
            x = x + functional.linear(functional.silu(gate) * up, layer["down"])
        logits = functional.linear(self._normed(x[:, -1], self._norm), self._head)
        return logits, logits.argmax(-1)
