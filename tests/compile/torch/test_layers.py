"""Converting PyTorch's layers, as far as that goes without a GPU."""

import io

import pytest

import cutlass_gen as cg

torch = pytest.importorskip("torch")


def linear(kind=torch.nn.Linear):
    return kind(64, 64, bias=False, dtype=torch.float16)


def converted(layer):
    return cg.torch.Linear.from_linear(layer, tokens=8, tune=False)


def test_a_layer_that_does_more_than_its_product_is_refused():
    class Doubling(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    patched, after, before = linear(), linear(), linear()
    patched.forward = abs
    after.register_forward_hook(lambda layer, inputs, output: 2 * output)
    before.register_forward_pre_hook(lambda layer, inputs: 2 * inputs[0])
    for layer, cause in (
        (linear(Doubling), "own forward"),
        (patched, "own forward"),
        (after, "hooks"),
        (before, "hooks"),
    ):
        with pytest.raises(ValueError, match=f"^linear: .*{cause}"):
            converted(layer)
    assert converted(linear(torch.nn.modules.linear.NonDynamicallyQuantizableLinear)).out_features == 64


def test_a_gated_layer_has_half_the_outputs_and_must_use_both_halves_of_its_bias():
    def gated(layer, epilogue=None):
        return cg.torch.Linear.from_linear(layer, epilogue, tokens=8, gated=True, tune=False)

    biased = torch.nn.Linear(64, 80, dtype=torch.float16)
    layer = gated(biased)
    assert (layer.out_features, layer.epilogue) == (40, "silu(gate + gate_bias) * (up + up_bias)")
    assert layer.weight is biased.weight and layer.bias is biased.bias
    with pytest.raises(ValueError, match=r"^epilogue: leaves out the layer's up_bias"):
        gated(biased, "relu(gate + gate_bias) * up")
    with pytest.raises(ValueError, match=r"^gated: the layer's 7 outputs"):
        gated(torch.nn.Linear(64, 7))


def test_a_tied_head_stays_tied_through_casts_and_pickles():
    embedding, head = torch.nn.Embedding(64, 64, dtype=torch.float16), linear()
    head.weight = embedding.weight
    model, file = torch.nn.Sequential(embedding, converted(head)).to(torch.bfloat16), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    for each in (model, torch.load(file, weights_only=False)):
        assert each[1].weight is each[0].weight and len(list(each.parameters())) == 1
        assert torch.equal(each[1].weight, embedding.weight) and each[1].weight.dtype == torch.bfloat16
