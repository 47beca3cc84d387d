"""Programs written against the first release, and what it stored, still work. tests/gpu has the rest."""

import json
import platform
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import cutlass_gen as cg
from tests.pretend.session import Session
from tests.released import interface, program_1
from tests.support import FIXTURES, NO_GPU, run_cli

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "interface_1.json").read_text())


def test_every_call_and_option_is_still_accepted():
    pytest.importorskip("torch")
    today = interface.describe()
    for name, old in RELEASED["python"].items():
        new = today["python"][name]
        by_position = [[p for p in own if p[1] != "KEYWORD_ONLY"] for own in (old, new)]
        assert by_position[1][: len(by_position[0])] == by_position[0], name
        assert [p for p in old if p not in new] == [], name
        assert [p for p in new if p not in old and p[2] is None and not p[1].startswith("VAR")] == [], name
    for command, options in RELEASED["commands"].items():
        assert options.items() <= today["commands"][command].items(), command


def test_the_graph_program(tmp_path):
    program_1.run_graph("cpu", tmp_path)


def test_the_module_program(tmp_path):
    assert len(program_1.build_module(tmp_path)) == 5


def test_c_signatures_keep_their_types_and_their_order(tmp_path):
    program_1.emit_sources(tmp_path)
    subprocess.run(
        ["gcc", "-std=c11", "-Werror", "-fsyntax-only", f"-I{tmp_path}", HERE / "signatures_1.c"], check=True
    )
    headers = " ".join("".join(path.read_text() for path in tmp_path.glob("*.h")).split()).replace("( ", "(")
    declarations = re.findall(r"^(int \w+\(.*)TAIL", (HERE / "signatures_1.c").read_text(), re.MULTILINE)
    assert len(declarations) == 7 and [own for own in declarations if own not in headers] == []


def test_the_shell_script(tmp_path):
    session, op = Session(tmp_path), ("gemm", "m=256", "n=256", "k=256")
    searching = ("--effort", "first", "--backend", "direct", "--jobs", "2", "--budget", "60", "--devices", "0")
    result = session.profile(*op, *searching)["gemm"]
    assert {"op", "gpu", "config", "microseconds", "tflops", "trials", "effort", "complete", "cached"} <= result.keys()
    choosing = ("--arch", "sm_90a", "--backend", "direct", "--gpu", result["gpu"], "--require-tuned", "--name", "mine")
    for words in (
        ("cache", "export", tmp_path / "winners.json"),
        ("cache", "list"),
        ("generate", *op, *choosing, "--output", tmp_path / "sources"),
        ("build", *op, *choosing, "--no-tune", "--jobs", "2", "-o", tmp_path / "out"),
        ("cache", "import", tmp_path / "winners.json"),
    ):
        assert (done := session.run(*words)).returncode == 0, done.stderr
    assert cg.load(tmp_path / "out")["gemm"].config == result["config"]
    listed = run_cli("candidates", *op, "--arch", "80", "--backend", "classic", "--limit", "2", "--json", env=NO_GPU)
    assert len(json.loads(listed.stdout)["gemm"]) == 2


def unpack_built_folders(folder):
    if platform.machine() != "x86_64":
        pytest.skip("the stored libraries are for x86_64")
    shutil.unpack_archive(FIXTURES / "built_folders_1.tar.xz", folder, filter="data")


def test_folders_that_the_release_built_open_run_and_can_be_built_over(tmp_path):
    unpack_built_folders(tmp_path)
    module = cg.load(tmp_path / "operations")
    assert [kernel.op for kernel in module.values()] == program_1.OPERATIONS
    copies = module.save(tmp_path / "copy")
    assert {path.name for path in copies} == {path.name for path in (tmp_path / "operations").iterdir()}
    x, w = program_1.normal(3, 8), program_1.normal(8, 8)
    found = cg.load(tmp_path / "graph")["everything"](x, w, np.array([0]))
    np.testing.assert_allclose(found["product"], x @ w + x @ w.T, atol=1e-5)
    program_1.run_graph("cpu", tmp_path / "graph")
