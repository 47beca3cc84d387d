import numpy as np
import pytest
import torch

import cutlass_gen as cg
from cutlass_gen import graph as G
from examples.generate import decoder
from profiler.language_models import MODELS, random_checkpoint
from profiler.plain_decoder import PlainDecoder
from tests import generation_cases, graphs
from tests.generation_cases import Checkpoint, small_model
from tests.streamed_cases import RandomLayers
from tests.support import MMA_ARCH


class TestGeneration(generation_cases.Generation):
    arch, dtype = "cpu", "float32"


@pytest.mark.parametrize("family", generation_cases.FAMILIES)
@pytest.mark.parametrize("batch", [1, 8])
def test_a_decoding_layer_is_five_launches_and_shares_its_kernels(family, batch):
    model = small_model(family)
    checkpoint = Checkpoint(model.config, dict(model.named_parameters()), "bfloat16")
    (export,) = cg.emit(decoder.decode(checkpoint, batch, 2**16), "sm_90a")._exports
    layer = ["streamed", "attention", "streamed", "streamed", "streamed"]
    assert [step.kind for step in export.steps if step.kind != "fused"] == [*layer * 3, "streamed"]
    assert {step.kind for step in export.steps[2:-3]} == {*layer} and export.workspace_size < 2**24
    assert sum("sin" in step.summary.split(", ") for step in export.steps) == 1


def test_a_prompt_fills_the_caches_layer_by_layer():
    def emitted(layers):
        fields = MODELS["Llama-3.2-1B"] | {"vocab_size": 64, "hidden_size": 512, "intermediate_size": 512}
        checkpoint = random_checkpoint(fields | {"num_hidden_layers": layers}, device="cpu")
        return cg.emit(decoder.prefill(checkpoint, 1, 2048, 2048), "sm_90a")._exports[0]

    few, many = emitted(3), emitted(6)
    assert many.workspace_size <= 1.01 * few.workspace_size and len(many.steps) - len(few.steps) == 3 * 8


@pytest.mark.parametrize("dtype", ["float16", "float8_e4m3"])
@pytest.mark.parametrize("rotation", [graphs.rotated, graphs.rotated_in_pairs])
def test_norms_rotations_and_writes_to_pages_by_head_are_in_the_launch_of_q_k_and_v(rotation, dtype):
    g = G.Graph("projections")
    x, slots, angles = g.input("x", (4, 256)), g.input("slots", (1,), "int32") + G.arange(4), g.input("angles", (64,))
    q, k, v = ((x @ g.weight(name, np.ones((128, 256), np.float16)).T).reshape(4, 2, 64) for name in "qkv")
    q, k = (rotation(G, G.rms_norm(own), angles, angles) for own in (q, k))
    g.output("queries", q)
    for name, rows in (("keys", k), ("values", v)):
        pool = g.input(name, (1000, 2, 16, 64), dtype, writable=True)
        written = G.index_copy(pool.swapaxes(1, 2).reshape(-1, 2, 64), 0, slots, (rows * 2).astype(dtype))
        g.update(pool, written.reshape(1000, 16, 2, 64).swapaxes(1, 2))
    *before, last = cg.emit(g, "sm_90a")._exports[0].steps
    assert last.kind == "streamed" and {step.kernel for step in before} <= {"slots_map"}


def test_norms_that_are_too_wide_to_follow_a_product_share_a_launch():
    g = G.Graph("wide")
    both = g.input("x", (1, 64)) @ g.weight("w", np.ones((2048, 64), np.float16)).T
    for name, half in zip("qk", G.split(both, 2, -1), strict=True):
        g.output(name, G.rms_norm(half))
    assert [step.kind for step in cg.emit(g, "sm_90a")._exports[0].steps] == ["streamed", "fused"]


def test_a_copy_that_is_needed_anyway_also_transposes():
    g = G.Graph("copied")
    x = g.input("x", (8, tokens := cg.Dim("tokens"), 64)).swapaxes(0, 1).reshape(tokens, 512)
    g.output("y", G.index_copy(x, 0, g.input("slot", (1,), "int32"), g.input("row", (1, 512))))
    assert cg.emit(g, "sm_90a").workspace_size == 0


@pytest.mark.parametrize("spells_attention", [False, True])
def test_the_benchmarks_peer_is_a_llama(spells_attention):
    model, tokens = small_model("llama"), torch.tensor([generation_cases.PROMPTS[0]] * 2)
    peer = PlainDecoder(Checkpoint(model.config, dict(model.named_parameters()), "float32"), 2, 9)
    with torch.no_grad():
        found = [peer(tokens[:, :6], torch.arange(6))[0], peer(tokens[:, 6:], torch.tensor([6]), spells_attention)[0]]
        torch.testing.assert_close(torch.stack(found, 1), model(tokens).logits[:, 5:])


def test_a_product_takes_on_no_step_that_is_wider_than_it():
    g = G.Graph("appended")
    product = g.input("x", (1, 64)) @ g.weight("w", np.ones((128, 64), np.float16)).T
    g.output("out", G.concatenate([g.input("z", (7, 128)), product], 0))
    assert [step.kind for step in cg.emit(g, "sm_90a")._exports[0].steps] == ["streamed", "fused"]


def test_the_reference_of_the_streamed_sweep_holds_on_the_cpu():
    layers = RandomLayers(6)
    arrays = layers.draw(rows := layers.row_counts[-1])
    layers.check(cg.build(layers.graph(), "cpu")(**arrays) | arrays, rows)


@pytest.mark.parametrize(("seed", "arch"), [(3, "sm_90a"), (4, ["sm_80", MMA_ARCH])])
def test_streamed_products_compile_without_warnings(seed, arch, caplog):
    model = cg.build(RandomLayers(seed).graph(), arch, tune=False)
    assert "streamed" in {step.kind for step in model.steps} and "ptxas" not in caplog.text
