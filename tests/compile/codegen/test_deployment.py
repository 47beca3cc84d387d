"""A C project uses a built folder through its CMake file, with no Python."""

import subprocess

import pytest

import cutlass_gen as cg
from tests.support import NO_GPU, build_deployment_example, exported_symbols


@pytest.mark.parametrize("from_source", [False, True])
def test_the_example_builds(tmp_path, from_source):
    program = build_deployment_example(tmp_path, from_source)
    done = subprocess.run([program], env=NO_GPU, capture_output=True, text=True)
    assert (done.returncode, done.stderr[:6]) == (1, "CUDA: ")
    library = tmp_path / ("build/model" if from_source else "moved model") / "libmodel.so"
    assert {"project", "mix", "attend", "model_module_workspace_size"} <= exported_symbols(library)
    assert not [symbol for symbol in exported_symbols(library) if "cutlass" in symbol or "cute" in symbol]


def test_a_kernel_is_an_operator_whose_result_pytorch_can_predict():
    torch = pytest.importorskip("torch")
    layer = cg.torch.Linear.from_linear(torch.nn.Linear(64, 32, dtype=torch.float16), "bias_gelu", 8, tune=False)
    assert set(layer.state_dict()) == {"weight", "bias"}
    compiled = torch.compile(layer.to("meta"), fullgraph=True, dynamic=True, backend="aot_eager")
    for leading in ((2, 3), (4, 2)):
        assert compiled(torch.empty(*leading, 64, dtype=torch.float16, device="meta")).shape == (*leading, 32)
    with pytest.raises(ValueError, match=r"^a: expected a tensor on a CUDA device"):
        layer.to_empty(device="cpu")(torch.empty(2, 64, dtype=torch.float16))
    with pytest.raises(ValueError, match=r"^epilogue: leaves out the layer's bias"):
        cg.torch.Linear.from_linear(torch.nn.Linear(8, 8), "relu(acc)")
