"""Checkpoints with the shapes of real language models, and random weights."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers

from examples.generate.checkpoint import Checkpoint

_LLAMA_3 = {"model_type": "llama", "vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
MODELS: dict[str, dict[str, Any]] = {
    "Llama-3.2-1B": _LLAMA_3
    | {"num_hidden_layers": 16, "hidden_size": 2048, "intermediate_size": 8192, "tie_word_embeddings": True},
    "Llama-3-8B": _LLAMA_3 | {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336},
}
GROUP_SIZE = 128


def _shapes(config: Any) -> Iterator[tuple[str, tuple[int, ...]]]:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    return ((name, tuple(tensor.shape)) for name, tensor in model.named_parameters())


def random_checkpoint(fields: dict[str, Any], in_4_bits: bool = False, device: str = "cuda") -> Checkpoint:
    """In bfloat16. With `in_4_bits`, its layers' products are in the format of compressed-tensors."""
    config, tensors = transformers.AutoConfig.for_model(**fields), {}
    config.quantization_config = {"quant_method": "compressed-tensors"}
    torch.manual_seed(0)
    for name, shape in _shapes(transformers.AutoConfig.for_model(**fields)):
        if in_4_bits and name.endswith("_proj.weight"):
            n, k = shape
            tensors[f"{name}_packed"] = torch.randint(-(2**31), 2**31, (n, k // 8), dtype=torch.int32)
            tensors[f"{name}_scale"] = (0.5 + torch.rand(n, k // GROUP_SIZE)) / (8 * k**0.5)
            tensors[f"{name}_shape"] = torch.tensor(shape)
        else:
            values = torch.randn(shape, dtype=torch.bfloat16, device=device)
            tensors[name] = values.mul_(shape[-1] ** -0.5) if len(shape) > 1 else 1 + values / 8
    return Checkpoint(config, tensors, "bfloat16")
