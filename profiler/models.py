"""Models of transformers, imported whole, beside eager and compiled PyTorch: python -m profiler.models [NAME...]"""

import copy
import statistics
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import click
import torch
import transformers as hf
from torch._inductor.utils import fresh_cache

import cutlass_gen as cg
from cutlass_gen.core.storage import empty_cache
from cutlass_gen.profiler.peers.comparison import OURS, Stopwatch
from cutlass_gen.profiler.peers.epilogue import Peer
from profiler.benchmark import describe_machine
from profiler.race import COMPILED, PUBLISHED
from profiler.rows import with_spread
from profiler.tables import table


class Subject(NamedTuple):
    model: Callable[[], Any]
    example: Sequence[int]  # The shape of one input: tokens, if it has one axis.
    batches: Sequence[int]
    dtype: str = "float16"


def _decoder(kind: str, **fields: Any) -> Callable[[], Any]:
    return lambda: hf.AutoModel.from_config(hf.AutoConfig.for_model(kind, use_cache=False, **fields))


def _layers(count: int, width: int, inner: int, heads: int, kv_heads: int) -> dict[str, int]:
    names = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    return dict(zip(names, (count, width, inner, heads, kv_heads), strict=True))


IMAGE = (3, 224, 224)
SUBJECTS = {
    "BERT-base": Subject(lambda: hf.BertModel(hf.BertConfig(), add_pooling_layer=False), [128], (1, 64)),
    "GPT-2": Subject(_decoder("gpt2"), [512], (1, 16)),
    "T5-small": Subject(lambda: hf.T5EncoderModel(hf.T5Config()), [256], (1, 32), "bfloat16"),
    "ViT-B/16": Subject(lambda: hf.ViTModel(hf.ViTConfig(), add_pooling_layer=False), IMAGE, (1, 64)),
    "DINOv2-base": Subject(lambda: hf.Dinov2Model(hf.Dinov2Config(image_size=518)), IMAGE, (1, 64)),
    "Whisper-tiny": Subject(lambda: hf.WhisperModel(hf.WhisperConfig()).encoder, (80, 3000), (1, 16)),
    "ResNet-50": Subject(lambda: hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000)), IMAGE, (1, 64)),
    "ConvNeXt-T": Subject(
        lambda: hf.ConvNextForImageClassification(hf.ConvNextConfig(num_labels=1000)), IMAGE, (1, 64)
    ),
    "Llama-3.2-1B": Subject(_decoder("llama", **_layers(16, 2048, 8192, 32, 8)), [512], (1, 8), "bfloat16"),
    "Qwen3-0.6B": Subject(_decoder("qwen3", **_layers(28, 1024, 3072, 16, 8)), [512], (1, 8), "bfloat16"),
    "Gemma-2-2B": Subject(_decoder("gemma2"), [512], (1, 8), "bfloat16"),
}


def _seconds(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    result = work()
    torch.cuda.synchronize()
    return result, time.perf_counter() - start


def compare(subject: Subject, exact: Any, batch: int) -> list[str]:
    dtype, shape = getattr(torch, subject.dtype), (batch, *subject.example)
    x = torch.randint(1000, shape, device="cuda") if len(shape) == 2 else torch.randn(shape, device="cuda").to(dtype)
    narrow, layout = copy.deepcopy(exact).to(dtype), torch.channels_last if x.ndim == 4 else torch.preserve_format
    with empty_cache():
        model, ours = _seconds(lambda: cg.build(cg.torch.to_graph(torch.export.export(narrow, (x,)))))
    out, workspace = model(x), torch.full((model.workspace_size,), 0xFF, dtype=torch.uint8, device="cuda")
    # PyTorch gets images and filters in the layout that suits it. The stopwatch's graph stands for that of the mode.
    narrow, laid_out = narrow.to(memory_format=layout), x.clone(memory_format=layout)
    compiled = torch.compile(narrow, mode="max-autotune-no-cudagraphs", dynamic=False)
    candidates: Mapping[str, Peer] = {
        OURS: lambda _: next(iter(model(x, out=out, workspace=workspace).values())),
        COMPILED: lambda _: compiled(laid_out)[0],
        "eager": lambda _: narrow(laid_out)[0],
    }
    with fresh_cache():
        torch.compiler.reset()
        _, theirs = _seconds(lambda: candidates[COMPILED]({}))
        expected = exact(x.float() if x.is_floating_point() else x)[0]
        errors = {name: float((call({}) - expected).norm() / expected.norm()) for name, call in candidates.items()}
        samples = Stopwatch([{}]).measure(candidates, PUBLISHED)
    speedup = min(statistics.median(samples[peer]) for peer in (COMPILED, "eager")) / statistics.median(samples[OURS])
    figures = [f"**{speedup:.2f}**", str(len(model.steps)), f"{errors[OURS]:.1e}; {errors['eager']:.1e}"]
    return [*map(with_spread, samples.values()), *figures, f"{ours:.0f}; {theirs:.0f}"]


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(SUBJECTS)))
def main(names: Sequence[str]) -> None:
    """Writes docs/results/models.md."""
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    with table("models") as write:
        write(f"{describe_machine()}\n")
        times = f"Ours, µs | {COMPILED}, µs | Eager, µs | Speed-up"
        write(f"| Model | Batch | {times} | Launches | Error: ours; eager | First build, s: ours; compiled |")
        write(f"|---|{'--:|' * 8}")
        for name in names or SUBJECTS:
            torch.manual_seed(0)
            with torch.device("cuda"):
                exact = SUBJECTS[name].model().eval()
            for batch in SUBJECTS[name].batches:
                try:
                    cells = compare(SUBJECTS[name], exact, batch)
                except Exception as error:  # The other rows took minutes to tune.
                    traceback.print_exc()
                    cells = [*[""] * 6, f"Failed: {type(error).__name__}"]
                write(f"| {' | '.join([name, str(batch), *cells])} |")


if __name__ == "__main__":
    main()
