"""What every configuration provides: a description says what to compute, a configuration says how."""

import dataclasses
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, ClassVar, Self, cast

from cutlass_gen.core.checks import one_of
from cutlass_gen.core.frozen import FrozenDict
from cutlass_gen.core.target import Arch
from cutlass_gen.core.tensor import DType
from cutlass_gen.ops.operation import Operation

BACKENDS = ("classic", "collective", "direct")
MAX_BLOCKS = 2**31 - 1
_NAMES_IN_CODE = {"band": "raster_group", "overlap": "pdl"}  # Stored configurations keep the former.
_replaced = lru_cache(maxsize=2**16, typed=True)(dataclasses.replace)


def check_backend(backend: object) -> None:
    if backend is not None:
        one_of("backend", backend, BACKENDS)


def type_rejection(inputs: DType, allowed: Sequence[DType]) -> str | None:
    return None if inputs in allowed else f"takes {', '.join(each.name for each in allowed)}, not dtype {inputs.name}"


def slowest(*times: float) -> float:
    """The time of activities that run side by side. One that is nearly as long as the longest is not wholly hidden."""
    return math.sqrt(math.hypot(*(time * time for time in times)))


@dataclass(frozen=True)
class CompileCost:
    memory: int  # Bytes that one nvcc run needs.
    together: int  # How many such kernels one run may hold within that memory. They share the parsing of headers.
    launcher_needs_nvcc: bool = True  # Otherwise it is plain C++, which compiles in a fraction of the time.


DIRECT_COMPILE_COST = CompileCost(memory=700 * 2**20, together=16, launcher_needs_nvcc=False)


@dataclass(frozen=True)
class KernelPlan:
    """What a configuration means for one operation."""

    constants: Mapping[str, object]  # For the template, beside the configuration's own fields.
    alignments: Mapping[str, int]  # Bytes, for each tensor.
    workspace_size: int = 0


@dataclass(frozen=True, eq=False)
class Config(FrozenDict[Any]):
    """Both a record with named fields and the dict of those fields, so it goes through JSON as it is."""

    backend: ClassVar[str]
    form: ClassVar[str]  # The kernel's name. Its constants are in templates/<family>/<form>.cuh.j2,
    headers: ClassVar[tuple[str, ...]]  # and its code in templates/include/cutlass_gen_<header>.cuh.
    entries: ClassVar[tuple[str, ...]]  # Its structs of device code there. The first has launch() and the Schedule.
    compile_cost: ClassVar[CompileCost]
    run_time_fields: ClassVar[tuple[str, ...]]  # Kernel arguments: configurations that differ only here share a binary.
    optional_flags: ClassVar[tuple[str, ...]] = ()  # In the dict only if set, so that stored ones read back the same.
    style_fields: ClassVar[tuple[str, ...]] = ()  # The cost model errs differently for each value of these.
    races_all_backends: ClassVar[bool] = False  # Whatever the estimates, since on other cards they may be far off.

    def __post_init__(self) -> None:
        fields = {name: value for name, value in vars(self).items() if value or name not in self.optional_flags}
        dict.update(self, {"backend": self.backend, "form": self.form, **fields})

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, name) for name in self.declared_fields())

    def replace(self, **changes: int) -> Self:
        """Remembered, since a range meets the same configurations at every size."""
        return cast(Self, _replaced(self, **changes))

    @classmethod
    def declared_fields(cls) -> dict[str, dataclasses.Field[Any]]:
        return {field.name: field for field in dataclasses.fields(cls)}

    @property
    def schedule(self) -> dict[str, int]:
        return {_NAMES_IN_CODE.get(name, name): int(getattr(self, name)) for name in self.run_time_fields}

    def copied_bytes(self, op: Any) -> int:
        """The part of its workspace that holds copies of inputs."""
        return 0

    @property
    def optional_launches(self) -> Mapping[str, str]:
        """Entries that only some of a kernel's configurations need, each with its header."""
        return {}

    def headers_for(self, op: Any) -> tuple[str, ...]:
        return (*self.headers, *self.optional_launches.values())

    @cached_property
    def compiled_fields(self) -> FrozenDict[Any]:
        return FrozenDict({name: value for name, value in self.items() if name not in self.run_time_fields})

    @classmethod
    def suits(cls, op: Any, arch: Arch) -> bool:
        """Whether it is offered there at all. Of two kernels for the same work, each architecture gets one."""
        return True

    @classmethod
    @abstractmethod
    def kernel_rejection(cls, op: Any, arch: Arch) -> str | None:
        """Why no configuration of this kernel can run the operation, if that is so."""

    @classmethod
    def is_fallback(cls, op: Any, arch: Arch) -> bool:
        """Whether it is worth its compile time only when its back end is named, or in the widest search."""
        return False

    @classmethod
    @abstractmethod
    def space(cls, op: Any, arch: Arch) -> Iterator[Self]:
        """Configurations worth considering. Among equal estimates, the earlier is preferred."""

    def variants(self, op: Any, arch: Arch) -> Iterator[Self]:
        """For one from `space`: itself, then the schedules that the cost model cannot tell from it."""
        yield self

    def carries_over(self, op: Any, arch: Arch) -> bool:
        """Whether one that was chosen for other sizes may compete at these. A timing does not show everything."""
        return True

    @abstractmethod
    def config_rejection(self, op: Any, arch: Arch) -> str | None:
        """Why this configuration would fail or be wrong. It must catch any field values: users supply them too."""

    def rejection(self, op: Any, arch: Arch) -> str | None:
        """Why it cannot run the operation, whether its kernel or its fields are the cause."""
        return self.kernel_rejection(op, arch) or self.config_rejection(op, arch)

    @abstractmethod
    def estimate(self, op: Any, arch: Arch) -> float:
        """Predicted microseconds. Only the ranking matters."""

    @abstractmethod
    def plan(self, op: Any, arch: Arch) -> KernelPlan: ...

    @property
    @abstractmethod
    def label(self) -> str:
        """A few words for tables."""


@dataclass(frozen=True)
class Family:
    """The kernels among which some descriptions choose."""

    descriptions: tuple[type[Operation], ...]
    kernels: tuple[type[Config], ...]
    examples: Callable[[], list[Operation]]  # Awkward cases, which the shared tests emit, compile and check.
    cpu_header: str  # The one that defines <family>_on_cpu().
