"""Says what this machine has, what it lacks, and what to do about that."""

import tempfile
from collections.abc import Callable

import click
import numpy as np

from cutlass_gen import api
from cutlass_gen.cli.tables import print_table
from cutlass_gen.core.errors import DeviceError, Error
from cutlass_gen.core.storage import cache_root, empty_cache, writing_to
from cutlass_gen.core.target import HOPPER, arch_of
from cutlass_gen.ops.gemm.description import Gemm
from cutlass_gen.runtime import driver
from cutlass_gen.runtime.module import Kernel
from cutlass_gen.toolchain import capacity
from cutlass_gen.toolchain.discovery import cutlass_include, find_host_compiler, find_nvcc


def _nvcc() -> str:
    nvcc = find_nvcc()
    return f"{nvcc.version} at {nvcc.path}"


def _cache() -> str:
    with writing_to(cache_root()), tempfile.TemporaryFile(dir=cache_root()):
        return str(cache_root())


def _gpu() -> str:
    gpu = driver.current_gpu()
    return f"{gpu.model} ({arch_of(gpu).name}), {gpu.multiprocessors} multiprocessors"


def _driver() -> str:
    gpu = driver.current_gpu()
    gpu.check_driver("nvcc", find_nvcc().major)
    gpu.check_driver("cuda-python", driver.bindings_major())
    return "for CUDA {}.{}".format(*gpu.driver_version)


class _SmallKernel:
    _OP = Gemm(m=64, n=64, k=64, epilogue="bias_relu", name="check")
    _kernel: Kernel

    def build(self) -> str:
        arch = ((gpu := driver.gpu_if_present()) and gpu.arch) or HOPPER
        # A cached binary would show only that the compilers once worked.
        with empty_cache():
            self._kernel = api.build(self._OP, arch.name, config=api.candidates(self._OP, arch.name)[0])
        return f"built a small GEMM for {arch.name}"

    def run(self) -> str:
        # Sums of small whole numbers are exact.
        random = np.random.default_rng(0)
        inputs = {t.name: random.integers(-3, 4, t.shape).astype(t.dtype.numpy) for t in self._OP.inputs}
        if not np.array_equal(self._kernel(**inputs), self._OP.reference(**inputs)):
            raise DeviceError("it gave wrong results")
        return "its results are right"


@click.command()
def doctor() -> None:
    """Check the tools, build a small kernel and, with a GPU, run it. Fails if any of that does; a GPU is optional."""
    rows: dict[str, tuple[str, str]] = {}

    def passes(part: str, check: Callable[[], object], otherwise: str = "missing") -> bool:
        try:
            rows[part] = "ok", str(check())
        except Error as error:
            rows[part] = otherwise, str(error)
        return rows[part][0] == "ok"

    tools = {"nvcc": _nvcc, "host compiler": find_host_compiler, "CUTLASS": cutlass_include, "cache": _cache}
    passes("capacity", lambda: f"{capacity.usable_cores()} cores, {capacity.usable_memory() / 2**30:.0f} GB free")
    found, kernel = [passes(part, check) for part, check in tools.items()], _SmallKernel()
    can_build, has_gpu = all(found) and passes("compiling", kernel.build, "failed"), passes("GPU", _gpu)
    can_run = can_build and has_gpu and passes("driver", _driver, "too old") and passes("running", kernel.run, "failed")
    print_table(("part", "state", "detail"), ((part, *row) for part, row in rows.items()))
    if not can_build or (has_gpu and not can_run):
        raise Error(f"kernels cannot be {'run' if can_build else 'built'} until every part above is ok")
    ready_to = "generate, profile and build" if can_run else "generate and build; profiling needs a GPU"
    click.echo(f"Ready to {ready_to}.")
