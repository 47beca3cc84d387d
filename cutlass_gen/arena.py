"""Places buffers in one allocation. Those whose lifetimes do not meet may share space."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass

from cutlass_gen.values import round_up


@dataclass(frozen=True)
class Buffer:
    """Live from step `first` to step `last`, both included."""

    name: str
    size: int
    alignment: int
    first: int = 0
    last: int = sys.maxsize

    def meets(self, other: "Buffer") -> bool:
        return self.first <= other.last and other.first <= self.last


@dataclass(frozen=True)
class Arena:
    offsets: dict[str, int]
    size: int


def lay_out(buffers: Iterable[Buffer]) -> Arena:
    """Puts each buffer in the lowest gap that fits. Strict alignments and large sizes go first, to waste least."""
    placed: list[tuple[int, Buffer]] = []
    for buffer in sorted(buffers, key=lambda buffer: (-buffer.alignment, -buffer.size)):
        offset = 0
        for start, size in sorted((start, other.size) for start, other in placed if other.meets(buffer)):
            if offset + buffer.size <= start:
                break
            offset = max(offset, round_up(start + size, buffer.alignment))
        placed.append((offset, buffer))
    return Arena(
        offsets={buffer.name: offset for offset, buffer in placed},
        size=max((offset + buffer.size for offset, buffer in placed), default=0),
    )
