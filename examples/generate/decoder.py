"""A Llama or Qwen model as two graphs, which share their weights and their state.

The state is the caches `keys` and `values`, each sequence's `tokens` so far, and their `lengths`. A sequence's last
token is not yet in the caches. Both graphs append the likeliest next token, so the host has no work between steps.
"""

from collections.abc import Callable
from typing import Any

from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from cutlass_gen import graph as G
from examples.generate.checkpoint import Checkpoint, Layers

_NOWHERE = -(2**40)  # It stays outside a cache whatever is added to it.


def state_types(checkpoint: Checkpoint, batch: int, capacity: int) -> dict[str, tuple[tuple[int, ...], str]]:
    config = checkpoint.config
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    cache = (config.num_hidden_layers, batch, capacity, config.num_key_value_heads, width), checkpoint.dtype
    return {"keys": cache, "values": cache, "tokens": ((batch, capacity + 1), "int32"), "lengths": ((batch,), "int32")}


def _written(tensor: G.Value, slots: G.Value, rows: G.Value) -> G.Value:
    """`slots` count through all axes of the tensor that a row does not have."""
    return G.index_copy(tensor.reshape(-1, *rows.shape[1:]), 0, slots, rows).reshape(tensor.shape)


class _Pass:
    """Takes some tokens through the layers."""

    def __init__(self, name: str, checkpoint: Checkpoint, batch: int, capacity: int) -> None:
        self.graph, self._checkpoint = G.Graph(name), checkpoint
        self._layers = Layers(self.graph, checkpoint)
        types = state_types(checkpoint, batch, capacity)
        self.state = {key: self.graph.input(key, *own, writable=True) for key, own in types.items()}

    def _rotation(self, positions: G.Value) -> Callable[[G.Value], G.Value]:
        rotary = LlamaRotaryEmbedding(self._checkpoint.config)
        angles = positions.astype("float32")[:, None, None] * rotary.inv_freq.repeat(2).numpy()
        cos, sin = (function(angles) * rotary.attention_scaling for function in (G.cos, G.sin))

        def rotated(x: G.Value) -> G.Value:
            first, second = G.split(x, 2, -1)
            return G.astype(x * cos + G.concatenate([-second, first], -1) * sin, x.dtype)

        return rotated

    def hidden(self, tokens: G.Value, positions: G.Value, slots: G.Value, attend: Callable[..., G.Value]) -> G.Value:
        """`attend` takes q, k and v, and the layer's caches with those in them."""
        layers, rotated = self._layers, self._rotation(positions)
        keys, values = self.state["keys"], self.state["values"]
        count, batch, capacity, _, width = keys.shape
        x = layers.weights("model.embed_tokens")["weight"][tokens]
        for index in range(count):
            layer = f"model.layers.{index}"
            normed = layers.norm(x, f"{layer}.input_layernorm")
            projections = (layers.linear(normed, f"{layer}.self_attn.{own}_proj") for own in "qkv")
            q, k, v = (own.reshape(x.shape[0], -1, width) for own in projections)
            if self._checkpoint.has(f"{layer}.self_attn.q_norm"):
                q, k = layers.norm(q, f"{layer}.self_attn.q_norm"), layers.norm(k, f"{layer}.self_attn.k_norm")
            q, k, own_slots = rotated(q), rotated(k), slots + index * batch * capacity
            keys, values = _written(keys, own_slots, k), _written(values, own_slots, v)
            attended = attend(q, k, v, keys[index], values[index]).reshape(x.shape[0], -1)
            x = x + layers.linear(attended, f"{layer}.self_attn.o_proj")
            normed = layers.norm(x, f"{layer}.post_attention_layernorm")
            gate, up = (layers.linear(normed, f"{layer}.mlp.{own}_proj") for own in ("gate", "up"))
            x = x + layers.linear(G.silu(gate) * up, f"{layer}.mlp.down_proj")
        self.graph.update(self.state["keys"], keys)
        self.graph.update(self.state["values"], values)
        return x

    def next_tokens(self, hidden: G.Value) -> G.Value:
        logits = self._layers.linear(self._layers.norm(hidden, "model.norm"), self._checkpoint.head).astype("float32")
        self.graph.output("logits", logits)
        return logits.argmax(-1).astype("int32")


def prefill(checkpoint: Checkpoint, batch: int, capacity: int, count: Any) -> G.Graph:
    """Starts one `sequence` of the batch from a `prompt` of `count` tokens, which is a number or a range."""
    own = _Pass("prefill", checkpoint, batch, capacity)
    prompt, sequence = own.graph.input("prompt", (count,), "int32"), own.graph.input("sequence", (1,), "int32")
    positions, exists = G.arange(count), (sequence >= 0) & (sequence < batch)

    def start(stride: int) -> G.Value:
        return G.where(exists, sequence.astype("int64") * stride, _NOWHERE)

    def attend(q: G.Value, k: G.Value, v: G.Value, *_: G.Value) -> Any:
        return G.attention(q[None], k[None], v[None], causal=True)

    chosen = own.next_tokens(own.hidden(prompt, positions, positions + start(capacity), attend)[-1:])
    tokens, lengths, places = own.state["tokens"], own.state["lengths"], G.arange(count + 1) + start(capacity + 1)
    own.graph.update(tokens, _written(tokens, places, G.concatenate([prompt, chosen])))
    own.graph.update(lengths, _written(lengths, sequence, G.full((1,), count + 1, "int32")))
    return own.graph


def decode(checkpoint: Checkpoint, batch: int, capacity: int) -> G.Graph:
    """Adds a token to every sequence that has been started and is not full."""
    own = _Pass("decode", checkpoint, batch, capacity)
    tokens, lengths = own.state["tokens"], own.state["lengths"]
    positions, grows = lengths - 1, (lengths > 0) & (lengths <= capacity)

    def slots(stride: int) -> G.Value:
        return G.where(grows, G.arange(batch) * stride + positions, _NOWHERE)

    def attend(q: G.Value, _k: G.Value, _v: G.Value, keys: G.Value, values: G.Value) -> Any:
        return G.attention(q[:, None], keys, values, lengths_kv=lengths)

    last = G.take_along_axis(tokens, positions[:, None]).reshape(batch)
    chosen = own.next_tokens(own.hidden(last, positions, slots(capacity), attend))
    own.graph.update(tokens, _written(tokens, slots(capacity + 1) + 1, chosen))
    own.graph.update(lengths, lengths + grows)
    return own.graph
