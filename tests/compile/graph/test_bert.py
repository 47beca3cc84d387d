import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import cutlass_gen as cg
from examples import bert
from tests.graphs import NUMPY, layer_norm, softmax

SMALL = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 48, "num_hidden_layers": 2}
SMALL |= {"vocab_size": 50, "type_vocab_size": 2, "max_position_embeddings": 40, "layer_norm_eps": 1e-12}


def small_checkpoint():
    shapes = {
        f"embeddings.{name}_embeddings": (rows, 32)
        for name, rows in (("word", 50), ("token_type", 2), ("position", 40))
    }
    shapes["embeddings.LayerNorm"] = (32,)
    for index in range(2):
        for part in (part for parts in bert.LAYER_PARTS.values() for part in parts):
            default = (32,) if "Norm" in part else (32, 32)
            shapes[f"encoder.layer.{index}.{part}"] = {"intermediate.dense": (48, 32), "output.dense": (32, 48)}.get(
                part, default
            )
    random = np.random.default_rng(0)
    parts = {
        f"{name}.{kind}": own
        for name, shape in shapes.items()
        for kind, own in (("weight", shape), ("bias", shape[:1]))
    }
    return {name: random.normal(len(shape) == 1, 0.2, shape).astype(np.float32) for name, shape in parts.items()}


def reference(weights, ids, segments, mask):
    def layer(name, x):
        weight, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
        return (layer_norm(x, 1e-12) * weight if "Norm" in name else x @ weight.T) + bias

    indices = {"word": ids, "token_type": segments, "position": np.arange(ids.shape[1])}
    x = sum(weights[f"embeddings.{name}_embeddings.weight"][own].astype(float) for name, own in indices.items())
    x = layer("embeddings.LayerNorm", x)
    for name in ("encoder.layer.0", "encoder.layer.1"):
        q, k, v = (
            layer(f"{name}.attention.self.{own}", x).reshape(*ids.shape, 4, 8) for own in ("query", "key", "value")
        )
        scores = np.einsum("bqhd,bkhd->bhqk", q, k) / 8**0.5 - 1e9 * (1 - mask[:, None, None])
        attended = np.einsum("bhqk,bkhd->bqhd", softmax(scores, -1), v).reshape(x.shape)
        x = layer(f"{name}.attention.output.LayerNorm", layer(f"{name}.attention.output.dense", attended) + x)
        inner = NUMPY.gelu(layer(f"{name}.intermediate.dense", x))
        x = layer(f"{name}.output.LayerNorm", layer(f"{name}.output.dense", inner) + x)
    return x


def test_a_model_in_a_folder_matches_numpy(tmp_path):
    checkpoint, random = small_checkpoint(), np.random.default_rng(1)
    save_file({f"bert.{name}": array for name, array in checkpoint.items()}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(SMALL))
    config, weights = bert.load(str(tmp_path), "float32")
    model = cg.build(bert.encoder(config, "float32"), "cpu")
    for batch, length in ((1, 1), (3, 13), (2, 40)):
        inputs = {
            "ids": random.integers(50, size=(batch, length)),
            "segments": random.integers(2, size=(batch, length)),
        }
        inputs["mask"] = (np.arange(length) <= random.integers(length, size=(batch, 1))).astype(np.int64)
        np.testing.assert_allclose(model(**weights, **inputs)["hidden"], reference(checkpoint, **inputs), atol=1e-4)


def test_the_real_weights_match_transformers():
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    name = "google-bert/bert-base-uncased"
    try:
        config, weights = bert.load(name, "float32")
    except Exception as error:
        pytest.skip(f"needs {name}: {error}")
    inputs = bert.tokenise(
        name, ["Kernels are compiled once.", "A longer sentence makes the first one need padding."], 512
    )
    ids, segments, mask = map(torch.from_numpy, inputs.values())
    with torch.no_grad():
        expected = transformers.BertModel.from_pretrained(name)(ids, attention_mask=mask, token_type_ids=segments)[0]
    found = cg.build(bert.encoder(config, "float32"), "cpu")(**weights, **inputs)["hidden"]
    print("largest difference:", abs(found - expected.numpy()).max())
    assert not inputs["mask"].all()
    np.testing.assert_allclose(found, expected.numpy(), atol=1e-4)
