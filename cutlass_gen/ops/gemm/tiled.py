"""The main `direct` kernel: persistent blocks, in which one warp loads tiles and warpgroups multiply them."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial
from typing import Any, ClassVar, Self

from cutlass_gen.core.arena import Arena, Buffer, lay_out
from cutlass_gen.core.sizes import ceil_div, round_up
from cutlass_gen.core.target import Arch
from cutlass_gen.core.tensor import DType
from cutlass_gen.ops import hopper
from cutlass_gen.ops.config import MAX_BLOCKS, CompileCost, Config, KernelPlan, slowest
from cutlass_gen.ops.gemm import direct
from cutlass_gen.ops.gemm.product import Product
from cutlass_gen.ops.hopper import COSTS, LINE_BYTES, MMA_ROWS

_ROWS = (64, 128, 192, 256)
_CLUSTERS = ((1, 1), (1, 2), (2, 1))
_MAX_STAGES = 12
_SHORT_STEPS = 32  # Only a shorter kernel gains by leaving room for the next.
_LATE_STARTS = (
    *({"overlap": True, "prefetch": steps, "early": False} for steps in (4, 2, 0, 8)),
    {"overlap": False, "prefetch": 0, "early": False},
)
_EARLY_STARTS = tuple({"overlap": True, "prefetch": steps, "early": True} for steps in (_SHORT_STEPS, 8))


@cache
def _shared_memory(tile_m: int, tile_n: int, warpgroups: int, store_bytes: int, stages: int) -> Arena:
    return lay_out(
        Buffer("stages", stages * (tile_m + tile_n) * LINE_BYTES, hopper.SWIZZLE_ALIGNMENT),
        # Each multiplying warp alternates between two buffers of 16 rows.
        Buffer("staging", warpgroups * 4 * 2 * 16 * store_bytes, hopper.SWIZZLE_ALIGNMENT),
        Buffer("barriers", 2 * stages * hopper.BARRIER_BYTES, hopper.BARRIER_BYTES),
    )


@dataclass(frozen=True, eq=False)
class TiledGemm(Config):
    backend: ClassVar[str] = "direct"
    form: ClassVar[str] = "tiled"
    headers: ClassVar[tuple[str, ...]] = ("gemm_tiled",)
    entries: ClassVar[tuple[str, ...]] = ("TiledGemm",)
    compile_cost: ClassVar[CompileCost] = hopper.COMPILE_COST
    run_time_fields: ClassVar[tuple[str, ...]] = ("band", "overlap", "prefetch", "early")

    tile_m: int
    tile_n: int
    cluster_m: int
    cluster_n: int
    pingpong: bool  # Two warpgroups take whole tiles in turn, so one's epilogue hides behind the other's products.
    stages: int
    store_bytes: int  # The width of the strips in which a tile is stored.
    band: int = 8  # Tiles are visited column by column within raster groups of this many cluster rows.
    overlap: bool = True  # PDL: blocks may start while the stream's previous kernel drains.
    prefetch: int = 0  # Steps fetched into L2 during that wait.
    early: bool = False  # The next kernel may start as soon as this one has, not only after its last load.
    transposed: bool = False  # The instruction's rows run along n, so that tile_m can follow m closely.

    @cached_property
    def _sides(self) -> tuple[int, int]:
        """The tile's rows and columns as the instruction sees them."""
        return (self.tile_n, self.tile_m) if self.transposed else (self.tile_m, self.tile_n)

    @cached_property
    def warpgroups(self) -> int:
        rows, _ = self._sides
        return 2 if self.pingpong or rows == 256 else rows // MMA_ROWS

    def _accumulators_per_thread(self, op: Product) -> int:
        """Promoted accumulators pass through registers of their own, 64 rows at a time."""
        rows, columns = self._sides
        own_rows = rows if self.pingpong else rows // self.warpgroups
        return (own_rows + MMA_ROWS * op.promotes_accumulators) * columns // 128

    @cached_property
    def shared_memory(self) -> Arena:
        return _shared_memory(self.tile_m, self.tile_n, self.warpgroups, self.store_bytes, self.stages)

    def _could_share(self, op: Product, arch: Arch) -> bool:
        """Two blocks on a multiprocessor gain something only if the second is the next kernel's."""
        return self.warpgroups == 1 and self._tiles(op) <= arch.multiprocessors and direct.steps(op) < _SHORT_STEPS

    def _shares(self, op: Product, arch: Arch) -> bool:
        return self._could_share(op, arch) and hopper.blocks_that_fit(self.shared_memory.size) > 1

    def _cluster_grid(self, op: Product) -> tuple[int, int]:
        return ceil_div(op.m, self.tile_m * self.cluster_m), ceil_div(op.n, self.tile_n * self.cluster_n)

    def _tiles(self, op: Product) -> int:
        return math.prod((op.batches, *self._cluster_grid(op), self.cluster_m, self.cluster_n))

    @classmethod
    def kernel_rejection(cls, op: Product, arch: Arch) -> str | None:
        return direct.rejection(op, arch) or direct.store_rejection(op)

    @classmethod
    def space(cls, op: Product, arch: Arch) -> Iterator[Self]:
        for shape in (shape for tile in _tiles_for(op.m) for shape in _shapes(cls, *tile, op.output_type)):
            if shape.config_rejection(op, arch) is None and shape._suits(op, arch):
                for resident in (1, 2) if shape._could_share(op, arch) else (1,):
                    yield from (next(config.variants(op, arch)) for config in _pipelines(shape, resident))

    def _suits(self, op: Product, arch: Arch) -> bool:
        # A tile or cluster that is half outside the matrix multiplies zeros.
        if self.tile_m * self.cluster_m >= max(2 * op.m, 65) or self.tile_n * self.cluster_n >= max(2 * op.n, 17):
            return False
        # An operand of the output's shape takes registers for two strips, so the largest tiles would spill.
        if self._accumulators_per_thread(op) > 160 and op.reads_matrix_operand:
            return False
        # With one tile a block, the second warpgroup of a ping-pong would idle.
        return not self.pingpong or self._tiles(op) > arch.multiprocessors

    def variants(self, op: Product, arch: Arch) -> Iterator[Self]:
        rows, _ = self._cluster_grid(op)
        # One wave of tiles reads the fewest bytes when it covers a square of the output.
        square = round(math.sqrt(arch.multiprocessors * self.tile_m * self.tile_n) / (self.tile_m * self.cluster_m))
        first, starts = _even_group(rows, square), _EARLY_STARTS if self._shares(op, arch) else _LATE_STARTS
        yield from (self.replace(band=first, **start) for start in starts)
        # Even in a single wave the order counts, since it decides which multiprocessors read the same lines.
        others = (_even_group(rows, 2 * square if self._tiles(op) > arch.multiprocessors else 2), 1)
        yield from (self.replace(band=band, **starts[0]) for band in dict.fromkeys(others) if band != first)

    def config_rejection(self, op: Product, arch: Arch) -> str | None:
        rows, columns = self._sides
        # A block loads whole swizzle patterns of `a`, and an upright tile is stored 16 columns at a time.
        unit = max(direct.height_unit(op), 8 * self.cluster_n) if self.transposed else 16
        if rows not in _ROWS or columns not in range(unit, 257, unit):
            tall, wide = ("tile_n", "tile_m") if self.transposed else ("tile_m", "tile_n")
            return f"needs a {tall} of 64, 128, 192 or 256, and a {wide} that is a multiple of {unit} up to 256"
        if self.transposed and op.output_type.bits != 16:
            return "can be transposed only for a 16-bit out_dtype"
        if (self.cluster_m, self.cluster_n) not in _CLUSTERS:
            return "needs a cluster of 1x1, 2x1 or 1x2"
        # A thread has 232 registers, or 160 in a block of three warpgroups.
        if self._accumulators_per_thread(op) > (96 if self.warpgroups == 3 else 192) or (self.pingpong and rows > 128):
            return "has more accumulators than fit in registers"
        strip = op.output_type.elements_in(self.store_bytes)
        if self.store_bytes not in (32, 64, 128) or strip < 16 or self.tile_n % strip:
            return "needs store_bytes of 32, 64 or 128 that hold at least 16 columns and divide tile_n"
        # A stage is released only once the next one's products have been issued.
        if self.stages < 2 or self.shared_memory.size > arch.shared_memory:
            return "needs at least two stages, within shared memory"
        if self.band < 1:
            return "needs a band of at least 1"
        if self._tiles(op) > MAX_BLOCKS // 2:
            return "has too many tiles to count in 32 bits"
        return None

    def estimate(self, op: Product, arch: Arch) -> float:
        tiles = self._tiles(op)
        waves = ceil_div(tiles, arch.multiprocessors)
        busy = tiles / (waves * arch.multiprocessors)
        products = direct.steps(op) * direct.step_clocks(*self._sides, busy, self.stages - 1)
        if op.promotes_accumulators:
            # A warpgroup's additions hide only behind the products of another that shares its tile.
            is_alone = self.pingpong or self.warpgroups == 1
            products *= COSTS["tiled_promotion_alone"] if is_alone else COSTS["tiled_promotion_shared"]
        each = COSTS["tiled_store_clocks"] + COSTS["tiled_strip_clocks"] * LINE_BYTES / self.store_bytes
        each += COSTS["tiled_instruction_clocks"] * op.fused.instructions
        if op.reads_matrix_operand:
            each += COSTS["tiled_transposed_operand_clocks"] if self.transposed else COSTS["tiled_operand_clocks"]
        finish = COSTS["tiled_finish_clocks"] + self.tile_m * self.tile_n * each / 128
        exposed = 1 + COSTS["tiled_pingpong_exposed"] * (waves - 1) if self.pingpong else waves
        clocks = waves * max(products, finish) + exposed * min(products, finish)
        memory = direct.memory_microseconds(op, arch, busy, op.m > self.tile_m * self.cluster_m)
        memory *= COSTS["tiled_transposed_memory"] if self.transposed else 1
        leaves_room = 2 * tiles <= arch.multiprocessors
        start = COSTS["tiled_early_start_us"] if self._shares(op, arch) else direct.start_microseconds(leaves_room)
        start += COSTS["tiled_cluster_start_us"] * (self.cluster_m * self.cluster_n - 1)
        return start + slowest(clocks / arch.clocks_per_us, memory)

    def plan(self, op: Product, arch: Arch) -> KernelPlan:
        # Registers move from the loader to the multipliers only between whole warpgroups.
        registers = {2: (40, 232), 3: (32, 160)}.get(self.warpgroups)
        return KernelPlan(
            constants={
                "warpgroups": self.warpgroups,
                "threads": 128 * self.warpgroups + (128 if registers else 32),
                "registers": registers or (0, 0),
                "shared_memory": self.shared_memory,
            },
            alignments=op.operand_alignments(2) | dict.fromkeys((*op.main_inputs, "out"), hopper.TMA_ALIGNMENT),
        )

    @property
    def label(self) -> str:
        parts = [f"direct {self.tile_m}x{self.tile_n}", f"{self.stages} stages"]
        parts += [f"cluster {self.cluster_m}x{self.cluster_n}"] * (self.cluster_m * self.cluster_n > 1)
        parts += ["ping-pong"] * self.pingpong + ["transposed"] * self.transposed
        parts += [f"{self.store_bytes}-byte stores"] * (self.store_bytes < LINE_BYTES)
        parts += [f"raster group {self.band}", direct.start_label(self.overlap, self.prefetch)]
        return ", ".join(parts + ["early"] * self.early)


