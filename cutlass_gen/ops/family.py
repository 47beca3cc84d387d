"""What a family of operations registers."""

from collections.abc import Callable
from dataclasses import dataclass

from cutlass_gen.ops.config import Config
from cutlass_gen.ops.operation import Operation


@dataclass(frozen=True)
class Family:
    descriptions: tuple[type[Operation], ...]
    kernels: tuple[type[Config], ...]
    examples: Callable[[], list[Operation]]  # Awkward cases, which the shared tests emit, compile and check.
    cpu_header: str  # The one that defines <family>_on_cpu().
