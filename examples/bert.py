"""The BERT encoder as one graph, with batch and length as ranges and a padding mask.

pip install ".[bert]"
python examples/bert.py "A first sentence." "And a second, longer one." [--model NAME_OR_FOLDER] [--arch cpu]
"""

import argparse
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import cutlass_gen as cg
from cutlass_gen import graph as G

Arrays = dict[str, NDArray[Any]]

# The graph's names for a layer's weights, and the checkpoint's. Q, K and V are stacked, so that one product makes them.
LAYER_PARTS = {
    "qkv": ("attention.self.query", "attention.self.key", "attention.self.value"),
    "project": ("attention.output.dense",),
    "norm1": ("attention.output.LayerNorm",),
    "up": ("intermediate.dense",),
    "down": ("output.dense",),
    "norm2": ("output.LayerNorm",),
}


def encoder(config: Mapping[str, Any], dtype: str = "float16", most_sequences: int = 32, shortest: int = 1) -> G.Graph:
    """From `ids`, `segments` and `mask`, each [batch, length], to `hidden`. `config` is the model's config.json."""
    if config.get("hidden_act", "gelu") != "gelu" or config.get("position_embedding_type", "absolute") != "absolute":
        raise ValueError("this example has only BERT's exact GELU and absolute positions")
    width, heads, positions = config["hidden_size"], config["num_attention_heads"], config["max_position_embeddings"]
    batch, length = cg.Dim("batch", 1, most_sequences), cg.Dim("length", shortest, positions)
    g = G.Graph("bert")
    ids, segments, mask = (g.input(name, (batch, length), "int64") for name in ("ids", "segments", "mask"))

    def linear(name: str, x: G.Value, features: int) -> G.Value:
        weight = g.input(f"{name}_weight", (features, x.shape[-1]), dtype)
        return x @ weight.T + g.input(f"{name}_bias", (features,), dtype)

    def norm(name: str, x: G.Value) -> G.Value:
        weight, bias = (g.input(f"{name}_{part}", (width,), dtype) for part in ("weight", "bias"))
        return G.layer_norm(x, width, weight, bias, config["layer_norm_eps"])

    def attention(qkv: G.Value) -> G.Value:
        q, k, v = (part.reshape(batch, length, heads, -1).swapaxes(1, 2) for part in G.split(qkv, 3, axis=-1))
        scores = G.where(mask[:, None, None, :] != 0, q @ k.mT / math.sqrt(width // heads), -math.inf)
        return (G.softmax(scores, -1) @ v).swapaxes(1, 2).reshape(batch, length, width)

    x = g.input("word", (config["vocab_size"], width), dtype)[ids]
    x += g.input("token_type", (config["type_vocab_size"], width), dtype)[segments]
    x = norm("norm", x + g.input("position", (positions, width), dtype)[:length])
    for layer in (f"layer{index}" for index in range(config["num_hidden_layers"])):
        attended = attention(linear(f"{layer}_qkv", x, 3 * width))
        x = norm(f"{layer}_norm1", linear(f"{layer}_project", attended, width) + x)
        inner = G.gelu(linear(f"{layer}_up", x, config["intermediate_size"]))
        x = norm(f"{layer}_norm2", linear(f"{layer}_down", inner, width) + x)
    g.output("hidden", x)
    return g


def arranged(checkpoint: Mapping[str, NDArray[Any]], layers: int, dtype: str) -> Arrays:
    """The weights under the graph's names."""
    stored = {
        name.removeprefix("bert.").replace(".gamma", ".weight").replace(".beta", ".bias"): array
        for name, array in checkpoint.items()
    }
    weights = {name: stored[f"embeddings.{name}_embeddings.weight"] for name in ("word", "token_type", "position")}
    for kind in ("weight", "bias"):
        weights[f"norm_{kind}"] = stored[f"embeddings.LayerNorm.{kind}"]
        for index in range(layers):
            for name, parts in LAYER_PARTS.items():
                arrays = [stored[f"encoder.layer.{index}.{part}.{kind}"] for part in parts]
                weights[f"layer{index}_{name}_{kind}"] = np.concatenate(arrays)
    return {name: array.astype(dtype) for name, array in weights.items()}


def model_file(model: str, name: str) -> Path:
    """`model` is a folder, or a name on the Hugging Face Hub."""
    if Path(model).is_dir():
        return Path(model, name)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(model, name))


def load(model: str, dtype: str) -> tuple[dict[str, Any], Arrays]:
    """The configuration and the weights."""
    from safetensors.numpy import load_file

    config = json.loads(model_file(model, "config.json").read_text())
    return config, arranged(load_file(model_file(model, "model.safetensors")), config["num_hidden_layers"], dtype)


def tokenise(model: str, sentences: list[str], longest: int) -> Arrays:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(model_file(model, "tokenizer.json")))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(longest)
    encoded = tokenizer.encode_batch(sentences)
    fields = {"ids": "ids", "segments": "type_ids", "mask": "attention_mask"}
    return {name: np.array([getattr(each, field) for each in encoded], np.int64) for name, field in fields.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description="Prints the start of each sentence's [CLS] vector.")
    parser.add_argument("sentences", nargs="+")
    parser.add_argument("--model", default="google-bert/bert-base-uncased", help="a folder, or a name on the Hub")
    parser.add_argument("--arch", help="such as cpu; by default the GPU present")
    options = parser.parse_args()
    dtype = "float32" if options.arch == "cpu" else "float16"
    config, weights = load(options.model, dtype)
    inputs: dict[str, Any] = weights | tokenise(options.model, options.sentences, config["max_position_embeddings"])

    model = cg.build(encoder(config, dtype), options.arch)
    print(f"{len(model.steps)} launches, and a workspace of {model.workspace_size / 2**20:.0f} MB")
    for sentence, vectors in zip(options.sentences, model(**inputs)["hidden"], strict=True):
        print(vectors[0, :6].round(3), sentence)


if __name__ == "__main__":
    main()
