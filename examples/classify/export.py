"""Exports an image classifier of transformers as classify.pt2, and its labels as labels.txt.

python export.py                       # --dtype float32 for the CPU
cutlass-gen build classify.pt2 -o out  # --arch cpu
nvcc main.c -Iout -Lout -lclassify -Xlinker -rpath=out -o classify  # cc -DON_CPU
./classify out/classify.safetensors labels.txt picture.ppm
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers

SIDE, BEST = 224, 5


class Classifier(torch.nn.Module):  # type: ignore[misc]
    """From bytes to the likeliest classes, so that the C program needs no arithmetic of its own."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Any) -> dict[str, Any]:
        mean, deviation = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])  # ImageNet's.
        images = ((pixels / 255 - mean) / deviation).permute(0, 3, 1, 2).to(self.network.dtype)
        probabilities, classes = self.network(images).logits.float().softmax(-1).topk(BEST)
        return {"classes": classes, "probabilities": probabilities}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="microsoft/resnet-50", help="a folder, or a name on the Hub")
    parser.add_argument("--dtype", default="float16", choices=("float16", "bfloat16", "float32"))
    options = parser.parse_args()
    network = transformers.AutoModelForImageClassification.from_pretrained(options.model, dtype=options.dtype)

    # The example has two images, since torch.export would fix a batch of one.
    example, batch = torch.zeros(2, SIDE, SIDE, 3, dtype=torch.uint8), torch.export.Dim("batch", min=1, max=8)
    program = torch.export.export(Classifier(network).eval(), (example,), dynamic_shapes=({0: batch},))
    torch.export.save(program, "classify.pt2")
    Path("labels.txt").write_text("".join(f"{label}\n" for _, label in sorted(network.config.id2label.items())))


if __name__ == "__main__":
    main()
