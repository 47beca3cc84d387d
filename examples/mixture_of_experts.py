"""A mixture-of-experts layer as one graph of six launches: python -m examples.mixture_of_experts"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import cutlass_gen as cg
from cutlass_gen import graph as G


@dataclass(frozen=True)
class Sizes:
    hidden: int
    intermediate: int
    experts: int
    chosen: int  # Experts for each token.
    normalised: bool = True  # Whether a token's weights add up to 1.


QWEN3_30B = Sizes(hidden=2048, intermediate=768, experts=128, chosen=8)


def layer(sizes: Sizes, tokens: cg.Dim | int, dtype: str = "bfloat16") -> G.Graph:
    g = G.Graph("mixture_of_experts")
    x = g.input("x", (tokens, sizes.hidden), dtype)
    router = g.input("router", (sizes.experts, sizes.hidden), dtype)
    gate_up = g.input("gate_up", (sizes.experts, 2 * sizes.intermediate, sizes.hidden), dtype)
    down = g.input("down", (sizes.experts, sizes.hidden, sizes.intermediate), dtype)

    logits = (x @ router.T).astype(dtype)
    weights, experts = G.topk(G.softmax(logits.astype("float32")), sizes.chosen)
    if sizes.normalised:
        weights = weights / weights.sum(-1, keepdims=True)

    # Each pair of a token and an expert gets a row, and the rows are sorted by expert.
    pairs = experts.reshape(-1)
    order = G.argsort(pairs)
    offsets = (pairs < G.arange(sizes.experts + 1)[:, None]).sum(1).astype("int32")
    rows = G.argsort(order).reshape(tokens, sizes.chosen)

    gate, up = G.split(G.gemm(x[order // sizes.chosen], gate_up, offsets=offsets), 2, -1)
    results = G.gemm(G.silu(gate) * up, down, offsets=offsets)
    g.output("y", (results[rows] * weights[..., None]).sum(1).astype(dtype))
    return g


def weights_of(state: Mapping[str, Any]) -> dict[str, Any]:
    """From the `state_dict()` of a sparse block in `transformers`."""
    return {
        "router": state["gate.weight"],
        "gate_up": state["experts.gate_up_proj"],
        "down": state["experts.down_proj"],
    }


if __name__ == "__main__":
    print(G.partition(G.offload(G.simplify(layer(QWEN3_30B, cg.Dim("tokens", 1, 4096))))))