def _even_group(rows: int, near: int) -> int:
    return max(1, ceil_div(rows, max(1, round(rows / max(1, near)))))


def _tiles_for(m: int) -> Iterator[tuple[int, int, bool]]:
    """Their heights and widths, and whether they are transposed. Those that are share m evenly."""
    yield from itertools.product(_ROWS, range(16, 257, 16), [False])
    even = {round_up(ceil_div(m, ceil_div(m, most)), unit) for unit in (8, 16) for most in range(32, 257, unit)}
    yield from itertools.product(sorted(even), _ROWS, [True])


@cache
def _shapes(kernel: Any, tile_m: int, tile_n: int, transposed: bool, output: DType) -> list[Any]:
    store_bytes = math.gcd(LINE_BYTES, output.bytes_for(tile_n))
    make = partial(kernel, tile_m, tile_n, stages=2, store_bytes=store_bytes, transposed=transposed)
    return [make(*cluster, pingpong) for cluster in _CLUSTERS for pingpong in (False, True)]


@lru_cache(maxsize=None, typed=True)
def _pipelines(shape: TiledGemm, resident: int) -> list[Any]:
    """The deepest pipeline of which so many fit and, where that is short, a deeper one bought with narrower stores."""

    def deepest(store_bytes: int) -> int:
        layout = partial(_shared_memory, shape.tile_m, shape.tile_n, shape.warpgroups, store_bytes)
        return hopper.deepest_pipeline(layout, _MAX_STAGES, resident)

    wide = deepest(shape.store_bytes)
    found = [shape.replace(stages=wide)] if wide else []
    if shape.store_bytes == LINE_BYTES and wide <= 4 and (narrow := deepest(LINE_BYTES // 2)) > wide:
        found.append(shape.replace(stages=narrow, store_bytes=LINE_BYTES // 2))
    return found
