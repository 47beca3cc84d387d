"""The `direct` kernel without WGMMA: a block takes one tile of queries through its keys, on cp.async and mma.sync."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import ClassVar, Self

from cutlass_gen.core.arena import Arena, Buffer, lay_out
from cutlass_gen.core.sizes import ceil_div, round_up
from cutlass_gen.core.target import Arch, Feature
from cutlass_gen.ops import mma, occupancy
from cutlass_gen.ops.attention import tiling
from cutlass_gen.ops.attention.description import Attention
from cutlass_gen.ops.config import DIRECT_COMPILE_COST, CompileCost, KernelPlan, slowest
from cutlass_gen.ops.costs import COSTS
from cutlass_gen.ops.mma import BANK_BYTES

_WARPS, _WARP_ROWS = (4, 8, 2, 1), (32, 16, 48)
_TILE_KEYS = range(16, 129, 16)
_MOST_STAGES = 4
_CLOCKS_A_SEQUENCE = 5  # For each block to balance a batch.


def _line_bytes(width: int, item_bytes: int = 2) -> int:
    return round_up(item_bytes * width, 64)


@cache
def _shared_memory(results: int, **sizes: int) -> Arena:
    tiles = (Buffer(name, size, BANK_BYTES, last=0) for name, size in sizes.items())
    return lay_out(*tiles, Buffer("results", results, BANK_BYTES, first=1))


@dataclass(frozen=True, eq=False)
class MmaAttention(tiling.TilingAttention):
    backend: ClassVar[str] = "direct"
    form: ClassVar[str] = "mma"
    headers: ClassVar[tuple[str, ...]] = ("attention_mma",)
    entries: ClassVar[tuple[str, ...]] = ("MmaAttention", "CombineSplits")
    compile_cost: ClassVar[CompileCost] = replace(DIRECT_COMPILE_COST, together=4)
    run_time_fields: ClassVar[tuple[str, ...]] = ("pack", "splits", "section", "overlap")
    style_fields: ClassVar[tuple[str, ...]] = ("warps", "warp_rows")
    races_all_backends: ClassVar[bool] = True
    large_batch: ClassVar[float] = 2048

    warps: int
    warp_rows: int
    tile_keys: int
    stages: int
    holds_queries: bool  # In registers. Otherwise each step reads them from shared memory.
    pack: int = 1
    splits: int = 1
    section: int = 1
    overlap: bool = False  # PDL: blocks may start while the stream's previous kernel drains.
    balanced: bool = False

    @property
    def tile_rows(self) -> int:
        return self.warps * self.warp_rows

    @property
    def tile_queries(self) -> int:
        return self.tile_rows // self.pack

    def _widest_pack(self, op: Attention) -> int:
        return min(op.group, self.tile_rows)

    def _bias_rows(self, op: Attention) -> int:
        if not tiling.copies_bias(op):
            return 0
        return self.tile_rows if {"h", "q"} & set(str(op.bias)) else 1

    def tile_bytes(self, op: Attention) -> dict[str, int]:
        cached = op.cache_type.item_bytes
        return {
            "queries": self.tile_rows * _line_bytes(op.head_dim),
            "keys": self.stages * self.tile_keys * _line_bytes(op.head_dim, cached),
            "values": self.stages * self.tile_keys * _line_bytes(op.sizes["head_dim_v"], cached),
            "bias": self.stages * self._bias_rows(op) * _line_bytes(self.tile_keys),
        }

    def _shared_memory(self, op: Attention) -> Arena:
        return _shared_memory(self.tile_rows * _line_bytes(op.sizes["head_dim_v"]), **self.tile_bytes(op))

    def registers(self, op: Attention) -> int:
        """Accumulators, scores, queries and a softmax for each strip of 16 rows, and addresses."""
        queries = round_up(op.head_dim, 16) // 4 if self.holds_queries else 4
        strip = round_up(op.sizes["head_dim_v"], 16) // 2 + self.tile_keys // 2 + queries + 6 + tiling.row_registers(op)
        pages = op.is_paged * (6 + 2 * ceil_div(self.tile_keys, 32 * self.warps))
        return self.warp_rows // 16 * strip + 42 + 16 * (self._bias_rows(op) > 1) + pages

    def _resident(self, op: Attention, arch: Arch) -> int:
        return occupancy.blocks_that_fit(arch, 32 * self.warps, self.registers(op), self._shared_memory(op).size)

    @classmethod
    def suits(cls, op: Attention, arch: Arch) -> bool:
        """On Hopper too, to decode from the caches for which TMA is of less help."""
        return not arch.has(Feature.WGMMA) or op.is_paged or op.kv_dtype is not None

    @classmethod
    def kernel_rejection(cls, op: Attention, arch: Arch) -> str | None:
        if reason := mma.rejection(arch, op.element_type) or tiling.size_rejection(op):
            return reason
        for role, place in op.places.items():
            if not mma.can_copy(tiling.byte_offsets(op, role), op.type_of(role).bytes_for(place.token_stride)):
                return f"needs the strides of {role} to be multiples of {mma.CHUNK_BYTES} bytes, under 2^36"
        return tiling.gather_rejection(op) if op.is_paged else None

    @classmethod
    def space(cls, op: Attention, arch: Arch) -> Iterator[Self]:
        for warps, warp_rows, tile_keys, holds in itertools.product(_WARPS, _WARP_ROWS, _TILE_KEYS, (True, False)):
            shape = cls(warps, warp_rows, tile_keys, stages=1, holds_queries=holds)
            if shape.config_rejection(op, arch) is None and shape._suits(op, arch):
                for stages in range(1, 1 + (2 if warps > 2 else _MOST_STAGES)):
                    config = shape.replace(stages=stages)
                    if config.config_rejection(op, arch) is None:
                        yield from config._schedules(op, arch)

    def _block_counts(self, op: Attention, arch: Arch) -> list[int]:
        at_once = self._resident(op, arch) * arch.multiprocessors
        return [arch.multiprocessors, at_once, 2 * at_once, *[4 * at_once] * op.is_ragged]

    def _suits(self, op: Attention, arch: Arch) -> bool:
        rows, keys = op.seq_q * op.group, max(1, op.sizes["seq_kv"])
        # A tile that is half empty, or longer than the keys, only multiplies zeros.
        if self.tile_rows >= max(2 * rows, 17) or self.tile_keys >= keys + 16:
            return False
        # Small blocks copy K and V again and again, which pays only to fill the GPU.
        if self.warps < 4 and self.tile_rows < rows and self._tiles(op) > 8 * arch.multiprocessors:
            return False
        # Reading the queries again is worth it only for the registers that it frees.
        holding = self.replace(holds_queries=True)
        if not self.holds_queries and holding._resident(op, arch) == self._resident(op, arch):
            return holding.config_rejection(op, arch) is not None
        return True

    def variants(self, op: Attention, arch: Arch) -> Iterator[Self]:
        first, *others = self._sections(op, arch)
        yield from (self.replace(section=first, overlap=overlap) for overlap in mma.starts(arch))
        yield from (self.replace(section=section, overlap=mma.starts(arch)[0]) for section in others)

    def config_rejection(self, op: Attention, arch: Arch) -> str | None:
        if self.warps not in _WARPS or self.warp_rows not in _WARP_ROWS or self.tile_rows > 256:
            return "needs 1, 2, 4 or 8 warps of 16, 32 or 48 rows, and at most 256 rows in all"
        if self.tile_keys not in _TILE_KEYS:
            return f"needs a tile_keys that is a multiple of 16 up to {_TILE_KEYS[-1]}"
        if self.registers(op) > occupancy.MAX_REGISTERS:
            return "has more scores and accumulators than fit in registers"
        if not 1 <= self.stages <= _MOST_STAGES or self._shared_memory(op).size > arch.shared_memory:
            return f"needs from 1 to {_MOST_STAGES} stages, within shared memory"
        return mma.start_rejection(arch, self.overlap) or self._schedule_rejection(op)

    def step_cost(self, op: Attention, arch: Arch) -> mma.StepCost:
        depth, width = round_up(op.head_dim, 16), round_up(op.sizes["head_dim_v"], 16)
        # A warp without rows only copies.
        warps = min(self.warps, ceil_div(min(op.seq_q, self.tile_queries) * self.pack, self.warp_rows))
        scores, tiles = (
            warps * self.warp_rows * self.tile_keys,
            op.cache_type.bytes_for(self.tile_keys * (depth + width)),
        )
        bias = 2 * self._bias_rows(op) * self.tile_keys
        read = (warps + 1) * tiles + 2 * bias + 2 * warps * self.warp_rows * depth * (not self.holds_queries)
        each = COSTS["mma_attention_score_clocks"] + COSTS["mma_attention_bias_clocks"] * bool(op.bias)
        # A pair of keys takes four instructions to widen, and one of values two. They issue at a third of the rate.
        widening = bool(op.kv_dtype) * warps * self.tile_keys * 3 * (2 * depth + width)
        copying = COSTS["mma_attention_chunk_clocks"] * (tiles + 2 * bias) / mma.CHUNK_BYTES / 128
        others = (scores * (each + tiling.score_instructions(op)) + widening) / 128 + copying
        waiting = COSTS["mma_attention_barrier_clocks"] * (2 if self.stages == 1 else 1)
        return mma.StepCost(
            self.warps,
            COSTS["mma_attention_products"] * scores * (depth + width) / (arch.half_macs_per_clock * arch.mma_share),
            COSTS["mma_attention_shared_memory"] * read / BANK_BYTES,
            others + COSTS["mma_attention_strip_clocks"] * warps * self.warp_rows / 64,
            loads=(tiles + bias) / COSTS["mma_attention_l2_bytes_a_clock"],
            latency=slowest(waiting, COSTS["mma_attention_latency_clocks"] / max(0.5, self.stages - 1)),
            alone=COSTS["mma_attention_alone"],
        )

    def estimate(self, op: Attention, arch: Arch) -> float:
        step, resident = self.step_cost(op, arch), self._resident(op, arch)
        tiles, mean, most, moved, partials = self.work(op, resident * arch.multiprocessors)
        ends = COSTS["mma_attention_tile_clocks"] + self.balanced * _CLOCKS_A_SEQUENCE * op.sizes["batch"]
        ends += COSTS["mma_attention_store_clocks"] * self.tile_rows * op.sizes["head_dim_v"] / 128

        def wave(blocks: int, steps: float) -> float:
            return steps * step.clocks(blocks) + ends * (1 + COSTS["mma_attention_exposed"] * (blocks - 1))

        whole, rest = divmod(ceil_div(tiles, arch.multiprocessors), resident)
        if mean == most:
            clocks = whole * wave(resident, mean) + (wave(rest, mean) if rest else 0)
        else:  # Short tiles come last, and even out the waves.
            together = resident if whole else rest
            clocks = slowest(tiles / (together * arch.multiprocessors) * wave(together, mean), wave(1, most))
        # Reads are as fast as memory only if enough of them are under way.
        in_flight = min(tiles, resident * arch.multiprocessors) * max(0.5, self.stages - 1) * self.tile_keys
        latency = COSTS["mma_attention_latency_us"] / (
            in_flight * op.cache_type.bytes_for(op.head_dim + op.sizes["head_dim_v"])
        )
        each_byte = slowest(COSTS["mma_attention_memory"] / arch.memory_bytes_per_us, latency)
        start = COSTS["mma_attention_start_us"] + COSTS["mma_attention_combine_us"] * (self.splits > 1)
        start += COSTS["mma_attention_combine_memory"] * partials / arch.memory_bytes_per_us
        return start + slowest(clocks / arch.clocks_per_us, moved * each_byte)

    def plan(self, op: Attention, arch: Arch) -> KernelPlan:
        constants = {
            "threads": 32 * self.warps,
            "resident": self._resident(op, arch),
            "bias_rows": self._bias_rows(op),
            "shared_memory": self._shared_memory(op),
        }
        return KernelPlan(tiling.shared_constants(op) | constants, tiling.alignments(op), self._partial_bytes(op))

    @property
    def label(self) -> str:
        parts = {
            f"direct mma {self.tile_rows}x{self.tile_keys}": True,
            f"{self.warps} warp(s)": True,
            f"{self.stages} stage(s)": True,
            "holds Q": self.holds_queries,
            **self._schedule_label,
            "PDL": self.overlap,
        }
        return ", ".join(part for part, applies in parts.items() if applies)
