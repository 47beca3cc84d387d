"""How the `direct` kernels divide attention: tiles of queries go through the keys, a step at a time."""

import math
import statistics
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import ClassVar, NamedTuple, Self

from cutlass_gen.core.sizes import ceil_div, even_part, round_up
from cutlass_gen.core.target import Arch
from cutlass_gen.ops.attention import samples
from cutlass_gen.ops.attention.description import Attention
from cutlass_gen.ops.config import MAX_BLOCKS, Config

ALIGNMENT = 16  # Of what TMA or cp.async copies.
_MAX_WIDTH = 256
_SECTION_SHARES = (0.24, 0.56, 0.08)  # Of L2.
# Shorter parts cost more to combine than they gain, and only long ones are worth more than one to each block.
_SHORT_KEYS, _LONG_KEYS = 64, 768
_MOST_PARTIAL_BYTES = 2**26  # Beyond one part for each block.


def copies_bias(op: Attention) -> bool:
    """Otherwise each thread reads its own elements, since copies need aligned rows."""
    row_bytes = 2 * op.sizes["seq_kv"]
    return "k" in (op.bias or "") and row_bytes > 0 and row_bytes % ALIGNMENT == 0


def size_rejection(op: Attention) -> str | None:
    multiple = op.cache_type.elements_in(ALIGNMENT)
    if any(place.width % multiple or place.width > _MAX_WIDTH for place in op.places.values()):
        return f"needs head_dim and head_dim_v to be multiples of {multiple} up to {_MAX_WIDTH}"
    return "needs batch and seq_q to be at least 1" if op.output_size == 0 else None


def byte_offsets(op: Attention, role: str) -> list[int]:
    return [op.type_of(role).bytes_for(offset) for offset in op.places[role].offsets]


def gather_rejection(op: Attention) -> str | None:
    """For kernels that find each key's address."""
    strides = (op.strides[f"{role}_{'batch' if op.is_paged else 'token'}_stride"] for role in "kv")
    return "needs pages to be under 4 GB apart" if op.cache_type.bytes_for(max(strides)) >= 2**32 else None


def score_instructions(op: Attention) -> int:
    """For each score, before the bias."""
    return 1 + op.quick_formula.instructions if op.quick_formula else bool(op.kv_dtype)


def row_registers(op: Attention) -> int:
    """What a thread keeps of its two rows for that."""
    return 3 + 2 * len(op.formula.operands) if op.formula else bool(op.kv_dtype)


