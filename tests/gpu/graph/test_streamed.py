"""A seeded sweep of products of few rows with weights, and of the steps that they take on."""

import shutil

import numpy as np
import pytest

import cutlass_gen as cg
from tests.gpu.harness import compiling_for_hopper
from tests.streamed_cases import RandomLayers
from tests.support import MMA_ARCH, run_python


@pytest.mark.parametrize("seed", range(20))
def test_random_layers_agree_with_numpy_and_give_the_same_bits(seed):
    torch = pytest.importorskip("torch")
    layers, arch = RandomLayers(seed), {0: MMA_ARCH, 1: "sm_80"}.get(seed % 7, "sm_90a")
    with compiling_for_hopper():
        model = cg.build(layers.graph(), arch, tune=False)
    guarded = torch.empty(model.workspace_size + 512, dtype=torch.uint8, device="cuda")
    for rows in layers.row_counts:
        runs = []
        for _ in range(3):
            guarded.fill_(0xFF)
            torch.cuda.synchronize()
            arrays = layers.draw(rows)
            runs.append(model(**arrays, workspace=guarded[256:-256]) | arrays)
            assert (guarded[:256] & guarded[-256:] == 0xFF).all()
        layers.check(runs[0], rows)
        assert all(run[name].tobytes() == runs[0][name].tobytes() for run in runs for name in run)


def test_memcheck_finds_nothing(tmp_path):
    if not (sanitizer := shutil.which("compute-sanitizer")):
        pytest.skip("needs compute-sanitizer on PATH")
    seeds = (2, 3, 4, 5, 6, 9)
    for seed in seeds:
        cg.build(RandomLayers(seed).graph(), "sm_90a", tune=False).save(tmp_path / str(seed))
    script = f"""if True:
        import sys, cutlass_gen
        from tests.streamed_cases import RandomLayers
        for seed in {seeds}:
            layers, model = RandomLayers(seed), cutlass_gen.load(f"{{sys.argv[1]}}/{{seed}}")["layers"]
            arrays = layers.draw(rows := layers.row_counts[-1])
            layers.check(model(**arrays) | arrays, rows)
    """
    launcher = (sanitizer, "--tool", "memcheck", "--report-api-errors", "no", "--error-exitcode", "9")
    done = run_python("-c", script, tmp_path, launcher=launcher)
    assert done.returncode == 0 and "ERROR SUMMARY: 0 errors" in done.stdout, done.stdout[-3000:] + done.stderr[-3000:]


def test_weights_that_a_kernel_has_just_written_are_seen(tmp_path):
    torch = pytest.importorskip("torch")
    g = cg.graph.Graph("product")
    g.output("y", g.input("x", (1, 4096)) @ g.weight("w", np.zeros((4096, 4096), np.float16)).T)
    model = cg.build(g)
    weights, x = (torch.ones(rows, 4096, dtype=torch.half, device="cuda") for rows in (4096, 1))
    outputs = torch.zeros(50, 4096, dtype=torch.half, device="cuda")
    for value, y in enumerate(outputs):
        weights.fill_(value / 4096)
        assert model._function(weights.data_ptr(), x.data_ptr(), y.data_ptr(), None, 0, None) == 0
    assert [step.kind for step in model.steps] == ["streamed"] and (torch.arange(50).cuda() == outputs.T).all()
