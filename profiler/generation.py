"""examples/generate beside a compiled PyTorch decoder: python -m profiler.generation [MODEL...]"""

import gc
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import click
import torch

import cutlass_gen as cg
from cutlass_gen.core.target import arch_of
from cutlass_gen.profiler.peers.comparison import OURS, Stopwatch
from cutlass_gen.profiler.peers.epilogue import Peer
from cutlass_gen.report.rates import rates_of
from cutlass_gen.runtime import driver
from cutlass_gen.runtime.module import Module
from examples.generate import decoder
from examples.generate.checkpoint import Checkpoint
from profiler.benchmark import describe_machine
from profiler.inductor import time_candidates_behind_a_delay
from profiler.language_models import MODELS, random_checkpoint
from profiler.plain_decoder import PlainDecoder
from profiler.race import PUBLISHED
from profiler.rows import with_spread
from profiler.tables import table
from profiler.whole_models import MODE, relative_error, speedup

_OPTIONS = torch._inductor.list_mode_options(MODE) | {"coordinate_descent_tuning": True}
_MOST_DIFFERENCE = 0.1  # Between two results in bfloat16, of weights that are not trained to be steady.


@dataclass(frozen=True)
class Work:
    title: str
    batch: int
    count: int  # Of each sequence's tokens.
    capacity: int
    is_prefill: bool = False

    @property
    def names(self) -> list[str]:
        """Of its graphs. The last is timed."""
        return [f"{kind}_{self.batch}_{self.capacity}" for kind in ("prefill", "decode")[: 2 - self.is_prefill]]

    def tokens(self, checkpoint: Checkpoint) -> Any:
        torch.manual_seed(0)
        return torch.randint(checkpoint.config.vocab_size, (self.batch, self.count), device="cuda")


ONE_TOKEN = Work("One token", 1, 1024, 1024)
RACED = (ONE_TOKEN, Work("32 tokens", 32, 1024, 1024), Work("A prompt of 2048", 1, 2048, 2048, is_prefill=True))
IN_A_LARGE_CACHE = Work("One token, in a cache of 65536", 1, 1024, 65536)
IN_4_BITS = Work("One token, 4-bit layers", 1, 1024, 1024)


def built(checkpoint: Checkpoint, works: Sequence[Work]) -> Module:
    """As one module, so that the weights are on the GPU once."""
    graphs = []
    for work in works:
        sizes = (checkpoint, work.batch, work.capacity)
        own = [decoder.prefill(*sizes, work.count), *([] if work.is_prefill else [decoder.decode(*sizes)])]
        for graph, name in zip(own, work.names, strict=True):
            graph.name = name
        cg.profile(own[-1])
        graphs += own
    return cg.build(graphs, tune=False)


def ours(module: Module, checkpoint: Checkpoint, work: Work) -> Peer:
    """A call that gives the logits after the work's tokens."""
    prefill, timed = module[work.names[0]], module[work.names[-1]]
    types = decoder.state_types(checkpoint, work.batch, work.capacity).items()
    state = {name: torch.zeros(shape, dtype=getattr(torch, dtype), device="cuda") for name, (shape, dtype) in types}
    tokens = work.tokens(checkpoint).int()
    prompts = [{"prompt": own, "sequence": own.new_full((1,), place)} for place, own in enumerate(tokens)]
    for inputs in prompts:
        prefill(**state, **inputs)

    def step(_: object) -> Any:
        state["lengths"].fill_(work.count)  # So that each replay takes the last token again.
        return timed(**state)["logits"]

    return (lambda _: timed(**state, **prompts[0])["logits"]) if work.is_prefill else step


def peers(checkpoint: Checkpoint, work: Work) -> dict[str, Peer]:
    """Their caches hold just the context, since they read all of it."""
    torch.compiler.reset()
    tokens, positions = work.tokens(checkpoint), torch.arange(work.count, device="cuda")
    plain = PlainDecoder(checkpoint, work.batch, work.count)
    plain(tokens, positions)
    given = (tokens, positions) if work.is_prefill else (tokens[:, -1:].clone(), positions[-1:].clone())
    compiled = torch.compile(plain.__call__, options=_OPTIONS, fullgraph=True, dynamic=False)
    calls: dict[str, Peer] = {"attention": lambda _: compiled(*given)[0]}
    if given[0].numel() == 1:
        calls["products"] = lambda _: compiled(*given, spells_attention=True)[0]
    return calls


def _bytes_read(checkpoint: Checkpoint, work: Work) -> int:
    """In one step: all weights but the table of embeddings, and the caches."""
    config, unread = checkpoint.config, {"model.embed_tokens"} - {checkpoint.head}
    weights = sum(own.nbytes for layer in checkpoint.layers - unread for own in checkpoint.tensors_of(layer).values())
    rows = config.num_hidden_layers * work.batch * work.count * config.num_key_value_heads
    return int(weights + 4 * rows * config.head_dim)


def _measured(calls: Mapping[str, Peer], agree: bool) -> dict[str, list[float]]:
    logits = [torch.as_tensor(call({})).float() for call in calls.values()]
    if not all(relative_error(own, logits[0]) < _MOST_DIFFERENCE for own in (logits if agree else logits[:1])):
        raise AssertionError(f"the logits of {', '.join(calls)} differ")
    return Stopwatch([{}]).measure(calls, PUBLISHED)


def row(module: Module, checkpoint: Checkpoint, work: Work, usual: Peer | None = None) -> str:
    """Beside the peers, or else beside our own `usual` step."""
    gc.collect()  # The last row's peers hold a copy of most weights, and sit in cycles.
    torch.cuda.empty_cache()
    others = {"usual": usual} if usual else peers(checkpoint, work)
    samples = _measured({OURS: ours(module, checkpoint, work), **others}, agree=work is not IN_4_BITS)
    fastest = min(others, key=lambda name: statistics.median(samples[name]))
    rates = rates_of((gpu := driver.current_gpu()).model, arch_of(gpu))
    share = _bytes_read(checkpoint, work) / statistics.median(samples[OURS]) / rates.bytes
    cells = [work.title, with_spread(samples[OURS]), with_spread(samples[fastest]), speedup(samples, *others)]
    cells += ["" if work.is_prefill else f"{share:.0%}", str(len(module[work.names[-1]].steps))]
    return " | ".join([*cells, "Our first row" if usual else f"torch.compile, with {fastest}"])


def rows(name: str) -> Iterator[str]:
    checkpoint = random_checkpoint(MODELS[name])
    module = built(checkpoint, [*RACED, IN_A_LARGE_CACHE])
    for work in RACED:
        yield row(module, checkpoint, work)
    torch.compiler.reset()
    usual = ours(module, checkpoint, ONE_TOKEN)
    yield row(module, checkpoint, IN_A_LARGE_CACHE, usual)
    checkpoint = random_checkpoint(MODELS[name], in_4_bits=True)
    yield row(built(checkpoint, [IN_4_BITS]), checkpoint, IN_4_BITS, usual)


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(MODELS)))
def main(names: Sequence[str]) -> None:
    """Writes docs/results/generation.md."""
    torch.set_grad_enabled(False)
    time_candidates_behind_a_delay()
    with table("generation") as write:
        write(f"{describe_machine()}\n")
        write("| Model | Work | Ours, µs | Other, µs | Speed-up | Of bandwidth | Steps | The other |")
        write("|---|---|--:|--:|--:|--:|--:|---|")
        for name in names or MODELS:
            for cells in rows(name):
                write(f"| {name} | {cells} |")


if __name__ == "__main__":
    main()
