"""Hopper's `direct` kernel: one warpgroup loads, and each other takes 64 rows through the keys, a tile at a time."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import ClassVar

from cutlass_gen.core.arena import Arena, Buffer, lay_out
from cutlass_gen.core.signature import WORKSPACE_ALIGNMENT
from cutlass_gen.core.sizes import ceil_div, round_up
from cutlass_gen.core.target import Arch, Feature
from cutlass_gen.core.tensor import FLOAT16
from cutlass_gen.ops import hopper
from cutlass_gen.ops.attention import tiling
from cutlass_gen.ops.attention.description import Attention
from cutlass_gen.ops.config import DIRECT_COMPILE_COST, CompileCost, KernelPlan, slowest
from cutlass_gen.ops.costs import COSTS
from cutlass_gen.ops.hopper import LINE_BYTES, MMA_ROWS

_PANEL = LINE_BYTES // 2  # Elements in one swizzled line.
_TILE_KEYS = range(16, 257, 16)
_NOTICES, _NOTICE_BYTES = 8, 48  # The ring in which the loader announces tiles.
_SHORT_BIAS_ROWS = 16
# By the number of warpgroups: the registers of a loading and of a multiplying thread, and how many of the latter may
# hold scores, weights and accumulators.
_REGISTERS = {1: (None, 208), 2: ((24, 240), 200), 3: ((32, 160), 128)}
_REGISTERS_WITH_TEAMS = _REGISTERS | {2: ((40, 232), 192)}  # Also where a whole warp loads.
_SMALLEST_TMA_PAGE = 8  # A swizzled tile repeats after so many lines.


def _panels(width: int) -> int:
    return ceil_div(width, _PANEL)


def _gathers(op: Attention) -> bool:
    """Whether keys and values come by cp.async, not TMA."""
    return op.kv_dtype is not None or (op.page_size or _SMALLEST_TMA_PAGE) < _SMALLEST_TMA_PAGE


@cache
def _shared_memory(sizes: tuple[tuple[str, int], ...], barriers: int) -> Arena:
    tiles = [Buffer(name, size, hopper.SWIZZLE_ALIGNMENT) for name, size in sizes]
    small = [Buffer("notices", _NOTICES * _NOTICE_BYTES, 16), Buffer("barriers", barriers * hopper.BARRIER_BYTES, 8)]
    return lay_out(*tiles, *small)


@dataclass(frozen=True, eq=False)
class TiledAttention(tiling.TilingAttention):
    backend: ClassVar[str] = "direct"
    form: ClassVar[str] = "tiled"
    headers: ClassVar[tuple[str, ...]] = ("attention_tiled",)
    entries: ClassVar[tuple[str, ...]] = ("TiledAttention", "ClearCounter", "CombineSplits")
    compile_cost: ClassVar[CompileCost] = replace(DIRECT_COMPILE_COST, together=4)
    run_time_fields: ClassVar[tuple[str, ...]] = ("pack", "splits", "section", "counter", "overlap")

    warpgroups: int
    tile_keys: int
    stages: int
    query_stages: int
    store_buffers: int  # For each warp. With none, results go out from registers.
    turns: bool  # Warpgroups issue their products in a fixed order, so that one's softmax hides behind another's.
    pack: int = 1
    splits: int = 1
    section: int = 1
    counter: bool = False  # Blocks take tiles from a counter in the workspace, not in a fixed order.
    overlap: bool = True  # PDL: blocks may start while the stream's previous kernel drains.
    balanced: bool = False

    @property
    def tile_queries(self) -> int:
        return self.warpgroups * (MMA_ROWS // self.pack)

    def _bias_rows(self, op: Attention) -> int:
        if not tiling.copies_bias(op) or _gathers(op):
            return 0
        return self.warpgroups * MMA_ROWS if "q" in str(op.bias) else _SHORT_BIAS_ROWS

    def _loader_threads(self, op: Attention) -> int:
        has_several_boxes = op.is_paged and op.sizes["page_size"] % self.tile_keys != 0
        if _gathers(op) or (has_several_boxes and self.warpgroups > 1):
            return 128
        return 32 if op.is_paged or self.balanced else 1

    def _registers(self, op: Attention) -> tuple[tuple[int, int] | None, int]:
        return (_REGISTERS if self._loader_threads(op) == 1 else _REGISTERS_WITH_TEAMS)[self.warpgroups]

    def _widest_pack(self, op: Attention) -> int:
        rows_for_heads = self._bias_rows(op) if "h" in (op.bias or "") else 0
        return min(op.group, MMA_ROWS, rows_for_heads or MMA_ROWS)

    def _shared_memory(self, op: Attention) -> Arena:
        slots = self.warpgroups * self.query_stages
        lines = {
            "queries": slots * MMA_ROWS * _panels(op.head_dim),
            "keys": self.stages * self.tile_keys * _panels(op.head_dim),
            "values": self.stages * self.tile_keys * _panels(op.sizes["head_dim_v"]),
            "bias": self.stages * self._bias_rows(op) * _panels(self.tile_keys),
            "staging": self.warpgroups * MMA_ROWS * self.store_buffers,
        }
        sizes = tuple((name, count * LINE_BYTES) for name, count in lines.items())
        return _shared_memory(sizes, barriers=2 * (slots + 2 * self.stages))

    @classmethod
    def suits(cls, op: Attention, arch: Arch) -> bool:
        return arch.has(Feature.WGMMA)

    @classmethod
    def kernel_rejection(cls, op: Attention, arch: Arch) -> str | None:
        if reason := hopper.rejection(arch, op.element_type) or tiling.size_rejection(op):
            return reason
        for role in op.places:
            if reason := hopper.stride_rejection(role, tiling.byte_offsets(op, role)):
                return reason
        if op.bias_tensor and max(op.bias_tensor.byte_strides) >= hopper.TMA_STRIDE_LIMIT:
            return "needs the strides of bias to be under 2^40 bytes"
        return tiling.gather_rejection(op) if _gathers(op) else None

    @classmethod
    def space(cls, op: Attention, arch: Arch) -> Iterator["TiledAttention"]:
        for warpgroups, tile_keys in itertools.product(_REGISTERS, _TILE_KEYS):
            shape = cls(warpgroups, tile_keys, stages=2, query_stages=1, store_buffers=0, turns=False)
            if shape.config_rejection(op, arch) is None and shape._suits(op):
                for config in shape._pipelines(op, arch):
                    for turns in (True, False) if warpgroups > 1 else (False,):
                        yield from config.replace(turns=turns)._schedules(op, arch)

    def _block_counts(self, op: Attention, arch: Arch) -> list[int]:
        return [waves * arch.multiprocessors for waves in ((1, 2, 4, 8) if op.is_ragged else (1, 2, 3))]

    def _suits(self, op: Attention) -> bool:
        keys = max(1, op.sizes["seq_kv"])
        # A warpgroup without rows, or a tile that is longer than the keys, only multiplies zeros.
        if (self.warpgroups - 1) * MMA_ROWS >= op.seq_q * op.group or self.tile_keys >= keys + 16:
            return False
        # The bias is copied in whole panels.
        if self._bias_rows(op) > _SHORT_BIAS_ROWS and self.tile_keys % _PANEL and self.tile_keys < keys:
            return False
        return self.tile_keys >= min(keys, 64)

    def _pipelines(self, op: Attention, arch: Arch) -> Iterator["TiledAttention"]:
        """The ways to spend shared memory that no other beats in every respect."""
        most_stages = 4 if self.warpgroups > 1 else 6
        options = itertools.product(range(most_stages, 1, -1), (2, 1), (2, 1, 0))
        kept: list[tuple[int, int, int]] = []
        for option in options:
            config = self.replace(stages=option[0], query_stages=option[1], store_buffers=option[2])
            beaten = any(all(theirs >= ours for theirs, ours in zip(other, option, strict=True)) for other in kept)
            if not beaten and config._shared_memory(op).size <= arch.shared_memory:
                kept.append(option)
                yield config

    def variants(self, op: Attention, arch: Arch) -> Iterator["TiledAttention"]:
        # A counter evens out tiles of unequal length.
        tiles = max(self._tiles(op), self.splits)
        is_uneven = tiles > arch.multiprocessors and (op.causal or op.is_ragged)
        sections = list(self._sections(op, arch))
        counters = (True, False) if is_uneven else (False,)
        for counter, section in itertools.product(counters, sections):
            yield self.replace(counter=counter, section=section, overlap=True)
        yield self.replace(counter=counters[0], section=sections[0], overlap=False)

    def config_rejection(self, op: Attention, arch: Arch) -> str | None:
        if self.warpgroups not in _REGISTERS or self.tile_keys not in _TILE_KEYS:
            return "needs 1 to 3 warpgroups, and a tile_keys that is a multiple of 16 up to 256"
        held = 3 * self.tile_keys // 4 + round_up(op.sizes["head_dim_v"], 16) // 2 + tiling.row_registers(op)
        if held > self._registers(op)[1]:
            return "has more scores and accumulators than fit in registers"
        if self.query_stages not in (1, 2) or self.store_buffers > 2 or (self.turns and self.warpgroups == 1):
            return "needs 1 or 2 query_stages, at most 2 store_buffers, and several warpgroups to take turns"
        # One tile's keys are in use while the previous one's values are.
        if self.stages < 2 or self._shared_memory(op).size > arch.shared_memory:
            return "needs at least two stages, within shared memory"
        return self._schedule_rejection(op)

    def _step_clocks(self, op: Attention) -> float:
        depth, width = round_up(op.head_dim, 16), round_up(op.sizes["head_dim_v"], 16)
        scores = depth / 16 * hopper.instruction_clocks(self.tile_keys)
        products = scores + self.tile_keys * width / 32
        bias = COSTS["attention_copied_bias_clocks"] if self._bias_rows(op) else COSTS["attention_read_bias_clocks"]
        each_key = COSTS["attention_key_clocks"] + bias * bool(op.bias) + tiling.score_instructions(op) / 2
        softmax = self.tile_keys * each_key + COSTS["attention_softmax_clocks"]
        # One warpgroup's own chain from scores to weights, which the others have to cover.
        chain = scores + COSTS["attention_softmax_latency"] * softmax
        busiest = self.warpgroups * (max(products, softmax) + COSTS["attention_exposed"] * min(products, softmax))
        bubbles = COSTS["attention_bubbles"] * chain / self.warpgroups
        clocks = max(busiest, chain) + (bubbles + COSTS["attention_stage_clocks"] / (self.stages - 1))
        clocks *= COSTS["attention_without_turns"] if self.warpgroups > 1 and not self.turns else 1
        # A team waits for its copies, and then widens them.
        return slowest(clocks, 1000 + self.tile_keys * depth / 10) if op.kv_dtype else clocks

    def estimate(self, op: Attention, arch: Arch) -> float:
        tiles, mean, most, moved, partials = self.work(op, arch.multiprocessors)
        step = self._step_clocks(op)
        each = COSTS[f"attention_store_clocks_{0 if partials else self.store_buffers}"]
        between = COSTS["attention_tile_clocks"] + self.warpgroups * op.sizes["head_dim_v"] * each
        between += COSTS["attention_query_clocks"] * (self.query_stages == 1)
        waves = tiles / arch.multiprocessors
        if mean == most:
            waves = ceil_div(tiles, arch.multiprocessors)
        clocks = max(waves * (mean * step + between), most * step + between) + step
        # Reads are as fast as memory only if enough of them are under way.
        in_flight = (
            min(tiles, arch.multiprocessors) * self.stages * self.tile_keys * 2 * op.cache_type.bytes_for(op.head_dim)
        )
        bandwidth = min(arch.memory_bytes_per_us, in_flight / COSTS["attention_latency_us"])
        start = COSTS["attention_start_us"] + COSTS["attention_combine_us"] * (self.splits > 1)
        return start + slowest(clocks / arch.clocks_per_us, (moved + 2 * partials) / bandwidth)

    def plan(self, op: Attention, arch: Arch) -> KernelPlan:
        registers = self._registers(op)[0]
        constants = {
            "threads": 128 * self.warpgroups + (128 if registers or _gathers(op) else 32),
            "loader_threads": self._loader_threads(op),
            "box_keys": 0 if _gathers(op) else math.gcd(self.tile_keys, op.page_size or 0),
            "weight_type": FLOAT16 if op.kv_dtype else op.element_type,
            "registers": registers or (0, 0),
            "bias_rows": self._bias_rows(op),
            "notices": (_NOTICES, _NOTICE_BYTES),
            "shared_memory": self._shared_memory(op),
        }
        return KernelPlan(
            constants=tiling.shared_constants(op) | constants,
            alignments=tiling.alignments(op),
            workspace_size=WORKSPACE_ALIGNMENT * self.counter + self._partial_bytes(op),
        )

    @property
    def label(self) -> str:
        parts = {
            f"direct {MMA_ROWS * self.warpgroups}x{self.tile_keys}": True,
            f"stages {self.query_stages}/{self.stages}/{self.store_buffers}": True,
            "turns": self.turns,
            **self._schedule_label,
            "counter": self.counter,
            "no PDL": not self.overlap,
        }
        return ", ".join(part for part, applies in parts.items() if applies)
