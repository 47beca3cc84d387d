"""Every name that the generated sources' headers take is refused in Python, or gains a suffix in C."""

import re
import subprocess

import numpy as np
import pytest

import cutlass_gen as cg
from cutlass_gen import graph as G
from cutlass_gen.codegen.rendering import TEMPLATES
from cutlass_gen.core.errors import InputError
from cutlass_gen.core.names import parameter_name, symbol_name
from cutlass_gen.core.target import HOPPER
from cutlass_gen.toolchain.discovery import compile_flags, cutlass_include, find_nvcc
from tests.support import exported_symbols


def accepted(check, names):
    def passes(name):
        try:
            return check("name", name)
        except InputError:
            return False

    return sorted(filter(passes, set(names)))


@pytest.fixture(scope="module")
def headers():
    lines = (line for path in sorted(TEMPLATES.rglob("*.*")) for line in path.read_text().splitlines())
    includes = dict.fromkeys(line for line in lines if line.startswith("#include <") and "{" not in line)
    return "\n".join(["#include <cutlass/cutlass.h>", "#include <cute/tensor.hpp>", *includes, ""])


def nvcc(code, folder, *flags):
    (folder / "names.cu").write_text(code)
    command = [find_nvcc().path, *compile_flags(HOPPER), f"-I{cutlass_include()}", *flags, "names.cu"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_no_macro_can_name_a_parameter(headers, tmp_path):
    # One with arguments is replaced only before a bracket, and so only as the name of a function.
    macros = re.findall(r"^#define (\w+)(\(?)", nvcc(headers, tmp_path, "-E", "-Xcompiler=-dM").stdout, re.MULTILINE)
    assert len(macros) > 1000
    assert accepted(parameter_name, (name for name, bracket in macros if not bracket)) == []
    assert accepted(symbol_name, (name for name, _ in macros)) == []


def test_nothing_that_is_declared_can_name_a_function(headers, tmp_path):
    names = accepted(symbol_name, re.findall(r"\b[A-Za-z]\w*", nvcc(headers, tmp_path, "-E").stdout))
    assert len(names) > 10_000
    # Unlike a function, an enumerator cannot overload what has its name.
    code = headers + '#line 1 "mine"\n' + "".join(f"enum {{ {name} }};\n" for name in names)
    done = nvcc(code, tmp_path, "--cuda", "-Xcudafe=--error_limit=100000")
    assert [names[int(line) - 1] for line in re.findall(r"^mine\((\d+)\): error", done.stderr, re.MULTILINE)] == []
    assert done.returncode == 0, done.stderr[-2000:]


def test_names_that_glibc_or_cuda_use_work_and_are_exported_with_a_suffix(tmp_path):
    names = ["norm", "index", "y1", "select", "half"]
    module = cg.build([cg.Gemm(m=64, n=64, k=64, name=name) for name in names], "sm_90a", tune=False, name="plain")
    module.save(tmp_path)
    assert list(cg.load(tmp_path)) == names
    symbols = exported_symbols(tmp_path / "libplain.so")
    assert {f"{name}_op" for name in names} <= symbols and not symbols & set(names)
    (tmp_path / "user.c").write_text('#include <math.h>\n#include <strings.h>\n#include "plain.h"\n')
    subprocess.run(["gcc", "-Werror", "-fsyntax-only", "user.c"], cwd=tmp_path, check=True)

    g = G.Graph("norm")
    g.output("y1", g.input("index", (2,), "float32") + 1)
    assert cg.build(g, "cpu")(index=np.float32([1, 2]))["y1"].tolist() == [2, 3]
    with pytest.raises(ValueError, match="call: function: 'index' is already a name"):
        G.call("index", [], [((2,), "float32")])
