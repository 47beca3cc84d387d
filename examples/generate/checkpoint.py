"""Reads a checkpoint's weights into a graph: plain ones, 4-bit ones of three formats, and block-scaled float8."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import transformers
from huggingface_hub import snapshot_download

import cutlass_gen as cg
from cutlass_gen import graph as G

Tensors = Mapping[str, Any]
_FAMILIES = ("llama", "qwen2", "qwen3")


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
        self._converted: dict[str, Tensors] = {}

    @classmethod
    def read(cls, name: str, dtype: str) -> "Checkpoint":
        """From a folder, or by its name on the Hub."""
        folder = Path(
            name if Path(name).is_dir() else snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])
        )
        files = sorted(folder.glob("*.safetensors"))
        if not files:
            raise ValueError(f"{name} has no safetensors file")
        tensors = {key: own for file in files for key, own in safetensors.torch.load_file(file).items()}
        return cls(transformers.AutoConfig.from_pretrained(folder), tensors, dtype)

    def has(self, layer: str) -> bool:
        return layer in self.layers

    def _in_4_bits(self, own: Tensors) -> Tensors:
        arrays = {name: (value.float() if value.is_floating_point() else value).numpy() for name, value in own.items()}
        settings = self.config.quantization_config
        if settings["quant_method"] == "gptq":
            version = settings.get("checkpoint_format", "gptq")
            return cg.from_gptq(**arrays, checkpoint_format=version, dtype=self.dtype).tensors
        if settings["quant_method"] == "awq":
            return cg.from_awq(**arrays, dtype=self.dtype).tensors
        return cg.from_compressed_tensors(**arrays, dtype=self.dtype).tensors

    def _convert(self, layer: str) -> Tensors:
        prefix = f"{layer}."
        own = {name.removeprefix(prefix): value for name, value in self._tensors.items() if name.startswith(prefix)}
        if not own:
            raise ValueError(f"the checkpoint lacks {layer}")
        dtype = getattr(torch, self.dtype)
        bias = {"bias": own.pop("bias").to(dtype)} if "bias" in own else {}
        if own.keys() & {"qweight", "weight_packed"}:
            return {**self._in_4_bits(own), **bias}
        if own.keys() == {"weight", "weight_scale_inv"}:
            return {"b": own["weight"], "b_scale": own["weight_scale_inv"].float(), **bias}
        if own.keys() != {"weight"}:
            raise ValueError(f"{layer} is quantised in an unknown way: it has {', '.join(own)}")
        return {"weight": own["weight"].to(dtype), **bias}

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

    def linears(self, x: G.Value, layers: Sequence[str]) -> list[G.Value]:
        """Several products of one input. The graph merges plain ones by itself."""
        parts = list(map(self.weights, layers))
        if "weight" in parts[0]:
            return [x @ own["weight"].T + own["bias"] if "bias" in own else x @ own["weight"].T for own in parts]
        is_float8 = parts[0]["b"].dtype == "float8_e4m3"
        are_alike = len({tuple(own) for own in parts}) == 1
        if len(parts) > 1 and (not are_alike or (is_float8 and any(own["b"].shape[0] % 128 for own in parts))):
            return [self.linears(x, [layer])[0] for layer in layers]
        axes = {"b_scale": int(not is_float8), "b_zero": 1}
        joined = {name: G.concatenate([own[name] for own in parts], axes.get(name, 0)) for name in parts[0]}
        if is_float8:
            x, joined["a_scale"] = G.quantize(x, "block")
        wide = G.gemm(x, **joined, math=None)
        wide = wide.astype(self._checkpoint.dtype) if is_float8 else wide
        return G.split(wide, np.cumsum([own["b"].shape[0] for own in parts[:-1]]).tolist(), -1)
