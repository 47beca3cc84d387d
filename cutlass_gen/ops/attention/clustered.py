"""The `direct` kernel that decodes a few sequences in one launch: the warps of a cluster share one tile's keys."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

from cutlass_gen.core.arena import Arena, Buffer, lay_out
from cutlass_gen.core.sizes import ceil_div, even_part
from cutlass_gen.core.target import Arch, Feature, needs
from cutlass_gen.ops import occupancy
from cutlass_gen.ops.attention import tiling
from cutlass_gen.ops.attention.description import Attention
from cutlass_gen.ops.attention.mma import MmaAttention
from cutlass_gen.ops.config import CompileCost, Config, KernelPlan, slowest
from cutlass_gen.ops.mma import BANK_BYTES

_ROWS = 16
_WARPS, _CLUSTERS = (8, 4), (8, 4, 2, 1)
_TILE_KEYS, _STAGES = (16, 32, 64), (3, 2, 1)
_SHORT_CACHE = 4096  # In a batch of longer ones, one full sequence among short ones would get too few blocks.
_START_US, _LATENCY_US, _BLOCK_BYTES_PER_US = 3.5, 0.7, 40e3


def _pack(op: Attention) -> int:
    return even_part(op.group, _ROWS)


def _tiles(op: Attention, pack: int) -> int:
    return op.all_query_heads // op.group * ceil_div(op.group, pack) * ceil_div(op.seq_q, _ROWS // pack)


@dataclass(frozen=True, eq=False)
class ClusteredAttention(Config):
    backend: ClassVar[str] = "direct"
    form: ClassVar[str] = "clustered"
    headers: ClassVar[tuple[str, ...]] = ("attention_clustered",)
    entries: ClassVar[tuple[str, ...]] = ("ClusteredAttention",)
    compile_cost: ClassVar[CompileCost] = MmaAttention.compile_cost
    run_time_fields: ClassVar[tuple[str, ...]] = ("pack", "cluster", "overlap")
    balanced: ClassVar[bool] = False

    warps: int
    tile_keys: int
    stages: int
    pack: int = 1
    cluster: int = 1  # Blocks to a tile.
    overlap: bool = True

    @property
    def _warp(self) -> MmaAttention:
        """The block that does what each warp does here."""
        splits = self.warps * self.cluster
        return MmaAttention(1, _ROWS, self.tile_keys, self.stages, holds_queries=False, pack=self.pack, splits=splits)

    def _shared_memory(self, op: Attention) -> Arena:
        """Of one warp."""
        sizes = {"sums": _ROWS * 4 * op.sizes["head_dim_v"], "tops": _ROWS * 8}
        tiles = (Buffer(name, size, BANK_BYTES, last=0) for name, size in self._warp.tile_bytes(op).items())
        return lay_out(*tiles, *(Buffer(name, size, BANK_BYTES, first=1) for name, size in sizes.items()))

    def _shared_bytes(self, op: Attention) -> int:
        return self.warps * self._shared_memory(op).size

    def _resident(self, op: Attention, arch: Arch) -> int:
        return min(
            2, occupancy.blocks_that_fit(arch, 32 * self.warps, self._warp.registers(op), self._shared_bytes(op))
        )

    @classmethod
    def suits(cls, op: Attention, arch: Arch) -> bool:
        fixed = op.typical
        if not arch.has(Feature.WGMMA) or not 0 < fixed.seq_q * _pack(fixed) <= _ROWS:
            return False
        is_even = fixed.batch == 1 or fixed.seq_kv <= _SHORT_CACHE or not fixed.is_ragged
        return is_even and 0 < 2 * _tiles(fixed, _pack(fixed)) <= arch.multiprocessors

    @classmethod
    def kernel_rejection(cls, op: Attention, arch: Arch) -> str | None:
        return MmaAttention.kernel_rejection(op, arch) if arch.has(Feature.WGMMA) else needs(Feature.WGMMA)

    @classmethod
    def space(cls, op: Attention, arch: Arch) -> Iterator[Self]:
        """Each has the most stages that leave room for a block of the kernel before or after it."""
        pack = _pack(op)
        clusters = [own for own in _CLUSTERS if own * _tiles(op, pack) <= 2 * arch.multiprocessors][:2]
        for warps, tile_keys in itertools.product(_WARPS, _TILE_KEYS):
            shapes = (cls(warps, tile_keys, stages, pack) for stages in _STAGES)
            if deepest := next((own for own in shapes if arch.blocks_that_fit(own._shared_bytes(op)) > 1), None):
                yield from (deepest.replace(cluster=cluster) for cluster in clusters)

    def variants(self, op: Attention, arch: Arch) -> Iterator[Self]:
        yield from (self.replace(overlap=overlap) for overlap in (True, False))

    def carries_over(self, op: Attention, arch: Arch) -> bool:
        return self.suits(op, arch)

    def config_rejection(self, op: Attention, arch: Arch) -> str | None:
        if self.warps not in _WARPS or self.cluster not in _CLUSTERS:
            return "needs 4 or 8 warps, and a cluster of 1, 2, 4 or 8"
        if reason := self._warp.config_rejection(op, arch):
            return reason
        return (
            "needs its warps' stages to fit in shared memory" if self._shared_bytes(op) > arch.shared_memory else None
        )

    def estimate(self, op: Attention, arch: Arch) -> float:
        work, blocks = self._warp.work(op, workers=1), _tiles(op, self.pack) * self.cluster
        key_bytes = op.cache_type.bytes_for(op.head_dim + op.sizes["head_dim_v"])
        in_flight = self.warps * max(0.5, self.stages - 1) * self.tile_keys * key_bytes
        each = min(_BLOCK_BYTES_PER_US, in_flight / _LATENCY_US)
        rate = min(arch.memory_bytes_per_us, min(blocks, arch.multiprocessors) * each)
        together = self.warps * ceil_div(blocks, arch.multiprocessors)
        clocks = work.most_steps * self._warp.step_cost(op, arch).clocks(together)
        return _START_US + slowest(clocks / arch.clocks_per_us, work.bytes / rate)

    def plan(self, op: Attention, arch: Arch) -> KernelPlan:
        own = {"resident": self._resident(op, arch), "shared_memory": self._shared_memory(op)}
        return KernelPlan({**self._warp.plan(op, arch).constants, **own}, tiling.alignments(op))

    @property
    def label(self) -> str:
        parts = {
            f"direct clustered {_ROWS}x{self.tile_keys}": True,
            f"{self.warps} warps": True,
            f"{self.stages} stage(s)": True,
            f"{self.pack} heads a tile": self.pack > 1,
            f"cluster {self.cluster}": self.cluster > 1,
            "no PDL": not self.overlap,
        }
        return ", ".join(part for part, applies in parts.items() if applies)
