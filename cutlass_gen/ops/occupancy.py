"""How many blocks share a multiprocessor, on any architecture."""

from cutlass_gen.core.sizes import round_up
from cutlass_gen.core.target import Arch

MAX_REGISTERS = 255
SCHEDULERS = 4  # Of a multiprocessor. Each issues one instruction a clock.
_REGISTERS, _MOST_WARPS, _MOST_BLOCKS = 2**16, 32, 16  # The last two are what every architecture allows.


def blocks_that_fit(arch: Arch, threads: int, registers: int, shared_memory: int) -> int:
    """On one multiprocessor. Each scheduler has its own registers."""
    warps = min(_MOST_WARPS, _REGISTERS // SCHEDULERS // (32 * round_up(registers, 8)) * SCHEDULERS)
    return min(_MOST_BLOCKS, warps // (threads // 32), arch.blocks_that_fit(shared_memory))
