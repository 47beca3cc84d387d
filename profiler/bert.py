"""Compares the BERT example with PyTorch on seeded weights: python -m profiler.bert"""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers
from torch.nn import functional

import cutlass_gen as cg
from cutlass_gen.profiler.peers.comparison import OURS, Stopwatch
from cutlass_gen.profiler.peers.epilogue import Peer
from cutlass_gen.runtime.module import Model
from cutlass_gen.torch import to_graph
from examples import bert
from profiler.benchmark import describe_machine
from profiler.inductor import compile_candidates_once, time_candidates_behind_a_delay
from profiler.launches import count_launches
from profiler.race import COMPILED, PUBLISHED
from profiler.rows import with_spread
from profiler.tables import table
from profiler.whole_models import MODE, relative_error, speedup

SHAPES = ((1, 128), (8, 384), (32, 512))
SHORTEST = 2  # torch.export cannot cover a length of 1. With equal ranges, equal operations share their winners.
INPUTS = ("input_ids", "token_type_ids", "attention_mask")

Tensors = Mapping[str, Any]


def forward(weights: Tensors, ids: Any, segments: Any, mask: Any, config: Mapping[str, Any]) -> Any:
    """The example's encoder in PyTorch, with the same stacked weights."""

    def linear(name: str, x: Any) -> Any:
        return functional.linear(x, weights[f"{name}_weight"], weights[f"{name}_bias"])

    def norm(name: str, x: Any) -> Any:
        return functional.layer_norm(
            x, x.shape[-1:], weights[f"{name}_weight"], weights[f"{name}_bias"], config["layer_norm_eps"]
        )

    x = norm("norm", weights["word"][ids] + weights["token_type"][segments] + weights["position"][: ids.shape[1]])
    bias = torch.where(mask != 0, 0.0, -torch.inf).to(x.dtype)[:, None, None]
    for layer in (f"layer{index}" for index in range(config["num_hidden_layers"])):
        q, k, v = linear(f"{layer}_qkv", x).unflatten(-1, (3, config["num_attention_heads"], -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(2)
        x = norm(f"{layer}_norm1", linear(f"{layer}_project", attended) + x)
        x = norm(f"{layer}_norm2", linear(f"{layer}_down", functional.gelu(linear(f"{layer}_up", x))) + x)
    return x


def seeded_model() -> Any:
    """Its own initialisation leaves biases at 0 and gains at 1, which would hide mistakes."""
    model = transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False).eval().cuda()
    for parameter in model.parameters():
        parameter.copy_((parameter + 0.02 * torch.randn_like(parameter)).half())
    return model


def imported(reference: Any) -> Model:
    sizes = {0: torch.export.Dim("batch", min=1, max=32), 1: torch.export.Dim("length", min=SHORTEST, max=512)}
    inputs = {name: torch.ones(2, 8, dtype=torch.int64, device="cuda") for name in INPUTS}
    program = torch.export.export(
        copy.deepcopy(reference).half(), (), inputs, dynamic_shapes=dict.fromkeys(INPUTS, sizes)
    )
    return cg.build(to_graph(program))


def compare(model: Model, other: Model, reference: Any, weights: Tensors, batch: int, length: int) -> str:
    config = reference.config.to_dict()
    ids, segments = (torch.randint(high, (batch, length), device="cuda") for high in (config["vocab_size"], 2))
    mask = (torch.arange(length) < torch.randint(length // 2, length + 1, (batch, 1))).long().cuda()
    expected = reference(ids, attention_mask=mask, token_type_ids=segments)[0]
    workspace = torch.full((model.workspace_size,), 0xFF, dtype=torch.uint8, device="cuda")
    out = {"hidden": torch.full_like(expected, torch.nan, dtype=torch.half)}
    compiled = torch.compile(forward, mode=MODE, dynamic=False, fullgraph=True)
    candidates: dict[str, Peer] = {
        OURS: lambda _: model(ids, segments, mask, **weights, out=out, workspace=workspace)["hidden"],
        "imported": lambda _: other(**dict(zip(INPUTS, (ids, segments, mask), strict=True)))["last_hidden_state"],
        COMPILED: lambda _: compiled(weights, ids, segments, mask, config),
        "eager": lambda _: forward(weights, ids, segments, mask, config),
    }
    errors = {name: relative_error(call({}), expected) for name, call in candidates.items()}
    if not max(errors[OURS], errors["imported"]) < min(0.01, 2 * errors["eager"]) or not errors[COMPILED] < 0.01:
        raise AssertionError(f"relative errors against transformers in float32: {errors}")
    launches = count_launches(candidates[OURS], {})
    samples = Stopwatch([{}]).measure(candidates, PUBLISHED)
    cells = [
        f"{batch} x {length}",
        *map(with_spread, samples.values()),
        speedup(samples, COMPILED, "eager"),
        str(launches),
    ]
    return f"| {' | '.join(cells)} | {errors[OURS]:.1e}; {errors[COMPILED]:.1e} |"


def main(write: Callable[[str], None]) -> None:
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    compile_candidates_once()
    time_candidates_behind_a_delay()
    reference = seeded_model()
    checkpoint = {name: tensor.cpu().numpy() for name, tensor in reference.state_dict().items()}
    arranged = bert.arranged(checkpoint, reference.config.num_hidden_layers, "float16")
    weights = {name: torch.from_numpy(array).cuda() for name, array in arranged.items()}
    model, other = cg.build(bert.encoder(reference.config.to_dict(), shortest=SHORTEST)), imported(reference)
    write(f"{describe_machine()}\nThe workspace is {model.workspace_size} bytes.\n")
    times = f"Ours, µs | Imported, µs | {COMPILED}, µs | Eager, µs"
    write(f"| batch x length | {times} | Speed-up | Launches | Error: ours; compiled |")
    write("|---|--:|--:|--:|--:|--:|--:|--:|")
    for batch, length in SHAPES:
        write(compare(model, other, reference, weights, batch, length))


if __name__ == "__main__":
    with table("bert") as write:
        main(write)
