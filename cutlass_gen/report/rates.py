"""The least time that an operation could take."""

from dataclasses import dataclass

from cutlass_gen.core.target import Arch
from cutlass_gen.core.tensor import FLOAT32
from cutlass_gen.ops.operation import Operation


@dataclass(frozen=True)
class Rates:
    """For each microsecond."""

    bytes: float
    half_operations: float  # Dense, on 16-bit tensor cores.
    source: str = "its datasheet"

    def operations(self, op: Operation) -> float:
        inputs, math = op.tensors[0].dtype, getattr(op, "math", "3xtf32")  # Attention's float32 is 3xtf32.
        share = {"tf32": 1 / 2, "3xtf32": 1 / 6}.get(math, 1 / 15) if inputs == FLOAT32 else 16 / inputs.bits
        return share * self.half_operations

    def floor(self, op: Operation) -> float:
        """Microseconds."""
        return max(op.bytes_moved / self.bytes, op.flops / self.operations(op))


_DATASHEETS = {"NVIDIA H100 80GB HBM3": Rates(3.35e6, 989e6), "NVIDIA H200": Rates(4.8e6, 989e6)}


def rates_of(model: str, arch: Arch) -> Rates:
    operations = 2 * arch.half_macs_per_clock * arch.multiprocessors * arch.clocks_per_us
    return _DATASHEETS.get(model) or Rates(arch.memory_bytes_per_us, operations, f"a typical {arch.name} card")
