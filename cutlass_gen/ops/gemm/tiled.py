"""The main `direct` kernel: persistent blocks, in which one warp loads tiles and warpgroups multiply them."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial
from typing import Any, ClassVar, Self

from cutlass_gen.core.arena import Arena, Buffer, lay_out
from cutlass_gen.core.sizes import ceil_div, even_part, round_up
from cutlass_gen.core.target import Arch
from cutlass_gen.core.tensor import DType
from cutlass_gen.ops import hopper
from cutlass_gen.ops.config import DIRECT_COMPILE_COST, MAX_BLOCKS, CompileCost, KernelPlan, slowest
from cutlass_gen.ops.costs import COSTS
from cutlass_gen.ops.gemm import direct
from cutlass_gen.ops.gemm.description import SCALE_BLOCK
from cutlass_gen.ops.gemm.packing import PackingGemm
from cutlass_gen.ops.gemm.product import Product
from cutlass_gen.ops.hopper import LINE_BYTES, MMA_ROWS

Tile = tuple[int, int, bool]  # Its height and width, and whether it is transposed.

ROWS = (64, 128, 192, 256)
_PAIRS = ((1, 1), (1, 2), (2, 1))
_CLUSTERS = (*_PAIRS, (2, 2), (1, 4), (4, 1), (2, 4), (4, 2))
_MAX_STAGES = 12
_SHORT_STEPS = 32  # Only a shorter kernel gains by leaving room for the next.
_LATE_STARTS = (
    *({"overlap": True, "prefetch": steps, "early": False} for steps in (4, 2, 0, 8)),
    {"overlap": False, "prefetch": 0, "early": False},
)
_EARLY_STARTS = tuple({"overlap": True, "prefetch": steps, "early": True} for steps in (_SHORT_STEPS, 8))


@cache
def _shared_memory(stage_bytes: int, warpgroups: int, store_bytes: int, stages: int) -> Arena:
    return lay_out(
        Buffer("stages", stages * stage_bytes, hopper.SWIZZLE_ALIGNMENT),
        # Each multiplying warp alternates between two buffers of 16 rows.
        Buffer("staging", warpgroups * 4 * 2 * 16 * store_bytes, hopper.SWIZZLE_ALIGNMENT),
        Buffer("barriers", 2 * stages * hopper.BARRIER_BYTES, hopper.BARRIER_BYTES),
    )


@dataclass(frozen=True, eq=False)
class TiledGemm(PackingGemm):
    backend: ClassVar[str] = "direct"
    form: ClassVar[str] = "tiled"
    headers: ClassVar[tuple[str, ...]] = ("gemm_tiled",)
    entries: ClassVar[tuple[str, ...]] = ("TiledGemm",)
    compile_cost: ClassVar[CompileCost] = DIRECT_COMPILE_COST
    run_time_fields: ClassVar[tuple[str, ...]] = ("band", "overlap", "prefetch", "early", "wide_reads")
    style_fields: ClassVar[tuple[str, ...]] = ("pingpong",)
    swaps: ClassVar[bool] = False

    tile_m: int
    tile_n: int  # In a gated product, half of these columns are the gate's.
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
    plain_stores: bool = False  # Threads store the output, since TMA cannot address it.
    pack_a: bool = False
    pack_b: bool = False
    in_parts: bool = False
    wide_reads: bool = False  # L2 fetches b from memory 256 bytes at a time.
    step_k: int = 0

    @cached_property
    def _sides(self) -> tuple[int, int]:
        """The tile's rows and columns as the instruction sees them."""
        return (self.tile_n, self.tile_m) if self.transposed else (self.tile_m, self.tile_n)

    @cached_property
    def warpgroups(self) -> int:
        rows, _ = self._sides
        return 2 if self.pingpong or rows == 256 else rows // MMA_ROWS

    def _accumulators_per_thread(self, op: Product) -> int:
        """Promoted accumulators pass through registers of their own, 64 rows at a time. So do parts and weights."""
        rows, columns = self._sides
        own_rows = rows if self.pingpong else rows // self.warpgroups
        scales = 3 * columns // 4 if op.is_block_scaled and self.transposed else 0
        return (
            (own_rows + MMA_ROWS * direct.promotes(op)) * columns // 128 + 32 * (self.in_parts or op.is_int4) + scales
        )

    def shared_memory(self, op: Product) -> Arena:
        return _shared_memory(self.stage_bytes(op), self.warpgroups, self.store_bytes, self.stages)

    def _scale_run(self, op: Product) -> int:
        """Columns of an upright tile that are sure to lie within one block of scales. 0 where that does not matter."""
        if self.transposed or not op.is_block_scaled:
            return 0
        return math.gcd(SCALE_BLOCK, self.tile_n // op.sums_per_output, op.n * op.gated)

    def _could_share(self, op: Product, arch: Arch) -> bool:
        """Two blocks on a multiprocessor gain something only if the second is the next kernel's."""
        return self.warpgroups == 1 and self._tiles(op) <= arch.multiprocessors and self._steps(op) < _SHORT_STEPS

    def _shares(self, op: Product, arch: Arch) -> bool:
        return self._could_share(op, arch) and arch.blocks_that_fit(self.shared_memory(op).size) > 1

    def _cluster_grid(self, op: Product) -> tuple[int, int]:
        """Of the tallest product."""
        return ceil_div(op.tallest, self.tile_m * self.cluster_m), ceil_div(
            direct.columns(op), self.tile_n * self.cluster_n
        )

    def _tiles(self, op: Product) -> int:
        return op.tile_rows(self.tile_m * self.cluster_m) * self._cluster_grid(op)[1] * self.cluster_m * self.cluster_n

    def _mean_height(self, op: Product) -> float:
        """Of the rows that a tile multiplies."""
        return self.tile_m

    def _places(self, arch: Arch) -> int:
        return hopper.places_for_clusters(arch, self.cluster_m * self.cluster_n)

    def _steps(self, op: Product) -> int:
        """Of one tile."""
        return self.all_steps(op)

    @classmethod
    def _stored(cls, op: Product) -> tuple[DType, int]:
        """The type that it stores, and how many accumulators go into one element."""
        return op.output_type, op.sums_per_output

    @classmethod
    def kernel_rejection(cls, op: Product, arch: Arch) -> str | None:
        return direct.rejection(op, arch)

    @classmethod
    def space(cls, op: Product, arch: Arch) -> Iterator[Self]:
        plain_stores = direct.store_rejection(op) is not None
        for shape in cls._legal_shapes(op, arch, cls._tiles_for(op), (False, True), plain_stores):
            for resident in (1, 2) if shape._could_share(op, arch) else (1,):
                yield from (next(config.variants(op, arch)) for config in shape._pipelines(op, resident))

    @classmethod
    def _tiles_for(cls, op: Product) -> Iterator[Tile]:
        """Those that are transposed share m evenly."""
        yield from itertools.product(ROWS, range(16, 257, 16), [False])
        even = {round_up(even_part(op.m, most), unit) for unit in (8, 16) for most in range(32, 257, unit)}
        yield from itertools.product(sorted(even), ROWS, [True])

    @classmethod
    def _legal_shapes(
        cls, op: Product, arch: Arch, tiles: Iterable[Tile], pingpongs: tuple[bool, ...], plain_stores: bool
    ) -> Iterator[Self]:
        stored, columns, packing = cls._stored(op), direct.columns(op), cls.least_packing(op)
        for tile, step_k in itertools.product(tiles, cls.step_choices(op)):
            # Larger clusters leave multiprocessors out, so they pay only where one wave does not need them all.
            clusters = _CLUSTERS if op.batches * op.m * columns < tile[0] * tile[1] * arch.multiprocessors else _PAIRS
            for shape in _shapes(
                cls, tile, *stored, clusters, pingpongs, plain_stores=plain_stores, step_k=step_k, **packing
            ):
                if shape._suits(op, arch) and shape.config_rejection(op, arch) is None:
                    yield shape

    def _pipelines(self, op: Product, resident: int) -> list[Self]:
        return _pipelines(self, self.stage_bytes(op), resident)

    def _suits(self, op: Product, arch: Arch) -> bool:
        # A tile or cluster that is half outside the matrix multiplies zeros.
        if self.tile_m * self.cluster_m >= max(2 * op.tallest, 65):
            return False
        if self.tile_n * self.cluster_n >= max(2 * direct.columns(op), 65):
            return False
        if self.cluster_m * self.cluster_n > 2 and self._tiles(op) > self._places(arch):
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
        first, starts = direct.even_group(rows, square), _EARLY_STARTS if self._shares(op, arch) else _LATE_STARTS
        usual = self.replace(band=first, wide_reads=False, **starts[0])
        yield from (usual.replace(**start) for start in starts)
        # Even in a single wave the order counts, since it decides which multiprocessors read the same lines.
        others = (direct.even_group(rows, 2 * square if self._tiles(op) > arch.multiprocessors else 2), 1)
        yield from (usual.replace(band=band) for band in dict.fromkeys(others) if band != first)
        if rows == 1 and self._tiles(op) > arch.multiprocessors:  # Then b is one long stream.
            yield usual.replace(wide_reads=True)

    def config_rejection(self, op: Product, arch: Arch) -> str | None:
        rows, columns = self._sides
        # An upright tile is stored 16 columns at a time.
        unit = direct.height_unit(op) if self.transposed else 16
        if rows not in ROWS or columns not in range(unit, 257, unit):
            tall, wide = ("tile_n", "tile_m") if self.transposed else ("tile_m", "tile_n")
            return f"needs a {tall} of 64, 128, 192 or 256, and a {wide} that is a multiple of {unit} up to 256"
        if (self.cluster_m, self.cluster_n) not in _CLUSTERS:
            return "needs a cluster of at most 8 blocks, with sides of 1, 2 or 4"
        # A block loads whole swizzle patterns, and of a gated product as many for the gate as for the up projection.
        if self.tile_m % (8 * self.cluster_n) or self.tile_n % (op.sums_per_output * max(16, 8 * self.cluster_m)):
            return "needs tiles of which each block of the cluster loads a multiple of 8 rows, or 16 of a gated b"
        if op.is_int4 and (not self.transposed or self.cluster_m > 1):
            return "needs to be transposed for 4-bit weights, with a cluster_m of 1"
        if 0 < self._scale_run(op) < 8:
            return "needs to be transposed for block scales on a gated product whose n is no multiple of 8"
        if reason := self.step_rejection(op):
            return reason
        # A thread has 232 registers, or 160 in a block of three warpgroups.
        if self._accumulators_per_thread(op) > (96 if self.warpgroups == 3 else 192) or (self.pingpong and rows > 128):
            return "has more accumulators than fit in registers"
        stored, sums = self._stored(op)
        strip, width = stored.elements_in(self.store_bytes), self.tile_n // (1 if self.transposed else sums)
        if self.store_bytes not in (32, 64, 128) or not 16 <= strip <= 64 or width % strip:
            return "needs store_bytes of 32, 64 or 128 that hold 16 to 64 columns and divide the tile"
        # A stage is released only once the next one's products have been issued.
        if self.stages < 2 or self.shared_memory(op).size > arch.shared_memory:
            return "needs at least two stages, within shared memory"
        if self.band < 1:
            return "needs a band of at least 1"
        if self._tiles(op) > MAX_BLOCKS // 2:
            return "has too many tiles to count in 32 bits"
        return self._output_rejection(op) or self.packing_rejection(op)

    def _output_rejection(self, op: Product) -> str | None:
        if self.transposed and (op.output_type.bits != 16 or self.plain_stores or self.in_parts):
            return "can be transposed only for a 16-bit out_dtype, without plain_stores and in_parts"
        # Only TMA's interleaving gives a thread both halves on the instruction's 64-row side.
        if self.transposed and op.gated and not (op.transpose_b or self.pack_b):
            return "can be transposed for a gated product only with transpose_b or pack_b"
        reason = None if self.plain_stores else direct.store_rejection(op)
        return reason and f"{reason}, or plain_stores"

    def _epilogue_clocks(self, op: Product) -> float:
        """For 128 accumulators."""
        each = COSTS["tiled_store_clocks"] + COSTS["tiled_strip_clocks"] * LINE_BYTES / self.store_bytes
        each += COSTS["tiled_plain_store_clocks"] * self.plain_stores
        each += COSTS["tiled_instruction_clocks"] * op.fused.instructions
        if op.reads_matrix_operand:
            each += COSTS["tiled_transposed_operand_clocks"] if self.transposed else COSTS["tiled_operand_clocks"]
        if direct.row_alignments(op)[2] < LINE_BYTES:
            each *= COSTS["tiled_stores_across_lines"]
        return each / op.sums_per_output

    def estimate(self, op: Product, arch: Arch) -> float:
        tiles = self._tiles(op)
        waves = ceil_div(tiles, self._places(arch))
        busy = tiles / (waves * arch.multiprocessors)
        sides = direct.Side(self._mean_height(op), self.cluster_n), direct.Side(self.tile_n, self.cluster_m)
        at_once = 1 if self.pingpong else self.warpgroups
        products = self._steps(op) * self.step_clocks(op, *sides, self.transposed, busy, self.stages - 1, at_once)
        if direct.promotes(op):
            # A warpgroup's additions hide only behind the products of another that shares its tile.
            products *= COSTS["tiled_promotion_alone"] if at_once == 1 else COSTS["tiled_promotion_shared"]
            products *= COSTS["tiled_transposed_scales"] if op.is_block_scaled and self.transposed else 1
        products *= COSTS["tiled_pingpong_products"] if self.pingpong else 1
        finish = COSTS["tiled_finish_clocks"] + sides[0].rows * self.tile_n * self._epilogue_clocks(op) / 128
        exposed = 1 + COSTS["tiled_pingpong_exposed"] * (waves - 1) if self.pingpong else waves
        clocks = waves * max(products, finish) + exposed * min(products, finish)
        memory = direct.memory_microseconds(op, arch, busy, op.tallest > self.tile_m * self.cluster_m)
        memory *= COSTS["tiled_early_memory"] if self._shares(op, arch) else 1
        leaves_room = 2 * tiles <= arch.multiprocessors
        start = COSTS["tiled_early_start_us"] if self._shares(op, arch) else direct.start_microseconds(leaves_room)
        start += COSTS["tiled_cluster_start_us"] * (self.cluster_m * self.cluster_n > 1)
        start += self.packing_microseconds(op, arch)
        drain = COSTS["tiled_finish_clocks"] / arch.clocks_per_us  # Nothing is left to load meanwhile.
        return start + slowest(clocks / arch.clocks_per_us - drain, memory) + drain

    def plan(self, op: Product, arch: Arch) -> KernelPlan:
        # Registers move from the loader to the multipliers only between whole warpgroups.
        registers = {2: (40, 232), 3: (32, 160)}.get(self.warpgroups)
        out = op.output_type.item_bytes if self.plain_stores else hopper.TMA_ALIGNMENT
        return KernelPlan(
            constants={
                "warpgroups": self.warpgroups,
                "threads": 128 * self.warpgroups + (128 if registers else 32),
                "scale_run": self._scale_run(op),
                "registers": registers or (0, 0),
                "shared_memory": self.shared_memory(op),
            },
            alignments=op.operand_alignments(1 if self.plain_stores else 2) | self.input_alignments(op) | {"out": out},
            workspace_size=self.copied_bytes(op),
        )

    @property
    def label(self) -> str:
        parts = [f"direct {self.tile_m}x{self.tile_n}", f"{self.stages} stages"]
        parts += [f"cluster {self.cluster_m}x{self.cluster_n}"] * (self.cluster_m * self.cluster_n > 1)
        parts += ["ping-pong"] * self.pingpong + ["transposed"] * self.transposed
        parts += [f"{self.store_bytes}-byte stores"] * (self.store_bytes < LINE_BYTES)
        parts += ["plain stores"] * self.plain_stores + self.packing_label
        parts += [f"raster group {self.band}", *self._start_label]
        return ", ".join(parts + ["wide reads"] * self.wide_reads)

    @property
    def _start_label(self) -> list[str]:
        return [direct.start_label(self.overlap, self.prefetch), *["early"] * self.early]


@cache
def _shapes(
    kernel: Any,
    tile: Tile,
    stored: DType,
    sums: int,
    clusters: Iterable[tuple[int, int]],
    pingpongs: tuple[bool, ...],
    **fields: int,
) -> list[Any]:
    tile_m, tile_n, transposed = tile
    store_bytes = math.gcd(LINE_BYTES, stored.bytes_for(64), stored.bytes_for(tile_n if transposed else tile_n // sums))
    make = partial(kernel, tile_m, tile_n, stages=2, store_bytes=store_bytes, transposed=transposed, **fields)
    return [make(*cluster, pingpong) for cluster in clusters for pingpong in pingpongs]


@lru_cache(maxsize=None, typed=True)
def _pipelines(shape: TiledGemm, stage_bytes: int, resident: int) -> list[Any]:
    """The deepest pipeline of which so many fit and, where that is short, a deeper one bought with narrower stores."""

    def deepest(store_bytes: int) -> int:
        layout = partial(_shared_memory, stage_bytes, shape.warpgroups, store_bytes)
        return hopper.deepest_pipeline(layout, _MAX_STAGES, resident)

    wide = deepest(shape.store_bytes)
    found = [shape.replace(stages=wide)] if wide else []
    if shape.store_bytes == LINE_BYTES and wide <= 4 and (narrow := deepest(LINE_BYTES // 2)) > wide:
        found.append(shape.replace(stages=narrow, store_bytes=LINE_BYTES // 2))
    return found
