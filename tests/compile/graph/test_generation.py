import numpy as np
import pytest
import torch

import cutlass_gen as cg
from cutlass_gen import graph as G
from examples.generate import decoder
from profiler.plain_decoder import PlainDecoder
from tests import generation_cases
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


@pytest.mark.parametrize("spells_attention", [False, True])
def test_the_benchmarks_peer_is_a_llama(spells_attention):
    model, tokens = small_model("llama"), torch.tensor([generation_cases.PROMPTS[0]] * 2)
    peer = PlainDecoder(Checkpoint(model.config, dict(model.named_parameters()), "float32"), 2, 9, spells_attention)
    with torch.no_grad():
        found = [peer(tokens[:, :6], torch.arange(6))[0], peer(tokens[:, 6:], torch.tensor([6]))[0]]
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
