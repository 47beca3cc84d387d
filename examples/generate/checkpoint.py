"""Reads a checkpoint's weights into a graph: plain ones, 4-bit ones of three formats, and block-scaled float8."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from huggingface_hub import snapshot_download

import cutlass_gen as cg
from cutlass_gen import graph as G

Tensors = Mapping[str, Any]
_FAMILIES = ("llama", "qwen2", "qwen3")
_GPTQ_OR_AWQ = {"qweight", "qzeros", "scales"}
_COMPRESSED = {"weight_packed", "weight_scale", "weight_shape"}


def _weight_files(folder: Path) -> list[Path]:
    """Those that transformers would read. A folder may hold other variants too."""
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if whole.exists() or not index.exists():
        return [whole]
    return sorted({folder / name for name in json.loads(index.read_bytes())["weight_map"].values()})


def _numbers(tokens: int | list[int] | None) -> set[int]:
    return {tokens} if isinstance(tokens, int) else set(tokens or ())


class Checkpoint:
    """Each tensor is converted once, so that several graphs share it."""

    def __init__(self, config: Any, tensors: Tensors, dtype: str) -> None:
        if config.model_type not in _FAMILIES:
            raise ValueError(f"expected a model of type {', '.join(_FAMILIES)}, not {config.model_type}")
        if config.hidden_act != "silu" or "sliding_attention" in getattr(config, "layer_types", ()):
            raise ValueError("only silu and attention without a sliding window are written out here")
        if config.rope_parameters["rope_type"] in ("dynamic", "longrope"):
            raise ValueError("rotary frequencies that change with the length are not written out here")
        self.config, self.dtype, self._tensors = config, dtype, tensors
        self.layers = {name.rpartition(".")[0] for name in tensors}
        self.head = "model.embed_tokens" if config.tie_word_embeddings and not self.has("lm_head") else "lm_head"
        self.ends = _numbers(config.eos_token_id)
        self._converted: dict[str, Tensors] = {}

    @classmethod
    def read(cls, name: str, dtype: str) -> "Checkpoint":
        """From a folder, or by its name on the Hub."""
        is_folder = Path(name).is_dir()
        folder = Path(name if is_folder else snapshot_download(name, allow_patterns=["*.json", "model*.safetensors"]))
        tensors: dict[str, Any] = {}
        for file in _weight_files(folder):
            try:
                tensors |= safetensors.torch.load_file(file)
            except safetensors.SafetensorError as error:
                raise ValueError(f"{file}: {error}") from error
        checkpoint = cls(transformers.AutoConfig.from_pretrained(folder), tensors, dtype)
        if (folder / "generation_config.json").exists():
            checkpoint.ends |= _numbers(transformers.GenerationConfig.from_pretrained(folder).eos_token_id)
        return checkpoint

    def has(self, layer: str) -> bool:
        return layer in self.layers

    def _quantised(self, layer: str, own: Tensors) -> Tensors:
        settings = getattr(self.config, "quantization_config", {})
        method, scales = settings.get("quant_method"), own.get("weight_scale_inv", own.get("weight_scale"))
        if len(own) == 2 and "weight" in own and scales is not None and own["weight"].dtype == torch.float8_e4m3fn:
            return {"b": own["weight"], "b_scale": scales.float()}
        arrays = {name: (value.float() if value.is_floating_point() else value).numpy() for name, value in own.items()}
        if method == "gptq" and own.keys() - {"g_idx"} == _GPTQ_OR_AWQ:
            version = settings.get("checkpoint_format") or settings.get("format", "gptq")
            return cg.from_gptq(**arrays, checkpoint_format=version, dtype=self.dtype).tensors
        if method == "awq" and own.keys() == _GPTQ_OR_AWQ:
            return cg.from_awq(**arrays, dtype=self.dtype).tensors
        if method == "compressed-tensors" and own.keys() - {"weight_zero_point", "weight_g_idx"} == _COMPRESSED:
            return cg.from_compressed_tensors(**arrays, dtype=self.dtype).tensors
        raise ValueError(f"{layer} is quantised in an unknown way: it has {', '.join(own)}, and quant_method {method}")

    def _convert(self, layer: str) -> Tensors:
        prefix = f"{layer}."
        own = {name.removeprefix(prefix): value for name, value in self._tensors.items() if name.startswith(prefix)}
        if not own:
            raise ValueError(f"the checkpoint lacks {layer}")
        dtype = getattr(torch, self.dtype)
        bias = {"bias": own.pop("bias").to(dtype)} if "bias" in own else {}
        plain = own.keys() == {"weight"}
        return {**({"weight": own["weight"].to(dtype)} if plain else self._quantised(layer, own)), **bias}

    def tensors_of(self, layer: str) -> Tensors:
        """Its `weight`, or the tensors that `G.gemm` takes in place of that, and any `bias`."""
        if layer not in self._converted:
            self._converted[layer] = self._convert(layer)
        return self._converted[layer]


class Layers:
    """The layers of a checkpoint, as functions within one graph."""

    def __init__(self, graph: G.Graph, checkpoint: Checkpoint) -> None:
        self._graph, self._checkpoint = graph, checkpoint
        self._weights: dict[str, dict[str, G.Value]] = {}

    def weights(self, layer: str) -> dict[str, G.Value]:
        if layer not in self._weights:
            tensors = self._checkpoint.tensors_of(layer)
            self._weights[layer] = {name: self._graph.weight(f"{layer}.{name}", own) for name, own in tensors.items()}
        return self._weights[layer]

    def norm(self, x: G.Value, layer: str) -> G.Value:
        return G.rms_norm(x, weight=self.weights(layer)["weight"], eps=self._checkpoint.config.rms_norm_eps)

    def linear(self, x: G.Value, layer: str) -> G.Value:
        """The build joins those that meet one input."""
        own = self.weights(layer)
        if "weight" in own:
            return x @ own["weight"].T + own["bias"] if "bias" in own else x @ own["weight"].T
        if own["b"].dtype != "float8_e4m3":
            return G.gemm(x, **own, math=None)
        narrow, scales = G.quantize(x, "block")
        return G.gemm(narrow, a_scale=scales, **own, math=None).astype(x.dtype)
