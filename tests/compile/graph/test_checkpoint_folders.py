"""What examples/generate makes of a checkpoint's folder, and of bad input."""

import json

import numpy as np
import pytest
import torch

from examples.generate.__main__ import Generator, build
from examples.generate.checkpoint import Checkpoint
from tests.generation_cases import quantised, small_model


@pytest.fixture(scope="module")
def model():
    return small_model("qwen2")


def test_only_the_files_that_transformers_reads_are_read(model, tmp_path):
    model.generation_config.eos_token_id = [7, 9]
    model.save_pretrained(tmp_path, max_shard_size="500KB")
    small_model("qwen3").save_pretrained(other := tmp_path / "other")
    (other / "model.safetensors").rename(tmp_path / "model.step500.safetensors")
    checkpoint = Checkpoint.read(str(tmp_path), "float32")
    for name, tensor in model.state_dict().items():
        layer, _, part = name.rpartition(".")
        assert torch.equal(checkpoint.tensors_of(layer)[part], tensor)
    assert checkpoint.ends >= {7, 9}
    shard = (
        tmp_path / json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]["lm_head.weight"]
    )
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(ValueError, match=shard.name):
        Checkpoint.read(str(tmp_path), "float32")
    shard.unlink()
    with pytest.raises(OSError, match=shard.name):
        Checkpoint.read(str(tmp_path), "float32")


def test_the_embeddings_do_not_stand_in_for_a_head_that_is_not_tied(model):
    tensors = {name: own for name, own in model.state_dict().items() if name != "lm_head.weight"}
    with pytest.raises(ValueError, match="lacks lm_head"):
        build(Checkpoint(model.config, tensors, "float32"), 8, 4, arch="cpu")


def one_layer(tensors, **settings):
    config = small_model("qwen2").config
    config.quantization_config = settings
    return Checkpoint(config, {f"layer.{name}": own for name, own in tensors.items()}, "float16").tensors_of("layer")


def test_quantised_layers_in_other_spellings():
    weight = torch.randn(128, 128)
    first, blocks = quantised(weight, "gptq")[0], quantised(weight, "fp8")[0]
    second = one_layer(first | {"qzeros": first["qzeros"] + 0x11111111}, quant_method="gptq", format="gptq_v2")
    np.testing.assert_array_equal(second["b_zero"], one_layer(first, quant_method="gptq")["b_zero"])
    renamed = {"weight": blocks["weight"], "weight_scale": blocks["weight_scale_inv"]}
    assert torch.equal(one_layer(renamed, quant_method="compressed-tensors")["b_scale"], blocks["weight_scale_inv"])
    for tensors, method in (
        (first, None),
        (first | {"weight_global_scale": weight}, "compressed-tensors"),
        (first | {"g_idx": torch.zeros(128, dtype=torch.int32)}, "awq"),
        ({"qweight": first["qweight"], "scales": first["scales"]}, "gptq"),
        ({"weight_packed": first["qweight"]}, "compressed-tensors"),
    ):
        with pytest.raises(ValueError, match="layer is quantised in an unknown way"):
            one_layer(tensors, quant_method=method)


def test_a_bad_prompt_leaves_the_other_sequences_alone(model):
    checkpoint = Checkpoint(model.config, model.state_dict(), "float32")
    generator = Generator(module := build(checkpoint, 8, 4, 2, arch="cpu"), checkpoint, 8, 2)
    generator.start([1, 2, 3])
    before = {name: own.copy() for name, own in generator.state.items()}
    for prompt, sequence, cause in (([1], 2, "sequence 2"), ([300], 1, "token 300"), ([5, -1], 1, "token -1")):
        with pytest.raises(ValueError, match=cause):
            generator.start(prompt, sequence)
    wraps_to_the_second_token = pow(9, -1, 2**32)  # A sequence has places for 9.
    for sequence in (-1, 2, wraps_to_the_second_token):  # As a C program could.
        module["prefill"](**generator.state, prompt=np.int32([4, 5]), sequence=np.int32([sequence]))
    np.testing.assert_equal(generator.state, before)
    module.load_weights(model.state_dict() | {"model.norm.weight": torch.full((128,), torch.inf)})
    with pytest.raises(ValueError, match="not finite"):
        list(generator.answer([1], 1))
