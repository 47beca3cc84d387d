"""The file of weights, from Python, C and the command line."""

import ctypes
import json
import shutil
import tarfile

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import cutlass_gen as cg
from cutlass_gen import graph as G
from cutlass_gen.core.errors import InputError
from tests import graphs
from tests.graph_cases import assert_close, normal, wide
from tests.support import FIXTURES, run_cli, run_python
from tests.weight_cases import WIDTH, assert_computes_block, block, block_graph, block_weights, with_weights


@pytest.fixture
def folder(tmp_path):
    cg.build(block_graph(block_weights()), "cpu").save(tmp_path / "built")
    return tmp_path / "built"


def file_of_another_model(tmp_path):
    """Its tensors have the same names and shapes."""
    graph = with_weights(lambda xp, x, w: xp.tanh(block(xp, x, w)), block_weights(), x=((9, WIDTH), "float16"))
    cg.emit(graph, "cpu").write(tmp_path / "other")
    return (tmp_path / "other/model.safetensors").read_bytes()


def test_the_library_of_the_format_reads_the_file(folder):
    weights, stored = block_weights(), load_file(folder / "model.safetensors")
    stacked = np.concatenate([weights[f"{name}.weight"] for name in "qkv"])
    assert any(np.array_equal(own, stacked) for own in stored.values())
    assert sum(own.nbytes for own in stored.values()) < 1.02 * sum(own.nbytes for own in weights.values())


def test_c_takes_one_pointer_to_the_data_and_checks_the_file(folder, tmp_path):
    library, file = ctypes.CDLL(str(folder / "libmodel.so")), (folder / "model.safetensors").read_bytes()
    size = ctypes.c_size_t
    library.model_weights_size.restype = library.model_workspace_size.restype = size
    data = np.frombuffer(file[8 + int.from_bytes(file[:8], "little") :], np.uint8).copy()
    assert library.model_weights_size() == data.size
    files = (file, file[:-1], file + b"0", b"", file_of_another_model(tmp_path), file.replace(b"origin", b"Origin"))
    assert [library.model_check_weights(own, size(len(own))) for own in files] == [0, 8, 8, 8, 8, 8]

    x, out, spare = normal(9, WIDTH, dtype="float16"), np.zeros((9, 7), np.float16), np.zeros(2**16, np.uint8)

    def call(weights):
        pointers = map(ctypes.c_void_p, (weights, x.ctypes.data, out.ctypes.data))
        workspace = ctypes.c_void_p(spare.ctypes.data // 256 * 256 + 256)
        return library.model(*pointers, ctypes.c_int64(9), workspace, size(library.model_workspace_size()))

    assert [call(None), call(data.ctypes.data + 2), call(data.ctypes.data)] == [1, 2, 0]
    assert_close(out, block(graphs.NUMPY, x.astype(float), wide(block_weights())))
    assert cg.emit(block_graph(block_weights()), "cpu").arguments[:3] == ["weights", "x", "out"]


@pytest.mark.parametrize("fault", ["is truncated", "is too long", "belongs to another build", "is missing"])
def test_a_wrong_file_is_refused(folder, tmp_path, fault):
    whole = (path := folder / "model.safetensors").read_bytes()
    wrong = {"is truncated": [whole[:-1], whole[:20], b""], "is too long": [whole * 2], "is missing": [None]}
    for contents in wrong.get(fault) or [file_of_another_model(tmp_path)]:
        path.unlink() if contents is None else path.write_bytes(contents)
        with pytest.raises(InputError, match=f"model.safetensors.* {fault}"):
            cg.load(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"up": None, "gain": None}, "checkpoint: lacks up, gain$"),
        ({"layer9.up": np.zeros(1)}, "checkpoint: has layer9.up, which the model does not"),
        ({"down": np.zeros((7, 40))}, r"down: expected float16 \[40, 7\], got float32 \[7, 40\]"),
        ({"gain": np.full(7, 1e5)}, "gain: has values that are too large for float16"),
        ({"gain": np.zeros(7, np.int32)}, "gain: expected float16"),
        ({"gain": [0.0] * 7}, "gain: expected a NumPy array or a PyTorch tensor, got list"),
    ],
)
def test_a_wrong_checkpoint_changes_nothing(folder, change, message):
    model = cg.load(folder)["model"]
    with pytest.raises(InputError, match=message):
        model.load_weights({name: own for name, own in (block_weights(1) | change).items() if own is not None})
    assert_computes_block(model, block_weights())


