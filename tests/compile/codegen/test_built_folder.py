"""What `build` writes, used as far as that goes without a GPU."""

import ctypes
import json
import re
import shutil
import subprocess

import numpy as np
import pytest

import cutlass_gen as cg
from tests.support import C_EXAMPLE_OPERATION, FIXTURES, NO_GPU, ROOT, compile_c_example, own_files, run_cli, run_python

NULL_POINTER, MISALIGNED, OVERLAP, WORKSPACE_TOO_SMALL = range(1, 5)
NO_TOOLS = {"PATH": "", "CUDA_HOME": "", "CUTLASS_GEN_CUTLASS": "/nowhere"}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The command's outcome, and its folder after a move."""
    first = tmp_path_factory.mktemp("built") / "Ausgabe für später"
    done = run_cli("build", *C_EXAMPLE_OPERATION, "-o", first, env=NO_GPU)
    assert done.returncode == 0, done.stderr
    return done, first.rename(first.with_name("moved"))


@pytest.fixture
def folder(built, tmp_path):
    return shutil.copytree(built[1], tmp_path / "out")


def test_build_without_a_gpu_uses_defaults_and_says_so(built):
    done, folder = built
    assert "not tuned" in done.stdout and "No sm_90a GPU is present" in done.stderr
    names = set(own_files(folder.iterdir()))
    assert names == {"ffn.h", "ffn.cu", "libffn.so", "manifest.json", "CMakeLists.txt"}


def test_the_c_example_links(folder):
    done = subprocess.run([compile_c_example(folder)], env=NO_GPU, capture_output=True, text=True)
    assert (done.returncode, done.stderr[:6]) == (1, "CUDA: ")


def test_the_python_example_builds_and_then_asks_for_a_gpu():
    done = run_python(ROOT / "examples/linear.py", env=NO_GPU)
    assert done.stdout.startswith("<Kernel linear: m=1820")
    assert re.search("no NVIDIA driver|no GPU is visible", done.stderr)


def test_a_cmake_project_in_plain_c_needs_no_toolkit(folder, tmp_path):
    if not shutil.which("cmake"):
        pytest.skip("needs cmake")
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.18)\nproject(user C)\nadd_subdirectory(out)\nadd_executable(user user.c)\n"
        "target_link_libraries(user PRIVATE ffn)\ntarget_compile_options(user PRIVATE -std=c99 -pedantic -Werror)\n"
    )
    (tmp_path / "user.c").write_text(
        '#include <stdio.h>\n#include "ffn.h"\nint main(void) { puts(ffn_status_string(ffn(0, 0, 0, 0, 0, 0, 0))); }\n'
    )
    for arguments in (("-S", ".", "-B", "build"), ("--build", "build")):
        subprocess.run(["cmake", *arguments], cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "build/user"], text=True) == "a tensor pointer is null\n"


def test_load_needs_no_tools_and_no_sources(folder):
    (folder / "ffn.cu").unlink()
    done = run_python(
        "-c", "import sys, cutlass_gen as cg; print(cg.load(sys.argv[1])['ffn'].op.n)", folder, env=NO_TOOLS
    )
    assert done.stdout == "256\n", done.stderr


def test_a_loaded_module_saves_the_same_folder(folder, tmp_path):
    copies = cg.load(folder).save(tmp_path / "copy")
    assert {path.name: path.read_bytes() for path in copies} == {p.name: p.read_bytes() for p in folder.iterdir()}


def test_new_sources_never_land_beside_an_old_library(folder):
    header = (folder / "ffn.h").read_text()
    with pytest.raises(ValueError, match=r"libffn\.so would no longer match"):
        cg.emit(cg.Gemm(m=8, n=8, k=8, name="ffn")).write(folder)
    assert (folder / "ffn.h").read_text() == header


