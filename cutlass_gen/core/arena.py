"""Places buffers in one allocation. Those whose lifetimes do not meet may share space."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from cutlass_gen.core.sizes import round_up


@dataclass(frozen=True)
class Buffer:
    """Live from step `first` to step `last`, both included."""

    name: str
    size: int
    alignment: int
    first: int = 0
    last: int = sys.maxsize


@dataclass(frozen=True)
class Arena:
    offsets: dict[str, int]
    size: int


def lay_out(*buffers: Buffer) -> Arena:
    """Puts each buffer in the lowest gap that fits. Strict alignments and large sizes go first, to waste least."""
    ordered = sorted(buffers, key=lambda buffer: (-buffer.alignment, -buffer.size))
    firsts, lasts = np.array([[buffer.first, buffer.last] for buffer in ordered], np.int64).reshape(-1, 2).T
    spans: list[tuple[int, int]] = []
    for count, buffer in enumerate(ordered):
        offset, meeting = 0, np.flatnonzero((firsts[:count] <= buffer.last) & (lasts[:count] >= buffer.first))
        for start, end in sorted(map(spans.__getitem__, meeting.tolist())):
            if offset + buffer.size <= start:
                break
            offset = max(offset, round_up(end, buffer.alignment))
        spans.append((offset, offset + buffer.size))
    offsets = {buffer.name: start for buffer, (start, _) in zip(ordered, spans, strict=True)}
    return Arena(offsets, size=max((end for _, end in spans), default=0))


@dataclass(frozen=True)
class StretchedArena:
    """Fixed buffers, then those that hold a number of items which is known only at launch.

    Multiplying every offset and size by that number keeps those aligned and apart.
    """

    fixed: Arena
    per_item: Arena

    def size_for(self, items: int) -> int:
        return self.fixed.size + self.per_item.size * items


def lay_out_stretched(fixed: Iterable[Buffer], per_item: Sequence[Buffer]) -> StretchedArena:
    front, alignment = lay_out(*fixed), max((buffer.alignment for buffer in per_item), default=1)
    return StretchedArena(Arena(front.offsets, round_up(front.size, alignment)), lay_out(*per_item))