def test_the_command_takes_a_checkpoint_in_several_files(folder, tmp_path):
    weights, shards = list(block_weights(2).items()), [tmp_path / f"{name}.safetensors" for name in "ab"]
    save_file(dict(weights[:4]), shards[0])
    save_file(dict(weights[4:], head=np.zeros(2)), shards[1])
    assert "has head, which" in run_cli("weights", folder, *shards).stderr
    assert "model.h: cannot be read as a safetensors file" in run_cli("weights", folder, folder / "model.h").stderr
    assert run_cli("weights", folder, *shards, "--ignore-unknown").returncode == 0
    assert_computes_block(cg.load(folder)["model"], dict(weights))


def test_a_checkpoint_in_the_folder_is_never_replaced(tmp_path):
    save_file(block_weights(), tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"model\.safetensors exists and was not generated"):
        cg.build(block_graph(block_weights()), "cpu").save(tmp_path)
    assert [own.name for own in tmp_path.iterdir()] == ["model.safetensors"]


def test_any_name_stays_out_of_the_source():
    names = ['a.0.b */ #error "x" /*', "0", "größe", "int", "x y"]
    weights = {name: normal(4, seed=seed) for seed, name in enumerate(names)}
    graph = with_weights(lambda xp, x, w: sum(xp.sum(x * own) * x for own in w.values()), weights, x=normal(4))
    assert "#error" not in cg.emit(graph, "cpu").code
    assert_close(
        cg.build(graph, "cpu")(normal(4))["out"], sum((normal(4) * w).sum() * normal(4) for w in weights.values())
    )


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda g: g.weight("x", np.zeros(2)), "name: 'x' is already a tensor"),
        (lambda g: g.weight("a\nb", np.zeros(2)), "name: a weight needs"),
        (lambda g: g.weight("w", np.zeros(2, complex)), "w: a graph has no type complex128"),
        (lambda g: (g.weight("w", np.zeros(2)), g.input("weights", 2)), "name: 'weights' is already a parameter"),
        (lambda g: (g.input("weights", 2), g.weight("w", np.zeros(2))), "w: a model's weights are the parameter"),
        (lambda g: g.update(w := g.weight("w", np.zeros(2)), w + 1), "update: .* writable=True"),
    ],
)
def test_bad_declarations_are_named(declare, message):
    (g := G.Graph()).input("x", 2)
    with pytest.raises(InputError, match=message):
        declare(g)


@pytest.mark.parametrize("seed", range(12))
def test_what_numpy_folds_is_what_kernels_compute(seed):
    drawn, sizes = graphs.RandomGraph(seed), {"m": 5, "n": 3}
    arrays = drawn.draw(sizes)
    g = G.Graph()
    weights, values = {name: g.weight(name, array) for name, array in arrays.items()}, []
    for recipe in drawn.recipes:
        values.append(recipe(G, values, weights, lambda size: graphs.evaluate(size, sizes)))
    for place in set(drawn.results.values()):
        g.output(f"y{place}", values[place])
    expected = drawn.expected(arrays, sizes)
    for name, found in cg.build(g, "cpu")().items():
        assert_close(found, expected[int(name[1:])], 2e-4)


def test_a_build_does_not_hold_the_weights_twice(tmp_path):
    program = """
import re, sys, numpy as np, cutlass_gen as cg
def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
g, start = cg.graph.Graph(), peak()
x = g.input("x", (1, 2048))
for layer in range(32):
    gate, up = (x @ g.weight(f"{name}{layer}", np.ones((2048, 2048), np.float16)).T for name in ("gate", "up"))
    x = cg.graph.silu(gate) * up
g.output("y", x)
cg.build(g, "cpu").save(sys.argv[1])
print((peak() - start) / (64 * 2 * 2048**2))
"""
    assert 1 < float(run_python("-c", program, tmp_path).stdout) < 1.4
    shutil.rmtree(tmp_path)


def test_the_second_format_of_a_built_folder_opens(tmp_path):
    with tarfile.open(FIXTURES / "built_folder_2.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    assert json.loads((tmp_path / "manifest.json").read_text())["format"] == 2
    assert_computes_block(model := cg.load(tmp_path)["model"], block_weights())
    model.load_weights(block_weights(1))
    assert_computes_block(model, block_weights(1))
