"""How the `direct` kernels divide attention: tiles of queries go through the keys, a step at a time."""

import statistics
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Self

from cutlass_gen.core.sizes import ceil_div, even_part, round_up
from cutlass_gen.core.target import Arch
from cutlass_gen.ops.attention.description import Attention
from cutlass_gen.ops.config import MAX_BLOCKS, Config

ALIGNMENT = 16  # Of what TMA or cp.async copies.
_MAX_WIDTH = 256
_SECTION_SHARES = (0.24, 0.56, 0.08)  # Of L2.


def copies_bias(op: Attention) -> bool:
    """Otherwise each thread reads its own elements, since copies need aligned rows."""
    row_bytes = 2 * op.sizes["seq_kv"]
    return "k" in (op.bias or "") and row_bytes > 0 and row_bytes % ALIGNMENT == 0


def size_rejection(op: Attention) -> str | None:
    if any(place.width % 8 or place.width > _MAX_WIDTH for place in op.places.values()):
        return f"needs head_dim and head_dim_v to be multiples of 8 up to {_MAX_WIDTH}"
    return "needs batch and seq_q to be at least 1" if op.output_size == 0 else None


def shared_constants(op: Attention) -> dict[str, object]:
    return {
        "depth": round_up(op.head_dim, 16),
        "width": round_up(op.sizes["head_dim_v"], 16),
        # Otherwise the scale goes into the exponent's multiply-add, which needs it positive and moderate.
        "scales_first": op.bias is not None or not 1e-20 < op.softmax_scale <= 8,
    }


def alignments(op: Attention) -> dict[str, int]:
    copied = (*op.main_inputs, "out", *["bias"] * copies_bias(op))
    return {tensor.name: ALIGNMENT if tensor.name in copied else tensor.dtype.item_bytes for tensor in op.tensors}


@lru_cache(maxsize=1024)
def _steps(op: Attention, tile_queries: int, tile_keys: int) -> tuple[float, int]:
    rows = ceil_div(op.seq_q, tile_queries)
    firsts = (row * tile_queries for row in {(rows - 1) * i // 31 for i in range(32)})
    spans = (op.visible_keys(first, min(op.seq_q, first + tile_queries) - 1) for first in firsts)
    steps = [max(1, ceil_div(keys.stop, tile_keys) - keys.start // tile_keys) for keys in spans]
    return max(1, statistics.fmean(steps) * (0.6 if op.is_ragged and op.batch > 1 else 1)), max(steps)


class TilingAttention(Config):
    """Not a dataclass: each kernel has these fields among its own."""

    tile_keys: int
    pack: int  # Query heads of one group that share a tile, and so its K and V.
    splits: int  # Parts of the keys, combined through the workspace by a second launch.
    section: int  # Heads whose tiles are sorted together, longest first. Their K and V should fit in L2.

    @property
    @abstractmethod
    def tile_queries(self) -> int: ...

    @abstractmethod
    def _widest_pack(self, op: Attention) -> int: ...

    def _rows(self, op: Attention) -> int:
        return ceil_div(op.seq_q, self.tile_queries)

    def _packs(self, op: Attention) -> int:
        return op.all_query_heads // op.group * ceil_div(op.group, self.pack)

    def _tiles(self, op: Attention) -> int:
        return self._packs(op) * self._rows(op) * self.splits

    def _steps(self, op: Attention) -> tuple[float, int]:
        """The mean and the most of a tile's splits together, from a sample of tiles."""
        return _steps(op, self.tile_queries, self.tile_keys)

    def _partial_bytes(self, op: Attention) -> int:
        """Each split keeps, for each row, its float32 accumulators, its highest score and its total weight."""
        rows = op.all_query_heads * op.sizes["seq_q"]
        return (self.splits > 1) * self.splits * rows * 4 * (op.sizes["head_dim_v"] + 2)

    def _schedules(self, op: Attention, arch: Arch, block_counts: Sequence[int]) -> Iterator[Self]:
        """With the splits that give about so many blocks. Those are few, which also bounds the workspace."""
        widest = self.replace(pack=even_part(op.group, self._widest_pack(op)))
        for packed in dict.fromkeys((widest, self)) if op.seq_q > 64 else (widest,):
            most, tiles = packed._steps(op)[1] // 2, packed._tiles(op)
            for splits in sorted({1} | {max(1, min(most, count // tiles)) for count in block_counts}):
                yield next(packed.replace(splits=splits).variants(op, arch))

    def _sections(self, op: Attention, arch: Arch) -> Iterable[int]:
        if self._tiles(op) <= arch.multiprocessors or not op.causal or self._rows(op) == 1:
            return [1]
        bytes_each = 2 * max(1, op.seq_kv) * (op.head_dim + op.sizes["head_dim_v"]) * self.pack / op.group
        heads = self._packs(op)
        fitting = (max(1, round(share * arch.l2_bytes / bytes_each)) for share in _SECTION_SHARES)
        return dict.fromkeys([*(min(2**16, even_part(heads, count)) for count in fitting), 1])

    def _schedule_rejection(self, op: Attention) -> str | None:
        if not 1 <= self.pack <= self._widest_pack(op):
            return f"needs a pack from 1 to {self._widest_pack(op)}"
        if self.splits < 1 or self.section < 1:
            return "needs splits and a section of at least 1"
        if self._tiles(op) > MAX_BLOCKS // 2 or self._partial_bytes(op) > MAX_BLOCKS:
            return "has too many tiles to count in 32 bits"
        return None

    @property
    def _schedule_label(self) -> dict[str, bool]:
        """Each part, and whether it applies."""
        return {
            f"{self.pack} heads a tile": self.pack > 1,
            f"{self.splits} splits": self.splits > 1,
            f"section {self.section}": self.section > 1,
        }
