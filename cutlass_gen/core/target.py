"""GPU architectures."""

import re
from dataclasses import dataclass, field, replace

from cutlass_gen.core.errors import DeviceError, not_one_of


@dataclass(frozen=True)
class Arch:
    """An instruction set, with the rates of a typical card for the cost models."""

    name: str
    shared_memory: int  # The most bytes that one block may have.
    multiprocessors: int = field(compare=False)  # The real card's, where there is one. No source depends on it.
    clocks_per_us: int
    memory_bytes_per_us: float = field(compare=False)  # Likewise. A copy reaches it.
    half_macs_per_clock: int  # Dense 16-bit multiply-adds of one multiprocessor.

    @property
    def capability(self) -> int:
        return int(self.name.removeprefix("sm_").rstrip("a"))

    def blocks_that_fit(self, shared_memory: int) -> int:
        """On one multiprocessor. The driver keeps 1 KB for each block."""
        return (self.shared_memory + 1024) // (shared_memory + 1024)

    @property
    def gencode(self) -> str:
        # Machine code only: without PTX, another architecture refuses the kernel rather than recompiling it.
        return f"-gencode=arch={self.name.replace('sm', 'compute')},code={self.name}"


HOPPER = Arch("sm_90a", 227 * 1024, 132, 1750, 3.0e6, 2048)
BLACKWELL = Arch("sm_100a", 227 * 1024, 148, 1850, 7.0e6, 4096)

ARCHS = (
    Arch("sm_75", 64 * 1024, 40, 1500, 0.3e6, 512),
    Arch("sm_80", 163 * 1024, 108, 1400, 1.7e6, 1024),
    Arch("sm_86", 99 * 1024, 72, 1700, 0.6e6, 512),
    Arch("sm_89", 99 * 1024, 142, 2400, 0.8e6, 512),
    HOPPER,
    BLACKWELL,
)

_OLDEST_DRIVERS = {12: "525", 13: "580"}  # By CUDA's major version.

CPU = Arch("cpu", 0, 1, 3000, 0.01e6, 4)  # Only graphs can be built for it.


def parse_arch(value: object) -> Arch:
    """Reads "sm_90a", "sm90", "9.0" or 90."""
    match = re.fullmatch(r"(?:sm_?)?([0-9]{1,2})\.?([0-9])a?", str(value).strip().lower())
    for arch in ARCHS:
        if match and arch.capability == int(match[1] + match[2]):
            return arch
    raise not_one_of("arch", value, (arch.name for arch in ARCHS))


@dataclass(frozen=True)
class Gpu:
    ordinal: int
    model: str
    capability: int
    l2_bytes: int
    multiprocessors: int
    driver_version: tuple[int, int]  # The newest CUDA that its driver supports.
    memory_bytes_per_us: float = 0  # Where the driver tells.

    @property
    def arch(self) -> Arch | None:
        for arch in ARCHS:
            if arch.capability == self.capability:
                bandwidth = self.memory_bytes_per_us or arch.memory_bytes_per_us
                return replace(arch, multiprocessors=self.multiprocessors, memory_bytes_per_us=bandwidth)
        return None

    def check_driver(self, part: str, cuda_major: int) -> None:
        """A driver runs all of CUDA's minor versions, up to those of its own major one."""
        if self.driver_version[0] < cuda_major:
            own, needed = self.driver_version[0], _OLDEST_DRIVERS.get(cuda_major, f"one for CUDA {cuda_major}")
            raise DeviceError(
                f"the driver of {self.model} supports only CUDA {own}.{self.driver_version[1]}, and {part} is for "
                f"CUDA {cuda_major}: update the driver to {needed} or later, or use the {part} of CUDA {own}"
            )


def arch_of(gpu: Gpu) -> Arch:
    if gpu.arch is None:
        supported = ", ".join(arch.name for arch in ARCHS)
        raise DeviceError(f"{gpu.model} is sm_{gpu.capability}, and there are kernels only for {supported}")
    return gpu.arch
