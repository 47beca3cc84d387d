import re
import shutil
import subprocess

import pytest

import cutlass_gen as cg
from cutlass_gen.toolchain.discovery import find_nvcc
from tests.support import TYPICAL, on_every_kernel


def test_kernels_compile_against_a_later_cutlass_than_the_package(tmp_path, monkeypatch):
    if not shutil.which("micromamba"):
        pytest.skip("needs micromamba, to fetch conda-forge's CUTLASS")
    root = tmp_path / "later"
    subprocess.run(
        ["micromamba", "create", "-qy", "-p", root, "--override-channels", "-c", "conda-forge", "cutlass>=4.3"],
        check=True,
    )
    version = (root / "include/cutlass/version.h").read_text()
    assert tuple(map(int, re.findall(r"#define CUTLASS_M..OR (\d+)", version))) > (4, 2)
    monkeypatch.setenv("CUTLASS_GEN_CUTLASS", str(root))
    for arch in ("sm_90a", "sm_120"):
        # That package has no examples, from which `classic` attention comes.
        found = on_every_kernel(TYPICAL[1:3], arch).items()
        configs = {op: config for op, config in found if (op.family, config.form) != ("attention", "classic")}
        source = cg.emit(list(configs), arch, config={op.name: config for op, config in configs.items()})
        assert source.include_dirs == [str(root / "include")]
        (tmp_path / "all.cu").write_text(source.code)
        command = [find_nvcc().path, *source.flags[:5], f"-I{root}/include", "-ptx", "all.cu"]
        subprocess.run(command, cwd=tmp_path, check=True)
        assert (tmp_path / "all.ptx").read_text().count(".entry ") >= len(configs)
