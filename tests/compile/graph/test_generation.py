import pytest

import cutlass_gen as cg
from tests import generation_cases
from tests.generation_cases import Checkpoint, small_model
from tests.streamed_cases import RandomLayers
from tests.support import MMA_ARCH


class TestGeneration(generation_cases.Generation):
    arch, dtype = "cpu", "float32"


@pytest.mark.parametrize("family", generation_cases.FAMILIES)
@pytest.mark.parametrize("batch", [1, 8])
def test_a_decoding_layer_is_five_launches_and_shares_its_kernels(family, batch):
    from examples.generate import decoder

    model = small_model(family)
    checkpoint = Checkpoint(model.config, dict(model.named_parameters()), "bfloat16")
    (export,) = cg.emit(decoder.decode(checkpoint, batch, 2**16), "sm_90a")._exports
    layer = ["streamed", "attention", "streamed", "streamed", "streamed"]
    assert [step.kind for step in export.steps if step.kind != "fused"] == [*layer * 3, "streamed"]
    assert {step.kind for step in export.steps[2:-3]} == {*layer} and export.workspace_size < 2**24
    assert sum("sin" in step.summary.split(", ") for step in export.steps) == 1


def test_the_reference_of_the_streamed_sweep_holds_on_the_cpu():
    layers = RandomLayers(6)
    arrays = layers.draw(rows := layers.row_counts[-1])
    layers.check(cg.build(layers.graph(), "cpu")(**arrays) | arrays, rows)


@pytest.mark.parametrize(("seed", "arch"), [(3, "sm_90a"), (4, ["sm_80", MMA_ARCH])])
def test_streamed_products_compile_without_warnings(seed, arch, caplog):
    model = cg.build(RandomLayers(seed).graph(), arch, tune=False)
    assert "streamed" in {step.kind for step in model.steps} and "ptxas" not in caplog.text
