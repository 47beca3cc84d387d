"""Installs into a new environment, away from the checkout and from any CUDA toolkit. It needs a package index."""

import os
import shutil
import subprocess
import sys
from urllib.parse import quote

import pytest

from tests.support import NO_GPU, ROOT, exported_symbols

NARROW_FLOATS = """if True:
    import ml_dtypes, numpy as np, cutlass_gen as cg
    x, w = np.array([1.5, -2], ml_dtypes.bfloat16), np.array([3, 0.25], ml_dtypes.float8_e4m3fn)
    g = cg.graph.Graph()
    g.output("y", g.input("x", (2,), "bfloat16") * g.weight("w", w).astype("bfloat16"))
    y = cg.build(g, "cpu")(x=x)["y"]
    print(y.dtype, *y.astype(float))
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def wheel(folder):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    return f"{next(folder.glob('*.whl'))}[nvcc]"


def git_url(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    return f"cutlass-gen[nvcc] @ git+file://localhost{quote(str(ROOT))}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_build_works_with_nvcc_only_from_the_extra(source, tmp_path):
    tools, home = tmp_path / "tools", tmp_path / "venv"
    env = {name: value for name, value in os.environ.items() if not name.startswith(("CUDA", "PYTHON", "LD_", "NVCC"))}
    run(sys.executable, "-m", "venv", "--without-pip", home)
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        home / "bin/python",
        "install",
        "--no-compile",
        source(tmp_path),
        env=env,
    )

    tools.mkdir()
    for name in ("gcc", "g++", "as", "ld"):
        (tools / name).symlink_to(shutil.which(name))
    env |= NO_GPU | {"PATH": str(tools), "CUTLASS_GEN_CACHE": str(tmp_path / "cache")}
    command = home / "bin/cutlass-gen"
    assert f"{home}/lib" in next(line for line in run(command, "doctor", env=env).splitlines() if "nvcc" in line)
    run(command, "build", "gemm", "name=ffn", "m=64", "n=64", "k=64", "-o", "out", env=env, cwd=tmp_path)
    assert "ffn" in exported_symbols(tmp_path / "out/libffn.so")
    assert run(home / "bin/python", "-c", NARROW_FLOATS, env=env, cwd=tmp_path) == "bfloat16 4.5 -0.5\n"
    shutil.rmtree(home)  # Half a gigabyte.
