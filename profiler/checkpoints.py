"""Compares imported checkpoints with transformers, in float32: python -m profiler.checkpoints [--arch cpu]"""

from collections.abc import Sequence
from typing import Any

import click
import torch
import transformers as hf

import cutlass_gen as cg
from profiler.tables import table
from profiler.whole_models import relative_error

TEXT, IMAGE = (24,), (3, 224, 224)
# Each with its class, and the shape of one input.
CHECKPOINTS = {
    "google-bert/bert-base-uncased": ("AutoModel", TEXT),
    "openai-community/gpt2": ("AutoModelForCausalLM", TEXT),
    "google-t5/t5-small": ("T5EncoderModel", TEXT),
    "google/vit-base-patch16-224": ("AutoModelForImageClassification", IMAGE),
    "facebook/dinov2-small": ("AutoModel", IMAGE),
    "openai/whisper-tiny": ("AutoModel", (80, 3000)),
    "microsoft/resnet-50": ("AutoModelForImageClassification", IMAGE),
    "facebook/convnext-tiny-224": ("AutoModelForImageClassification", IMAGE),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("AutoModelForCausalLM", TEXT),
    "Qwen/Qwen3-0.6B": ("AutoModelForCausalLM", TEXT),
}


def compare(network: Any, shape: Sequence[int], arch: str | None) -> list[str]:
    """It is called with another batch, and another length, than it was exported with."""
    sizes = {0: torch.export.Dim("batch", min=1, max=4)}
    if shape == TEXT:
        sizes[1], example, x = (
            torch.export.Dim("length", min=2, max=512),
            *(torch.randint(1000, own) for own in ((2, 9), (1, *shape))),
        )
    else:
        example, x = torch.randn(2, *shape), torch.randn(1, *shape)
    model = cg.build(cg.torch.to_graph(torch.export.export(network, (example,), dynamic_shapes=(sizes,))), arch)
    found, expected = next(iter(model(x.numpy()).values())), network(x)[0]
    return [str(len(model.steps)), f"{relative_error(torch.from_numpy(found), expected):.1e}"]


@click.command()
@click.option("--arch", help="Such as cpu. Default: the GPU present.")
def main(arch: str | None) -> None:
    """Writes docs/results/checkpoints.md."""
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    with table("checkpoints") as write:
        place = arch or torch.cuda.get_device_name()
        write(f"On {place}, with PyTorch {torch.__version__} and transformers {hf.__version__}.\n")
        write("| Checkpoint | Launches | Relative error |\n|---|--:|--:|")
        for name, (kind, shape) in CHECKPOINTS.items():
            try:
                network = getattr(hf, kind).from_pretrained(name, dtype="float32")
            except OSError:
                write(f"| {name} | | Could not be downloaded |")
                continue
            network.config.use_cache = False
            encoder = network.get_encoder() if network.config.is_encoder_decoder else network
            write(f"| {' | '.join([name, *compare(encoder, shape, arch)])} |")


if __name__ == "__main__":
    main()