def shared_constants(op: Attention) -> dict[str, object]:
    return {
        "depth": round_up(op.head_dim, 16),
        "width": round_up(op.sizes["head_dim_v"], 16),
        "part_keys": (_SHORT_KEYS, _LONG_KEYS),
        # Otherwise the scale goes into the exponent's multiply-add, which needs it positive and moderate.
        "scales_first": bool(op.bias or op.formula or op.kv_dtype) or not 1e-20 < op.softmax_scale <= 8,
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
    return max(1, statistics.fmean(steps) * _fill(op)), max(steps)


def _fill(op: Attention) -> float:
    """The share of seq_kv that the sequences have with which it is timed."""
    return samples.mean_length(op.sizes, "kv") / max(1, op.seq_kv) if op.has_lengths or op.packs_keys else 1


class Work(NamedTuple):
    """In the batch with which an operation is timed. A split counts as a tile."""

    tiles: int
    mean_steps: float
    most_steps: float
    bytes: float
    partial_bytes: float


class TilingAttention(Config):
    """Not a dataclass: each kernel has these fields among its own."""

    optional_flags: ClassVar[tuple[str, ...]] = ("balanced",)
    large_batch: ClassVar[float] = math.inf  # Past it, balancing may cost too much: each block reads every length.

    tile_keys: int
    balanced: bool  # The device splits each sequence by its length. `splits` is then the most parts in the batch.
    pack: int  # Query heads of one group that share a tile, and so its K and V.
    splits: int  # Parts of the keys, combined through the workspace by a second launch.
    section: int  # Heads whose tiles are sorted together, longest first. Their K and V should fit in L2.

    @property
    @abstractmethod
    def tile_queries(self) -> int: ...

    @abstractmethod
    def _widest_pack(self, op: Attention) -> int: ...

    @abstractmethod
    def _block_counts(self, op: Attention, arch: Arch) -> Sequence[int]:
        """Worth aiming at with splits, from the fewest."""

    def _rows(self, op: Attention) -> int:
        return ceil_div(op.seq_q, self.tile_queries)

    def _packs(self, op: Attention) -> int:
        return op.all_query_heads // op.group * ceil_div(op.group, self.pack)

    def _tiles(self, op: Attention) -> int:
        return self._packs(op) * self._rows(op) * (1 if self.balanced else self.splits)

    def _steps(self, op: Attention) -> tuple[float, int]:
        """The mean and the most of a tile's splits together, from a sample of tiles."""
        return _steps(op, self.tile_queries, self.tile_keys)

    def _partial_bytes(self, op: Attention) -> int:
        """Each split keeps, for each row, its float32 accumulators, its highest score and its total weight."""
        rows = self.pack * min(op.seq_q, self.tile_queries) if self.balanced else op.all_query_heads * op.sizes["seq_q"]
        return (self.splits > 1) * self.splits * rows * 4 * (op.sizes["head_dim_v"] + 2)

    def work(self, op: Attention, workers: int) -> Work:
        """For so many blocks at once."""
        mean, most = map(float, self._steps(op))
        tiles = self._tiles(op)
        if not self.balanced:
            mean, most = (max(1, steps / self.splits) for steps in (mean, most))
            return Work(tiles, mean, most, op.bytes_moved * _fill(op), self._partial_bytes(op))
        if op.varlen:
            tiles = math.ceil(self._packs(op) * (0.5 + samples.mean_length(op.sizes, "q") / self.tile_queries))
        total = tiles * mean
        parts = min(self.splits, workers * max(1, int(total * self.tile_keys / (workers * _LONG_KEYS))))
        part = max(total / parts, ceil_div(_SHORT_KEYS, self.tile_keys))
        longest = most / max(1, most // part)
        mean = longest if op.batch == 1 and self._rows(op) == 1 else min(mean, longest)
        partials = self._partial_bytes(op) * parts / self.splits * (longest < most)
        return Work(round(total / mean), mean, longest, op.bytes_moved * _fill(op), partials)

    def _schedules(self, op: Attention, arch: Arch) -> Iterator[Self]:
        """Splits give only a few waves of blocks, which also bounds the workspace."""
        widest = self.replace(pack=even_part(op.group, self._widest_pack(op)))
        block_counts = self._block_counts(op, arch)
        may_decode = op.seq_q <= 64 or (op.varlen and op.has_lengths)
        for packed in (widest,) if may_decode else dict.fromkeys((widest, self)):
            most, tiles = packed._steps(op)[1] // 2, packed._tiles(op)
            if op.is_ragged:
                yield from (next(own.variants(op, arch)) for own in packed._balanced(op, arch))
            # A server's lengths may be far more uneven than those with which a cache is timed.
            if not op.has_lengths or op.batch > self.large_batch:
                for splits in sorted({1} | {max(1, min(most, count // tiles)) for count in block_counts}):
                    yield next(packed.replace(splits=splits).variants(op, arch))

    def _balanced(self, op: Attention, arch: Arch) -> Iterator[Self]:
        """From the fewest parts."""
        whole, most_steps = self.replace(balanced=True), self._steps(op)[1]
        useful = min(2**16, whole._tiles(op) * most_steps)
        # Unsplit, it needs no second launch.
        fills_the_card = not op.varlen and whole._tiles(op) >= op.batch * arch.multiprocessors
        is_short = op.seq_kv <= 4 * _SHORT_KEYS or most_steps == 1
        if is_short or fills_the_card or not op.has_lengths:
            yield whole
        # One part for each multiprocessor suits even lengths, and fails a batch in which a few sequences are long.
        fewest = 2 * arch.multiprocessors if op.has_lengths and op.batch > 1 else 0
        counts = (count for count in self._block_counts(op, arch) if count >= fewest)
        for index, count in enumerate(dict.fromkeys(min(useful, count) for count in counts)):
            split = whole.replace(splits=count)
            if not is_short and (index == 0 or split._partial_bytes(op) <= _MOST_PARTIAL_BYTES):
                yield split

    def carries_over(self, op: Attention, arch: Arch) -> bool:
        """Not with fewer parts than a cache of these sizes is offered."""
        if not op.has_lengths or op.batch > self.large_batch:
            return True
        return self.balanced and self.splits >= next(self._balanced(op, arch)).splits

    def _sections(self, op: Attention, arch: Arch) -> Iterable[int]:
        if self._tiles(op) <= arch.multiprocessors or not op.causal or self._rows(op) == 1:
            return [1]
        bytes_each = 2 * max(1, op.seq_kv) * (op.head_dim + op.sizes["head_dim_v"]) * self.pack / op.group
        heads = self._packs(op) // (op.batch if self.balanced else 1)
        fitting = (max(1, round(share * arch.l2_bytes / bytes_each)) for share in _SECTION_SHARES)
        return dict.fromkeys([*(min(2**16, even_part(heads, count)) for count in fitting), 1])

    def _schedule_rejection(self, op: Attention) -> str | None:
        if not 1 <= self.pack <= self._widest_pack(op):
            return f"needs a pack from 1 to {self._widest_pack(op)}"
        if self.splits < 1 or self.section < 1:
            return "needs splits and a section of at least 1"
        if self.balanced and not op.is_ragged:
            return "balances only lengths that are on the device"
        if self._tiles(op) > MAX_BLOCKS // 2 or self._partial_bytes(op) > MAX_BLOCKS:
            return "has too many tiles to count in 32 bits"
        return None

    @property
    def _schedule_label(self) -> dict[str, bool]:
        """Each part, and whether it applies."""
        return {
            f"{self.pack} heads a tile": self.pack > 1,
            "balanced": self.balanced,
            f"{self.splits} {'parts' if self.balanced else 'splits'}": self.splits > 1,
            f"section {self.section}": self.section > 1,
        }
