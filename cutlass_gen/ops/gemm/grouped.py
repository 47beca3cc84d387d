"""`tiled` on groups of rows. Blocks find their tiles from the offsets, and a tile is only as tall as its rows need."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, Self

from cutlass_gen.core.target import Arch, Feature
from cutlass_gen.ops.config import MAX_BLOCKS, KernelPlan
from cutlass_gen.ops.gemm import direct
from cutlass_gen.ops.gemm.product import Product
from cutlass_gen.ops.gemm.tiled import ROWS, Tile, TiledGemm

_HEIGHTS = (8, 16, 32, 48, 64, 96, 128, 160, 192, 256)
_MOST_INSTRUCTIONS = 8  # Each has a main loop and a tensor map of its own.


@lru_cache(maxsize=4096)
def _multiplied_rows(op: Any, unit: int) -> int:
    return unit * int(op.tile_rows(unit))


@dataclass(frozen=True, eq=False)
class GroupedGemm(TiledGemm):
    form: ClassVar[str] = "grouped"
    headers: ClassVar[tuple[str, ...]] = ("gemm_grouped",)
    entries: ClassVar[tuple[str, ...]] = ("GroupedGemm",)
    run_time_fields: ClassVar[tuple[str, ...]] = ("band", "overlap", "wide_reads")
    style_fields: ClassVar[tuple[str, ...]] = ("pingpong", "transposed")

    def unit(self, op: Product) -> int:
        """Heights are multiples of it. 0 if none will do."""
        if not self.transposed:
            return self.tile_m if self.pingpong else self.tile_m // self.warpgroups
        least = max(direct.height_unit(op), 8 * self.cluster_n, self.tile_m / _MOST_INSTRUCTIONS)
        return next((own for own in (8, 16, 32) if own >= least and self.tile_m % own == 0), 0)

    def _mean_height(self, op: Product) -> float:
        return _multiplied_rows(op, self.unit(op)) / op.tile_rows(self.tile_m)

    def _accumulators_per_thread(self, op: Product) -> int:
        """With 4-bit weights, several loops need more room than one."""
        return super()._accumulators_per_thread(op) + 40 * (op.is_int4 and self.tile_n == ROWS[-1])

    def _could_share(self, op: Product, arch: Arch) -> bool:
        return False

    @classmethod
    def suits(cls, op: Product, arch: Arch) -> bool:
        return arch.has(Feature.WGMMA) and op.is_grouped

    @classmethod
    def kernel_rejection(cls, op: Product, arch: Arch) -> str | None:
        return direct.rejection(op, arch) if op.is_grouped else "takes only grouped products"

    @classmethod
    def _tiles_for(cls, op: Product) -> Iterator[Tile]:
        yield from itertools.product(ROWS, range(32, 257, 32), [False])
        yield from itertools.product(_HEIGHTS, ROWS, [True])

    def variants(self, op: Product, arch: Arch) -> Iterator[Self]:
        rows, _ = self._cluster_grid(op)
        # One wave of tiles reads the fewest bytes when it covers a square of the output.
        square = max(1, round(math.sqrt(arch.multiprocessors * self.tile_n / self.tile_m)))
        usual = self.replace(
            band=direct.even_group(rows, square) if rows > 1 else square, overlap=True, wide_reads=False
        )
        yield from (usual, usual.replace(overlap=False))
        yield usual.replace(band=2 * usual.band) if rows > usual.band else usual.replace(wide_reads=True)

    def config_rejection(self, op: Product, arch: Arch) -> str | None:
        if self.prefetch or self.early or self.cluster_m != 1 or self.cluster_n > (1 if op.gather else 2):
            return "takes no prefetch and no early, and only a cluster of 1x2, which cannot gather"
        if reason := super().config_rejection(op, arch):
            return reason
        if not self.unit(op):
            return f"needs a tile_m that is at most {_MOST_INSTRUCTIONS} times 8, 16 or 32, and not of 8 in a cluster"
        if (op.m // self.tile_m + op.batches) * self._cluster_grid(op)[1] * self.cluster_n > MAX_BLOCKS // 2:
            return "has too many tiles to count in 32 bits"
        return None

    def plan(self, op: Product, arch: Arch) -> KernelPlan:
        tiled = super().plan(op, arch)
        threads = {"threads": 128 * (self.warpgroups + 1)} if op.gather else {}
        return dataclasses.replace(tiled, constants={**tiled.constants, **threads})

    @property
    def _start_label(self) -> list[str]:
        return ["no PDL"] * (not self.overlap)
