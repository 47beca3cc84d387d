"""A mixture-of-experts layer beside the same in PyTorch: python -m profiler.mixture_of_experts"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import functional

import cutlass_gen as cg
from cutlass_gen.profiler.peers.comparison import OURS, Stopwatch
from cutlass_gen.profiler.peers.epilogue import Peer
from cutlass_gen.runtime.module import Model
from examples.mixture_of_experts import QWEN3_30B as SIZES
from examples.mixture_of_experts import layer
from profiler.benchmark import describe_machine
from profiler.inductor import time_candidates_behind_a_delay
from profiler.launches import count_launches
from profiler.race import COMPILED, PUBLISHED
from profiler.rows import with_spread
from profiler.tables import table
from profiler.whole_models import speedup

TOKENS = (8, 64, 512, 4096)
SETS = 4  # Of tokens, so that few of them do not always choose the same experts.


def route(x: Any, router: Any) -> tuple[Any, Any]:
    weights, experts = functional.linear(x, router).softmax(-1, dtype=torch.float32).topk(SIZES.chosen)
    return weights / weights.sum(-1, keepdim=True), experts


def forward(x: Any, router: Any, gate_up: Any, down: Any) -> Any:
    """Without a synchronisation or an atomic addition."""
    weights, experts = route(x, router)
    sorted_experts, order = experts.flatten().sort(stable=True)
    ends = torch.searchsorted(sorted_experts, torch.arange(SIZES.experts, device=x.device), right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // SIZES.chosen], gate_up.mT, offs=ends).chunk(2, -1)
    results = torch._grouped_mm(functional.silu(gate) * up, down.mT, offs=ends)
    rows = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return (results[rows.view_as(experts)] * weights[..., None].to(x.dtype)).sum(1)


def in_float32(x: Any, router: Any, gate_up: Any, down: Any) -> Any:
    (weights, experts), total = route(x, router), torch.zeros_like(x, dtype=torch.float32)
    for expert in experts.unique().tolist():
        tokens, slots = torch.where(experts == expert)
        gate, up = (x[tokens].float() @ gate_up[expert].float().T).chunk(2, -1)
        total[tokens] += weights[tokens, slots, None] * (functional.silu(gate) * up @ down[expert].float().T)
    return total


def compare(model: Model, weights: Mapping[str, Any], tokens: int) -> str:
    sets = [{"x": torch.randn(tokens, SIZES.hidden, device="cuda").bfloat16()} for _ in range(SETS)]
    workspace = torch.full((model.workspace_size,), 0xFF, dtype=torch.uint8, device="cuda")
    out, compiled = (
        {"y": torch.full_like(sets[0]["x"], torch.nan)},
        torch.compile(forward, dynamic=False, fullgraph=True),
    )
    candidates: dict[str, Peer] = {
        OURS: lambda own: model(**own, **weights, out=out, workspace=workspace)["y"],
        COMPILED: lambda own: compiled(**own, **weights),
        "eager": lambda own: forward(**own, **weights),
    }
    # The median over tokens, since a near tie between two experts may go either way.
    expected = in_float32(**sets[0], **weights)
    errors = {
        name: float(((call(sets[0]) - expected).norm(dim=1) / expected.norm(dim=1)).median())
        for name, call in candidates.items()
    }
    if not errors[OURS] < min(0.01, 1.5 * errors["eager"]) or not errors[COMPILED] < 0.01:
        raise AssertionError(f"relative errors against float32: {errors}")
    launches = "; ".join(str(count_launches(call, sets[0])) for call in candidates.values())
    samples = Stopwatch(sets).measure(candidates, PUBLISHED)
    cells = [
        str(tokens),
        *map(with_spread, samples.values()),
        *(speedup(samples, peer) for peer in (COMPILED, "eager")),
        launches,
    ]
    return f"| {' | '.join(cells)} | {errors[OURS]:.1e}; {errors['eager']:.1e} |"


def main(write: Callable[[str], None]) -> None:
    torch.manual_seed(0)
    time_candidates_behind_a_delay()
    shapes = {
        "router": (SIZES.hidden,),
        "gate_up": (2 * SIZES.intermediate, SIZES.hidden),
        "down": (SIZES.hidden, SIZES.intermediate),
    }
    weights = {
        name: (torch.randn(SIZES.experts, *own, device="cuda") * own[-1] ** -0.5).bfloat16()
        for name, own in shapes.items()
    }
    model = cg.build(layer(SIZES, cg.Dim("tokens", 1, max(TOKENS))))
    write(f"{describe_machine()}\nThe workspace is {model.workspace_size} bytes.\n")
    times = f"Ours, µs | {COMPILED}, µs | Eager, µs | Against {COMPILED} | Against eager"
    write(f"| Tokens | {times} | Launches | Error: ours; eager |")
    write(f"|{'--:|' * 8}")
    for tokens in TOKENS:
        write(compare(model, weights, tokens))


if __name__ == "__main__":
    with table("mixture_of_experts") as write:
        main(write)
