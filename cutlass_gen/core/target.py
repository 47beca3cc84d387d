"""GPU architectures: what each has, and which GPUs run its code."""

import enum
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from cutlass_gen.core.errors import DeviceError, InputError, not_one_of

OLDEST_NVCC = (12, 8)
LEAST_SHARED_MEMORY = 99 * 1024  # Of any GPU from sm_80 on.


class Feature(enum.Flag):
    """What a kernel may ask of an architecture."""

    CP_ASYNC = enum.auto()
    WIDE_MMA = enum.auto()  # mma.sync takes 32 bytes of k.
    BFLOAT16 = enum.auto()
    TF32 = enum.auto()
    FLOAT8 = enum.auto()
    PDL = enum.auto()
    WGMMA = enum.auto()  # With TMA and clusters.
    TCGEN05 = enum.auto()  # Likewise.
    TCGEN05_INT8 = enum.auto()


@dataclass(frozen=True)
class Arch:
    """An instruction set and its limits, with the rates of a typical card for the cost models."""

    name: str
    features: Feature
    shared_memory: int  # The most bytes that one block may have.
    # These are the real card's, where there is one. No kernel's text depends on them.
    multiprocessors: int = field(compare=False)
    clocks_per_us: int = field(compare=False)
    memory_bytes_per_us: float = field(compare=False)  # A copy reaches it.
    l2_bytes: int = field(compare=False)
    half_macs_per_clock: int = field(compare=False)  # Dense 16-bit multiply-adds of one multiprocessor.
    mma_share: float = field(default=1, compare=False)  # How much of that mma.sync reaches.
    oldest_nvcc: tuple[int, int] = OLDEST_NVCC
    host: int | None = field(default=None, compare=False)  # The capability of a later GPU on which it is being tuned.

    @property
    def capability(self) -> int:
        return int(self.name.removeprefix("sm_").rstrip("a"))

    @property
    def is_portable(self) -> bool:
        """Whether later GPUs can run its code, through PTX."""
        return not self.name.endswith("a")

    @property
    def on_any_later_gpu(self) -> "Arch":
        """With the limits that all GPUs which run its code meet."""
        return replace(self, shared_memory=min(self.shared_memory, LEAST_SHARED_MEMORY)) if self.is_portable else self

    @property
    def first_alike(self) -> "Arch":
        """The earliest for which its kernels compile."""
        return next(row for row in ARCHS if row.has(self.features)) if self.is_portable else self

    def has(self, features: Feature) -> bool:
        return features in self.features

    def runs_on(self, capability: int) -> bool:
        return capability == self.capability or (self.is_portable and capability > self.capability)

    def blocks_that_fit(self, shared_memory: int) -> int:
        """On one multiprocessor. The driver keeps 1 KB for each block."""
        return (self.shared_memory + 1024) // (shared_memory + 1024)

    @property
    def gencodes(self) -> list[str]:
        virtual = self.name.replace("sm", "compute")
        if self.host is None:
            codes = [self.name, virtual] if self.is_portable else [self.name]
        else:  # Given PTX, the driver would compile a search's candidates one at a time.
            first = max(self.capability, self.host // 10 * 10)  # Machine code serves the rest of its generation.
            codes = [f"sm_{first}" if first in _BY_CAPABILITY else virtual]
        return [f"-gencode=arch={virtual},code={code}" for code in codes]


_AMPERE = Feature.CP_ASYNC | Feature.WIDE_MMA | Feature.BFLOAT16 | Feature.TF32
_ADA = _AMPERE | Feature.FLOAT8
_LATER = _ADA | Feature.PDL
_BLACKWELL = _LATER | Feature.TCGEN05 | Feature.TCGEN05_INT8
_KB, _MB = 2**10, 2**20

HOPPER = Arch("sm_90a", _LATER | Feature.WGMMA, 227 * _KB, 132, 1750, 3.0e6, 50 * _MB, 2048, 0.6)
ADA = Arch("sm_89", _ADA, 99 * _KB, 142, 2400, 0.8e6, 96 * _MB, 512)  # L40S

ARCHS = (
    Arch("sm_75", Feature(0), 64 * _KB, 40, 1500, 0.3e6, 4 * _MB, 512),  # T4
    Arch("sm_80", _AMPERE, 163 * _KB, 108, 1400, 1.7e6, 40 * _MB, 1024),  # A100
    Arch("sm_86", _AMPERE, 99 * _KB, 72, 1700, 0.6e6, 6 * _MB, 512),  # A10
    Arch("sm_87", _AMPERE, 163 * _KB, 16, 1300, 0.18e6, 4 * _MB, 1024),  # Orin
    ADA,
    HOPPER,
    Arch("sm_100a", _BLACKWELL, 227 * _KB, 148, 1850, 7.0e6, 126 * _MB, 4096, 0.25),  # B200
    Arch("sm_103a", _LATER | Feature.TCGEN05, 227 * _KB, 148, 1850, 7.0e6, 126 * _MB, 4096, 0.25, (12, 9)),  # B300
    Arch("sm_110a", _BLACKWELL, 227 * _KB, 20, 1575, 0.24e6, 32 * _MB, 4096, 0.25, (13, 0)),  # Thor
    Arch("sm_120", _LATER, 99 * _KB, 188, 2400, 1.6e6, 128 * _MB, 512),  # RTX PRO 6000
    Arch("sm_121", _LATER, 99 * _KB, 48, 2400, 0.24e6, 24 * _MB, 512, 1, (12, 9)),  # GB10
)
_BY_CAPABILITY = {arch.capability: arch for arch in ARCHS}
# For a GPU that has no row, latest first. Any nvcc compiles these, and any GPU has their shared memory.
_STAND_INS = [_BY_CAPABILITY[capability] for capability in (120, 89, 86)]

_OLDEST_DRIVERS = {12: "525", 13: "580"}  # By CUDA's major version.

CPU = Arch("cpu", Feature(0), 0, 1, 3000, 0.01e6, 0, 4)  # Only graphs can be built for it.


def needs(features: Feature) -> str:
    """The rejection of a kernel that asks for them."""
    having = [arch for arch in ARCHS if arch.has(features)]
    if having[-1] == ARCHS[-1]:
        return f"needs {having[0].name} or later"
    return f"needs {' or '.join(arch.name for arch in having)}"


def parse_arch(value: object) -> Arch:
    """Reads "sm_90a", "sm90", "9.0" or 90."""
    match = re.fullmatch(r"(?:sm_?)?([0-9]{1,2})\.?([0-9])a?", str(value).strip().lower())
    if match and (arch := _BY_CAPABILITY.get(int(match[1] + match[2]))):
        return arch
    if value == CPU.name:
        raise InputError("arch: 'cpu' only builds graphs, and stands alone; put the operation into a graph")
    raise not_one_of("arch", value, (arch.name for arch in ARCHS))


def parse_archs(value: object) -> list[Arch]:
    """One, a sequence, or a text such as "sm_80,sm_90a" or PyTorch's "8.0;9.0"."""
    words = value if isinstance(value, Sequence) and not isinstance(value, str) else re.findall(r"[^,;\s]+", str(value))
    if not words:
        raise InputError(f"arch: expected one or more of {', '.join(arch.name for arch in ARCHS)}, got {value!r}")
    return list(dict.fromkeys(map(parse_arch, words)))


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
    def _row(self) -> Arch | None:
        stand_in = next((arch for arch in _STAND_INS if arch.runs_on(self.capability)), None)
        return _BY_CAPABILITY.get(self.capability, stand_in)

    @property
    def arch(self) -> Arch | None:
        """The one that it is built for by default."""
        return self._row and self.running(self._row)

    def running(self, arch: Arch) -> Arch:
        """An architecture whose code it runs, with this card's limits and rates."""
        own = self._row or arch
        return replace(
            own,
            name=arch.name,
            features=arch.features,
            oldest_nvcc=arch.oldest_nvcc,
            shared_memory=min(arch.shared_memory, own.shared_memory),
            multiprocessors=self.multiprocessors,
            memory_bytes_per_us=self.memory_bytes_per_us or own.memory_bytes_per_us,
            l2_bytes=self.l2_bytes or own.l2_bytes,
        )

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
        raise DeviceError(f"{gpu.model} is sm_{gpu.capability}, and there are kernels only from {ARCHS[0].name} on")
    return gpu.arch


def arch_to_tune(gpu: Gpu, wanted: object = None) -> Arch:
    """By default the GPU's own."""
    arch = arch_of(gpu) if wanted is None else parse_arch(wanted)
    if not arch.runs_on(gpu.capability):
        raise InputError(f"arch: is {arch.name}, whose code does not run on {gpu.model}, which is sm_{gpu.capability}")
    return replace(gpu.running(arch), host=None if arch.capability == gpu.capability else gpu.capability)
