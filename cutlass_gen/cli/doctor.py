"""Says what this machine has, what it lacks, and what to do about that."""

import tempfile
from collections.abc import Callable

import click

from cutlass_gen.cli.tables import print_table
from cutlass_gen.errors import DeviceError, Error
from cutlass_gen.runtime import driver
from cutlass_gen.storage import cache_root, writing_to
from cutlass_gen.target import arch_of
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
    return f"{gpu.model} ({arch_of(gpu).name}), driver for CUDA {driver.driver_version()}"


_CHECKS: dict[str, Callable[[], object]] = {
    "nvcc": _nvcc,
    "host compiler": find_host_compiler,
    "CUTLASS": cutlass_include,
    "cache": _cache,
    "capacity": lambda: f"{capacity.usable_cores()} cores, {capacity.usable_memory() / 2**30:.0f} GB free",
    "GPU": _gpu,
}


@click.command()
def doctor() -> None:
    """Check the tools and the GPU. Fails if kernels cannot be built; a GPU is optional."""
    rows, problems = [], []
    for name, check in _CHECKS.items():
        try:
            rows.append((name, "ok", str(check())))
        except Error as error:
            rows.append((name, "missing", str(error)))
            problems.append(error)
    print_table(("part", "state", "detail"), rows)
    if not all(isinstance(problem, DeviceError) for problem in problems):
        raise Error("kernels cannot be built until the parts marked as missing are there")
    click.echo(
        "Ready to generate and build; profiling needs a GPU." if problems else "Ready to generate, profile and build."
    )
