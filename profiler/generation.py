"""examples/generate beside a compiled PyTorch decoder: python -m profiler.generation [MODEL...]"""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import click
import torch

import cutlass_gen as cg
from cutlass_gen.core.target import arch_of
from cutlass_gen.profiler.peers.comparison import OURS, Stopwatch
from cutlass_gen.profiler.peers.epilogue import Peer
from cutlass_gen.report.rates import rates_of
from cutlass_gen.runtime import driver
from examples.generate import decoder
from examples.generate.checkpoint import Checkpoint
from profiler.benchmark import describe_machine
from profiler.language_models import MODELS, random_checkpoint
from profiler.plain_decoder import PlainDecoder
from profiler.race import PUBLISHED
from profiler.rows import with_spread
from profiler.tables import table
from profiler.whole_models import MODE, relative_error, speedup

CONTEXT, PROMPT, LARGE_BATCH, LARGE_CAPACITY = 1024, 2048, 32, 65536
_OPTIONS = torch._inductor.list_mode_options(MODE) | {"coordinate_descent_tuning": True}
_MOST_DIFFERENCE = 0.1  # Between two results in bfloat16, of weights that are not trained to be steady.


def ours(checkpoint: Checkpoint, tokens: Any, capacity: int, is_prefill: bool) -> tuple[Peer, int]:
    """A call that gives the logits after `tokens`, and its steps."""
    batch, count = tokens.shape
    graphs = [decoder.prefill(checkpoint, batch, capacity, count), decoder.decode(checkpoint, batch, capacity)]
    cg.profile(graphs[not is_prefill])
    module = cg.build(graphs[: 1 if is_prefill else 2], tune=False)
    timed = module["prefill" if is_prefill else "decode"]
    types = decoder.state_types(checkpoint, batch, capacity).items()
    state = {name: torch.zeros(shape, dtype=getattr(torch, dtype), device="cuda") for name, (shape, dtype) in types}
    prompts = [{"prompt": own.int(), "sequence": own.new_full((1,), place).int()} for place, own in enumerate(tokens)]
    for inputs in prompts:
        module["prefill"](**state, **inputs)

    def step(_: object) -> Any:
        state["lengths"].fill_(count)  # So that each replay takes the last token again.
        return timed(**state)["logits"]

    return (lambda _: timed(**state, **prompts[0])["logits"]) if is_prefill else step, len(timed.steps)


def peers(checkpoint: Checkpoint, tokens: Any, is_prefill: bool) -> Iterator[tuple[str, Peer]]:
    """Their caches hold just the context, since they read all of it."""
    (batch, count), positions = tokens.shape, torch.arange(tokens.shape[1], device="cuda")
    given = (tokens, positions) if is_prefill else (tokens[:, -1:].clone(), positions[-1:].clone())
    for name in ("attention", *["products"] * (batch == 1 and not is_prefill)):
        plain = PlainDecoder(checkpoint, batch, count, spells_attention=name == "products")
        plain(tokens, positions)
        compiled = torch.compile(plain.__call__, options=_OPTIONS, fullgraph=True, dynamic=False)
        yield name, lambda _, compiled=compiled: compiled(*given)[0]  # type: ignore[misc]


def _bytes_read(checkpoint: Checkpoint, batch: int) -> int:
    """In one step: all weights but the table of embeddings, and the caches."""
    config, unread = checkpoint.config, {"model.embed_tokens"} - {checkpoint.head}
    weights = sum(own.nbytes for layer in checkpoint.layers - unread for own in checkpoint.tensors_of(layer).values())
    return int(weights + 4 * config.num_hidden_layers * batch * CONTEXT * config.num_key_value_heads * config.head_dim)


def _measured(calls: Mapping[str, Peer], agree: bool) -> dict[str, list[float]]:
    logits = [torch.as_tensor(call({})).float() for call in calls.values()]
    if not all(relative_error(own, logits[0]) < _MOST_DIFFERENCE for own in (logits if agree else logits[:1])):
        raise AssertionError(f"the logits of {', '.join(calls)} differ")
    return Stopwatch([{}]).measure(calls, PUBLISHED)


def _row(work: str, samples: Mapping[str, Sequence[float]], other: str | None, steps: int, read: int | None) -> str:
    rivals = [name for name in samples if name != OURS]
    fastest = min(rivals, key=lambda name: statistics.median(samples[name]))
    rates = rates_of((gpu := driver.current_gpu()).model, arch_of(gpu))
    share = f"{read / statistics.median(samples[OURS]) / rates.bytes:.0%}" if read else ""
    cells = [with_spread(samples[OURS]), with_spread(samples[fastest]), speedup(samples, *rivals), share, str(steps)]
    return f"{work} | {' | '.join(cells)} | {other or f'torch.compile, with {fastest}'}"


def rows(name: str) -> Iterator[str]:
    checkpoint = random_checkpoint(MODELS[name])
    tokens = torch.randint(checkpoint.config.vocab_size, (LARGE_BATCH, PROMPT), device="cuda")
    context = tokens[:1, :CONTEXT]
    for work, own, is_prefill in (
        ("One token", context, False),
        (f"{LARGE_BATCH} tokens", tokens[:, :CONTEXT], False),
        (f"A prompt of {PROMPT}", tokens[:1], True),
    ):
        torch.compiler.reset()
        call, steps = ours(checkpoint, own, own.shape[1], is_prefill)
        samples = _measured({OURS: call, **dict(peers(checkpoint, own, is_prefill))}, agree=True)
        yield _row(work, samples, None, steps, None if is_prefill else _bytes_read(checkpoint, len(own)))
    usual, _ = ours(checkpoint, context, CONTEXT, False)
    for work, other, capacity in (
        (f"One token, in a cache of {LARGE_CAPACITY}", checkpoint, LARGE_CAPACITY),
        ("One token, 4-bit layers", random_checkpoint(MODELS[name], in_4_bits=True), CONTEXT),
    ):
        call, steps = ours(other, context, capacity, False)
        samples = _measured({OURS: call, "usual": usual}, agree=other is checkpoint)
        yield _row(work, samples, "Our first row", steps, _bytes_read(other, 1))


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(MODELS)))
def main(names: Sequence[str]) -> None:
    """Writes docs/results/generation.md."""
    torch.set_grad_enabled(False)
    with table("generation") as write:
        write(f"{describe_machine()}\n")
        write("| Model | Work | Ours, µs | Other, µs | Speed-up | Of bandwidth | Steps | The other |")
        write("|---|---|--:|--:|--:|--:|--:|---|")
        for name in names or MODELS:
            for row in rows(name):
                write(f"| {name} | {row} |")


if __name__ == "__main__":
    main()
