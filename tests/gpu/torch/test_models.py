import pytest

import cutlass_gen as cg
from cutlass_gen.core.errors import InputError
from tests import model_cases
from tests.model_cases import logged, randomised  # noqa: F401

torch = pytest.importorskip("torch")


class TestExported(model_cases.Exported):
    device, dtype, arch = "cuda", torch.float16, "sm_90a"

    def test_a_captured_graph_gets_the_weights_that_are_loaded_later(self):
        first, second = (self.moved(randomised(torch.nn.Linear(16, 8), seed)) for seed in range(2))
        x = self.moved(torch.randn(4, 16))
        model = self.build(torch.export.export(first, (x,)))
        with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(InputError, match="make one before capturing"):
            model(x + 0)
        model(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            found = model(x)["output0"]
        model.load_weights(second.state_dict())
        graph.replay()
        torch.testing.assert_close(found, second(x), rtol=2e-3, atol=2e-3)


class TestCompiled(model_cases.Compiled):
    device, dtype = "cuda", torch.float16

    @pytest.fixture(autouse=True)
    def untuned(self, monkeypatch):
        monkeypatch.setattr(cg.api, "build", lambda *given, build=cg.api.build: build(*given, tune=False))

    def test_a_captured_graph_follows_the_weights(self, logged):  # noqa: F811
        module, compiled = self.compiled(torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.LayerNorm(16)))
        compiled(x := self.moved(torch.randn(4, 16)))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            found = compiled(x)
        module[0].weight.data.neg_()
        graph.replay()
        torch.testing.assert_close(found, module(x), rtol=5e-3, atol=5e-3)
