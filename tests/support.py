"""Helpers that tests of every kind use."""

import dataclasses
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import cutlass_gen as cg
from cutlass_gen.core.target import HOPPER, parse_arch
from cutlass_gen.ops import FAMILIES
from cutlass_gen.ops.candidates import backends
from cutlass_gen.toolchain.discovery import cutlass_include, find_nvcc

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests/fixtures"
MMA_ARCH = "sm_120"  # It has all that the kernels on mma.sync can use, and the least shared memory.
# The most for one block, from the CUDA programming guide.
SHARED_KILOBYTES = {"sm_75": 64, "sm_80": 163, "sm_86": 99, "sm_87": 163, "sm_89": 99, "sm_90a": 227}
SHARED_KILOBYTES |= {"sm_100a": 227, "sm_103a": 227, "sm_110a": 227, "sm_120": 99, "sm_121": 99}
WITHOUT_WGMMA = [name for name in SHARED_KILOBYTES if name not in ("sm_75", "sm_90a")]
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def run_python(*arguments, env=None, launcher=(), cwd=None):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return subprocess.run(
        [*launcher, sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": path} | (env or {}),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=900,
    )


def run_cli(*arguments, **options):
    return run_python(ROOT / "cli.py", *arguments, **options)


def nvcc_command(source):
    """How a user would compile it, but for the files."""
    return [find_nvcc().path, *source.flags, *(f"-I{folder}" for folder in source.include_dirs)]


def all_examples():
    ops = [op for family in FAMILIES.values() for op in family.examples()]
    return [dataclasses.replace(op, name=f"example{index}") for index, op in enumerate(ops)]


def first_of_each_kernel(op, arch="sm_90a"):
    """The best guess of each quickly compiled form that takes the operation, split along k where the form can be.

    Transposed tiles count as a form, since they have an epilogue of their own.
    """
    firsts = {}
    for config in sorted(cg.candidates(op, arch), key=lambda config: config.get("splits") == 1):
        if config.backend != "collective":
            firsts.setdefault("transposed" if config.get("transposed") else config.form, config)
    return firsts


def on_every_kernel(ops, arch="sm_90a"):
    """Each operation once for each form that takes it, as a map from renamed operation to configuration."""
    return {
        dataclasses.replace(op, name=f"{op.name}_{form}"): config
        for op in ops
        for form, config in first_of_each_kernel(op, arch).items()
    }


def on_mma(ops):
    """The same for the kernels that Hopper does not use."""
    runnable = (op for op in ops if backends(op, parse_arch(MMA_ARCH)))
    return {op: config for op, config in on_every_kernel(runnable, MMA_ARCH).items() if config.form == "mma"}


def on_hopper_and_mma(ops):
    return on_every_kernel(ops := list(ops)) | on_mma(ops)


def on_collective(ops):
    """Those that it takes, all on one tile, so that those of one type and epilogue share a compile."""
    configs = {}
    for op in (op for op in ops if "collective" in backends(op, HOPPER)):
        shared = [c for c in cg.candidates(op, "sm_90a", "collective") if c.stream_k and c.tile_n == 64]
        configs[dataclasses.replace(op, name=f"{op.name}_collective")] = max(shared, key=lambda config: config.splits)
    return configs


def kernels_of(case, ops):
    """The names that `on_every_kernel` and `on_collective` gave to one case."""
    return [op.name for op in ops if op.name.startswith(f"{case}_")]


def build_each(configs, name, arch="sm_90a"):
    return cg.build(list(configs), arch, config={op.name: config for op, config in configs.items()}, name=name)


def cubins_of(source):
    """The kernels that a build of it compiles."""
    return {cubin for file in source._sources.values() for cubin in file.unit.cubins}


def own_files(names):
    """Without the shared headers."""
    return sorted(name for name in (Path(name).name for name in names) if not name.startswith("cutlass_gen_"))


def exported_symbols(library):
    listing = subprocess.check_output(["nm", "--dynamic", "--defined-only", library], text=True)
    return {line.split()[-1] for line in listing.splitlines()}


def compile_c_example(folder):
    """Builds examples/main.c against the module `ffn` in `folder`."""
    nvcc = find_nvcc()
    program = folder / "main"
    libraries = [f"-L{path}" for path in (folder, *nvcc.library_folders)]
    command = ["gcc", "-std=c99", "-Wall", "-Werror", ROOT / "examples/main.c", f"-I{folder}", "-isystem"]
    command += [nvcc.root / "include", *libraries, "-lffn", "-lcudart_static", "-lstdc++", "-ldl", "-lrt", "-pthread"]
    subprocess.run([*command, "-Wl,-rpath,$ORIGIN", "-o", program], check=True)
    return program


def build_deployment_example(folder, from_source):
    """Builds examples/deploy with CMake, from a module that has been moved since it was built."""
    if not shutil.which("cmake"):
        pytest.skip("needs cmake")
    cg.build(cg.read_workload(ROOT / "examples/deploy/model.toml"), "sm_90a", tune=False, name="model").save(
        folder / "out"
    )
    module, nvcc = (folder / "out").rename(folder / "moved model"), find_nvcc()
    settings = {"MODEL_DIR": module, "CUDA_HOME": nvcc.root, "CMAKE_C_FLAGS": "-Wall -Werror"}
    if from_source:
        (module / "libmodel.so").unlink()
        settings |= {"model_FROM_SOURCE": "ON", "CUTLASS_DIR": cutlass_include().parent}
        settings |= {"CMAKE_CUDA_COMPILER": nvcc.path, "CMAKE_CUDA_FLAGS": f"-L{nvcc.library_folders[0]}"}
    options = (f"-D{name}={value}" for name, value in settings.items())
    subprocess.run(["cmake", "-S", ROOT / "examples/deploy", "-B", folder / "build", *options], check=True)
    subprocess.run(["cmake", "--build", folder / "build", "--parallel", "4"], check=True)
    return folder / "build/deploy"


C_EXAMPLE_OPERATION = ("gemm", "name=ffn", "m=128", "n=256", "k=64", "out_dtype=float32", "epilogue=bias_relu")
_CONV = cg.Conv2d(batch=8, height=28, width=28, in_channels=128, out_channels=128, kernel=3, padding=1, name="conv")
TYPICAL = [
    cg.Gemm(m=1820, n=768, k=768, epilogue="bias_gelu", name="large"),
    cg.Gemm(m=5, n=768, k=4096, name="few_rows"),
    cg.Attention(batch=2, seq_q=700, heads=4, head_dim=128, causal=True, name="prefill"),
    cg.Attention(batch=2, seq_q=1, seq_kv=3000, heads=8, kv_heads=2, head_dim=128, name="decode"),
    _CONV,
    dataclasses.replace(_CONV, in_channels=3, name="stem"),
    dataclasses.replace(_CONV, groups=128, name="depthwise"),
]