def test_replacing_another_modules_manifest_warns(folder):
    module = cg.load(folder)
    (folder / "ffn.h").rename(folder / "other.h")
    with pytest.warns(UserWarning, match=r"held another module.*manifest\.json"):
        module.save(folder)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("libffn.so", lambda data: data[:-1], "libffn.so is missing or is not the one"),
        ("manifest.json", lambda data: data[:99], "manifest.json: "),
        ("manifest.json", lambda data: data.replace(b'"format": 1', b'"format": 99'), "later version"),
        ("manifest.json", lambda data: data.replace(b'"ffn.h"', b'"../ffn.h"'), "plain names"),
    ],
)
def test_a_damaged_folder_is_refused(folder, file, damage, message):
    (folder / file).write_bytes(damage((folder / file).read_bytes()))
    with pytest.raises(ValueError, match=message):
        cg.load(folder)


def test_wrong_calls_are_refused_before_the_gpu_is_touched(folder):
    module = cg.load(folder)
    a, b, bias = (np.zeros(tensor.shape, tensor.dtype.numpy) for tensor in module["ffn"].op.inputs)
    for inputs, operands, message in (
        ((a, b), {}, "bias: required"),
        ((a, b), {"bais": bias}, "operand: .*Did you mean 'bias'"),
        ((b, a), {"bias": bias}, "a: expected shape"),
        ((a, b), {"bias": bias.astype(np.float16)}, "bias: expected float32"),
    ):
        with pytest.raises(ValueError, match=f"^{message}"):
            module["ffn"](*inputs, **operands)
    with pytest.raises(cg.Error, match="Did you mean 'ffn'"):
        module["fnn"]


class TestFormat1:
    """The stored manifest and header, around a library that is built today from the same descriptions."""

    @pytest.fixture(scope="class")
    @staticmethod
    def folder(tmp_path_factory):
        folder = tmp_path_factory.mktemp("format_1")
        stored = json.loads((FIXTURES / "built_1/manifest.json").read_text())
        (folder / "ops.json").write_text(json.dumps({"ops": [kernel["op"] for kernel in stored["kernels"]]}))
        configs = {kernel["op"]["name"]: kernel["config"] for kernel in stored["kernels"]}
        cg.build(cg.read_workload(folder / "ops.json"), stored["arch"], config=configs, name="model").save(folder)
        stored["library_digest"] = json.loads((folder / "manifest.json").read_text())["library_digest"]
        (folder / "manifest.json").write_text(json.dumps(stored))
        return folder

    def test_the_manifest_opens_whole(self, folder):
        stored = json.loads((folder / "manifest.json").read_text())["kernels"]
        found = [(k.op.to_dict(), k.config, k.workspace_size) for k in cg.load(folder).values()]
        assert found == [(k["op"], k["config"], k["workspace_size"]) for k in stored]

    def test_every_declaration_and_status_still_stands(self, folder):
        def declarations(header):
            found = re.findall(r"^(?:(?:int|size_t|const char\*) [^;]+;|#define \w+ \d+)", header.read_text(), re.M)
            return {" ".join(declaration.split()) for declaration in found}

        stored = declarations(FIXTURES / "built_1/model.h")
        assert len(stored) == 19 and stored <= declarations(folder / "model.h")

    def test_arguments_are_checked_before_any_launch(self, folder):
        library = ctypes.CDLL(str(folder / "libmodel.so"))
        size = library.quantised_workspace_size()
        assert library.model_module_workspace_size() == size > 0
        valid = {name: 2**30 * (1 + index) for index, name in enumerate(("a", "b", "scale", "out", "workspace"))}

        def status(**changes):
            return library.quantised(*map(ctypes.c_void_p, (valid | {"bytes": size, "stream": 0} | changes).values()))

        assert status(b=0) == NULL_POINTER
        assert status(a=valid["a"] + 2) == status(workspace=valid["workspace"] + 128) == MISALIGNED
        assert status(out=valid["a"] + 256) == status(workspace=valid["b"]) == OVERLAP
        assert status(bytes=size - 1) == status(workspace=0) == WORKSPACE_TOO_SMALL
