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
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import cutlass_gen as cg
from cutlass_gen.core.storage import empty_cache
from cutlass_gen.profiler.peers.comparison import OURS, Stopwatch
from cutlass_gen.profiler.peers.epilogue import Peer
from cutlass_gen.runtime.module import Model
from cutlass_gen.torch import to_graph
from profiler.benchmark import describe_machine
from profiler.inductor import compile_candidates_once, time_candidates_behind_a_delay
from profiler.race import COMPILED, PUBLISHED
from profiler.rows import with_spread
from profiler.tables import table
from profiler.whole_models import MODE, relative_error, speedup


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
MASKLESS = "maskless"
_MOST_ERROR = 3  # Times eager's. More means that it computes something else.


def without_masks(module: Any) -> Any:
    """Traced or captured, transformers stores even a causal or all-true mask, which slows PyTorch's attention.

    It makes none for an implementation that it does not know.
    """
    hf.AttentionInterface.register(MASKLESS, sdpa_attention_forward)
    other = copy.deepcopy(module)
    for part in other.modules():
        if isinstance(part, hf.PreTrainedModel):
            part.config._attn_implementation = MASKLESS
    return other


class Case:
    """A model in 16 bits with an input, and its result in float32."""

    def __init__(self, subject: Subject, batch: int) -> None:
        torch.manual_seed(0)
        dtype, shape = getattr(torch, subject.dtype), (batch, *subject.example)
        with torch.device("cuda"):
            exact = subject.model().eval()
            self.x = torch.randint(1000, shape) if len(shape) == 2 else torch.randn(shape).to(dtype)
        self.expected = exact(self.x.float() if self.x.is_floating_point() else self.x)[0]
        self.module = exact.to(dtype)

    def ours(self) -> Model:
        return cg.build(to_graph(torch.export.export(self.module, (self.x,))))

    def peers(self, maskless: bool = False) -> dict[str, Peer]:
        """They get images and filters in the layout that suits them, so build ours first."""
        layout = torch.channels_last if self.x.ndim == 4 else torch.preserve_format
        module, x = self.module.to(memory_format=layout), self.x.clone(memory_format=layout)
        module, suffix = (without_masks(module), f", {MASKLESS}") if maskless else (module, "")
        compiled = torch.compile(module, mode=MODE, dynamic=False)
        compiled(x)
        return {COMPILED + suffix: lambda _: compiled(x)[0], f"eager{suffix}": lambda _: module(x)[0]}

    def speeds(self, model: Model, shipped: Mapping[str, Peer], maskless: Mapping[str, Peer]) -> list[str]:
        out, workspace = model(self.x), torch.full((model.workspace_size,), 0xFF, dtype=torch.uint8, device="cuda")
        calls = {
            OURS: lambda _: next(iter(model(self.x, out=out, workspace=workspace).values())),
            **shipped,
            **maskless,
        }
        errors = {name: relative_error(call({}), self.expected) for name, call in calls.items()}
        if not all(error < _MOST_ERROR * errors["eager"] for error in errors.values()):
            raise AssertionError(f"relative errors against float32: {errors}")
        samples = Stopwatch([{}]).measure(calls, PUBLISHED)
        return [
            *(with_spread(samples[name]) for name in (OURS, *shipped)),
            speedup(samples, *shipped),
            with_spread(min((samples[name] for name in maskless), key=statistics.median)),
            speedup(samples, *maskless),
            str(len(model.steps)),
            f"{errors[OURS]:.1e}; {errors['eager']:.1e}",
        ]


def _seconds(work: Callable[[], object]) -> str:
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return f"{time.perf_counter() - start:.0f}"


def speeds(case: Case) -> list[str]:
    return case.speeds(case.ours(), case.peers(), case.peers(maskless=True))


def first_builds(case: Case) -> list[str]:
    with empty_cache(), fresh_cache():
        return [_seconds(lambda: case.ours()(case.x)), _seconds(case.peers)]


_TIMES = f"Ours, µs | {COMPILED}, µs | Eager, µs | As shipped | Maskless, µs | Maskless"
# Each with its headings, and how many of a subject's batches it takes.
TABLES = {
    "models": (speeds, f"{_TIMES} | Steps | Error: ours; eager", 2),
    "first_builds": (first_builds, f"Ours, s | {COMPILED}, s", 1),
}


def prepare_pytorch() -> None:
    torch.set_grad_enabled(False)
    compile_candidates_once()
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(SUBJECTS)))
@click.option("--table", "kind", type=click.Choice(list(TABLES)), default="models", help="Its file in docs/results.")
def main(names: Sequence[str], kind: str) -> None:
    prepare_pytorch()
    measure, headings, batches = TABLES[kind]
    if measure is speeds:  # The delays would count in a first build.
        time_candidates_behind_a_delay()
    with table(kind) as write:
        write(f"{describe_machine()}\n\n| Model | Batch | {headings} |\n|---|{'--:|' * (headings.count('|') + 2)}")
        for name in names or SUBJECTS:
            for batch in SUBJECTS[name].batches[:batches]:
                torch.compiler.reset()
                try:
                    cells = measure(Case(SUBJECTS[name], batch))
                except Exception as error:  # The other rows took minutes to tune.
                    traceback.print_exc()
                    cells = [f"Failed: {type(error).__name__}", *[""] * headings.count("|")]
                write(f"| {' | '.join([name, str(batch), *cells])} |")


if __name__ == "__main__":
    main()
