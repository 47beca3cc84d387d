"""Compiles the families' awkward examples for sm_75, sm_90a and mma.sync, and one GEMM for other architectures.

Only some `classic` and `collective` kernels are compiled here. The GPU tests run every example on every kernel.
"""

import dataclasses
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import cutlass_gen as cg
from cutlass_gen.codegen.probes import checker_probe
from cutlass_gen.codegen.rendering import TEMPLATES
from cutlass_gen.core.target import HOPPER, parse_arch
from cutlass_gen.expression.functions import CALLABLE_NAMES, FUNCTIONS
from cutlass_gen.ops.candidates import backends
from cutlass_gen.toolchain.capacity import parallel_jobs
from cutlass_gen.toolchain.compiler import Compiler
from cutlass_gen.toolchain.discovery import find_nvcc, find_toolchain
from tests.support import (
    MMA_ARCH,
    all_examples,
    build_each,
    exported_symbols,
    nvcc_command,
    on_collective,
    on_every_kernel,
    on_mma,
    run_python,
)

CALLS = (f"{name}({', '.join(['acc'] * FUNCTIONS[name].arity)})" for name in CALLABLE_NAMES)
EVERY_FUNCTION = cg.Gemm(m=512, n=512, k=512, epilogue=" + ".join(CALLS), name="every_function")


def with_few_classics(configs):
    """`classic` is slow to compile, so one example of each kind and type stays."""
    classics = {(op.kind, op.dtype): op for op, own in configs.items() if own.backend == "classic"}.values()
    return {op: own for op, own in configs.items() if own.backend != "classic" or op in classics}


def configs_for(arch):
    examples = [op for op in all_examples() if backends(op, parse_arch(arch))]
    if arch == MMA_ARCH:
        return on_mma([*examples, EVERY_FUNCTION])
    if arch in ("sm_90a", "sm_75"):
        return with_few_classics(on_every_kernel([*examples, EVERY_FUNCTION], arch))
    return on_every_kernel([EVERY_FUNCTION], arch)  # They share its sources, apart from which tiles fit.


@pytest.mark.parametrize("arch", ["sm_90a", "sm_75", "sm_80", "sm_86", "sm_89", "sm_100a", MMA_ARCH])
def test_libraries_export_their_functions_and_nothing_else(arch, tmp_path):
    module = build_each(configs_for(arch), "examples", arch)
    module.save(tmp_path)
    own = {f"{name}{suffix}" for name in module for suffix in ("", "_workspace_size")}
    shared = {"examples_module_workspace_size", "examples_status_string"}
    assert exported_symbols(tmp_path / "libexamples.so") == own | shared


def test_collective_kernels_compile_beside_others():
    """Each takes a minute, so these two stand for all. Nothing in its headers may break a kernel that follows."""
    every_operand = max((op for op in all_examples() if op.family == "gemm"), key=lambda op: len(op.tensors))
    float8 = next(op for op in all_examples() if op.dtype == "float8_e4m3")
    hopper = on_collective([every_operand]) | on_every_kernel([float8])
    sources = [
        cg.emit(list(hopper), "sm_90a", config={op.name: config for op, config in hopper.items()}),
        cg.emit(float8, "sm_100a", "collective"),
    ]

    def compile_cleanly(source):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "all.cu").write_text(source.code)
            done = subprocess.run([*nvcc_command(source), "-c", "all.cu"], cwd=folder, capture_output=True, text=True)
        assert "CollectiveBuilder" in source.code
        assert (done.returncode, done.stderr) == (0, "")

    with ThreadPoolExecutor(parallel_jobs(None, 4 * 2**30)) as pool:
        list(pool.map(compile_cleanly, sources))


def test_checkers_compile():
    probes = [checker_probe(op) for op in (*all_examples(), EVERY_FUNCTION)]
    with Compiler(find_toolchain(), HOPPER) as compiler:
        libraries = compiler.probes([dataclasses.replace(probe.unit, together=len(probes)) for probe in probes])
        for probe, library in zip(probes, libraries, strict=True):
            assert f"bound_{probe.scope}" in exported_symbols(library.result().path)


@pytest.mark.parametrize("backend", ["direct", "classic"])
def test_emitted_source_compiles_by_itself_cleanly_within_a_gigabyte(backend, tmp_path):
    source = cg.emit(cg.Gemm(m=4096, n=3072, k=768, epilogue="bias_gelu"), "sm_90a", backend)
    (tmp_path / "gemm.cu").write_text(source.code)
    command = [*nvcc_command(source), "-c", "gemm.cu"]
    script = """if True:
        import resource, subprocess, sys
        subprocess.run(sys.argv[1:], check=True)
        print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
    """
    done = run_python("-c", script, *command, "-Xptxas=--warn-on-spills", cwd=tmp_path)
    assert done.stderr == ""
    assert int(done.stdout) < 1e9


def test_sources_with_different_names_link_together(tmp_path):
    op = cg.Gemm(m=64, n=64, k=64)
    for name in ("left", "right"):
        source = cg.emit(dataclasses.replace(op, name=name), "sm_90a")
        source.write(tmp_path)
    folders = (f"-L{folder}" for folder in find_nvcc().library_folders)
    command = [*nvcc_command(source), *folders, "-shared", "-Xcompiler=-fPIC", "left.cu", "right.cu", "-o", "both.so"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert {"left", "right"} <= exported_symbols(tmp_path / "both.so")


def test_any_kernels_can_share_a_file(tmp_path):
    """Bundles and `source.code` put them together, so no two headers may define one name."""
    source = cg.emit(cg.Gemm(m=64, n=64, k=64), "sm_90a")
    names = (
        path.name for path in sorted((TEMPLATES / "include").iterdir()) if not re.search("cpu|collective", path.name)
    )
    (tmp_path / "all.cu").write_text("".join(f'#include "{name}"\n' for name in names))
    subprocess.run([*nvcc_command(source), f"-I{TEMPLATES / 'include'}", "-ptx", "all.cu"], cwd=tmp_path, check=True)
    assert ".target sm_90a" in (tmp_path / "all.ptx").read_text()
