"""The `direct` kernel for few rows: `b` takes the 64-row side of the instruction, and a cluster splits k."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import ClassVar, Self

from cutlass_gen.core.arena import Arena, Buffer, lay_out
from cutlass_gen.core.sizes import ceil_div, round_up
from cutlass_gen.core.target import Arch
from cutlass_gen.ops import hopper
from cutlass_gen.ops.config import DIRECT_COMPILE_COST, MAX_BLOCKS, CompileCost, KernelPlan, slowest
from cutlass_gen.ops.costs import COSTS
from cutlass_gen.ops.gemm import direct
from cutlass_gen.ops.gemm.packing import PackingGemm
from cutlass_gen.ops.gemm.product import Product, vector_width
from cutlass_gen.ops.hopper import MMA_ROWS

_HEIGHTS = (8, 16, 32, 48, 64, 96, 128, 192, 256)
_SPLITS = range(1, 9)  # Larger clusters are not portable.
_MAX_STAGES = 16
_WIDTHS_AND_RESIDENTS = ((64, 1), (64, 2), (64, 3), (128, 1), (128, 2))
_PREFETCHES = (4, 2, 8)
_INT4_PREFETCHES = (2, 1, 0, 4)  # Each step is several boxes, which delay the first loads.
_MOST_INT4_REGISTERS = 140  # For sums and widened weights, with two warpgroups. With more, ptxas serialises WGMMA.
_PADDING = 4  # Floats after each row of partial sums, which spread a warp's writes over all banks.


@cache
def _shared_memory(tile_m: int, tile_n: int, stage_bytes: int, stages: int) -> Arena:
    return lay_out(
        Buffer("stages", stages * stage_bytes, hopper.SWIZZLE_ALIGNMENT, last=0),
        Buffer("partials", tile_m * (tile_n + _PADDING) * 4, 16, first=1),
        Buffer("barriers", 2 * stages * hopper.BARRIER_BYTES, hopper.BARRIER_BYTES),
    )


@dataclass(frozen=True, eq=False)
class SwappedGemm(PackingGemm):
    backend: ClassVar[str] = "direct"
    form: ClassVar[str] = "swapped"
    headers: ClassVar[tuple[str, ...]] = ("gemm_swapped",)
    entries: ClassVar[tuple[str, ...]] = ("SwappedGemm",)
    compile_cost: ClassVar[CompileCost] = DIRECT_COMPILE_COST
    run_time_fields: ClassVar[tuple[str, ...]] = ("splits", "overlap", "prefetch")
    swaps: ClassVar[bool] = True

    tile_m: int
    tile_n: int
    stages: int
    splits: int = 1
    overlap: bool = True  # PDL: blocks may start while the stream's previous kernel drains.
    prefetch: int = 0  # Steps fetched into L2 during that wait.
    pack_a: bool = False
    pack_b: bool = False
    in_parts: bool = False
    step_k: int = 0

    def shared_memory(self, op: Product) -> Arena:
        return _shared_memory(self.tile_m, self.tile_n, self.stage_bytes(op), self.stages)

    def _blocks(self, op: Product) -> int:
        across = ceil_div(op.n * op.sums_per_output, self.tile_n)
        return op.extents["batch"] * ceil_div(op.m, self.tile_m) * across * self.splits

    @classmethod
    def kernel_rejection(cls, op: Product, arch: Arch) -> str | None:
        return direct.rejection(op, arch)

    @classmethod
    def space(cls, op: Product, arch: Arch) -> Iterator[Self]:
        heights = [height for height in _HEIGHTS if height % direct.height_unit(op) == 0]
        covering = next((height for height in heights if height >= op.m), heights[-1])
        # Shorter tiles read `b` again, which pays only while they still fill the instruction. They share m evenly.
        parts = {ceil_div(op.m, height) for height in range(64, covering, 16)}
        shorter = {round_up(ceil_div(op.m, count), direct.height_unit(op)) for count in parts}
        heights = [covering, *sorted(height for height in shorter if 64 <= height < covering)]
        packing = cls.least_packing(op)
        for tile_m, (tile_n, resident), step_k in itertools.product(
            heights, _WIDTHS_AND_RESIDENTS, cls.step_choices(op)
        ):
            if step_k and tile_n > MMA_ROWS and tile_m // 2 + step_k // 4 > _MOST_INT4_REGISTERS:
                continue
            shape = cls(tile_m, tile_n, stages=2, step_k=step_k, **packing)
            layout = partial(_shared_memory, tile_m, tile_n, shape.stage_bytes(op))
            if not (stages := hopper.deepest_pipeline(layout, _MAX_STAGES, resident)):
                continue
            for splits in _SPLITS:
                # Splitting a problem that already fills the GPU several times over only adds work.
                if splits == 1 or shape._blocks(op) * splits <= 4 * arch.multiprocessors:
                    yield next(shape.replace(stages=stages, splits=splits).variants(op, arch))

    def variants(self, op: Product, arch: Arch) -> Iterator[Self]:
        prefetches = _INT4_PREFETCHES if op.is_int4 else _PREFETCHES
        yield from (self.replace(overlap=True, prefetch=prefetch) for prefetch in prefetches)
        yield self.replace(overlap=False, prefetch=0)

    def config_rejection(self, op: Product, arch: Arch) -> str | None:
        multiple = direct.height_unit(op)
        if self.tile_m not in range(multiple, 257, multiple) or self.tile_n not in (64, 128):
            return f"needs a tile_m that is a multiple of {multiple} up to 256, and a tile_n of 64 or 128"
        if reason := self.step_rejection(op):
            return reason
        if direct.promotes(op) and self.tile_m > (96 if op.is_block_scaled else 128):
            return "has more accumulators than fit in registers"
        # A stage is released only once the next one's products have been issued.
        if self.stages < 2 or self.shared_memory(op).size > arch.shared_memory:
            return "needs at least two stages, within shared memory"
        if not 1 <= self.splits <= min(_SPLITS[-1], self.all_steps(op)):
            return f"needs from 1 to {_SPLITS[-1]} splits, each with some of k"
        if self._blocks(op) > MAX_BLOCKS:
            return "has too many blocks for one launch"
        return self.packing_rejection(op)

    def estimate(self, op: Product, arch: Arch) -> float:
        blocks, fit = self._blocks(op), arch.blocks_that_fit(self.shared_memory(op).size)
        places = hopper.places_for_clusters(arch, self.splits, fit)
        waves = ceil_div(blocks * fit, places)
        busy = blocks / (waves * arch.multiprocessors)
        sides = direct.Side(self.tile_m), direct.Side(self.tile_n)
        together = min(waves, fit)
        step = self.step_clocks(
            op, *sides, True, busy, (self.stages - 1) * together, together * self.tile_n // MMA_ROWS
        )
        step *= COSTS["tiled_transposed_scales"] if op.is_block_scaled else 1
        epilogue = COSTS["swapped_instruction_clocks"] * op.fused.instructions / self.splits / op.sums_per_output
        each = COSTS["swapped_reduce_clocks"] + epilogue
        finish = COSTS["swapped_finish_clocks"] + self.tile_m * self.tile_n * each / 128
        clocks = waves * ceil_div(self.all_steps(op), self.splits) * step + (ceil_div(blocks, places) - 1) * finish
        memory = direct.memory_microseconds(op, arch, busy, op.m > self.tile_m)
        start = direct.start_microseconds(2 * blocks <= places) + self.packing_microseconds(op, arch)
        start += COSTS["swapped_cluster_start_us"] * (self.splits > 1)
        # Nothing is left to load while the last blocks add up their sums.
        return start + slowest(clocks / arch.clocks_per_us, memory) + finish / arch.clocks_per_us

    def plan(self, op: Product, arch: Arch) -> KernelPlan:
        width = vector_width(op.parts[2], most=4)
        return KernelPlan(
            constants={
                "max_splits": _SPLITS[-1],
                "vector": width,
                "partials_stride": self.tile_n + _PADDING,
                "shared_memory": self.shared_memory(op),
            },
            alignments=op.operand_alignments(width)
            | self.input_alignments(op)
            | {"out": op.output_type.bytes_for(width)},
            workspace_size=self.copied_bytes(op),
        )

    @property
    def label(self) -> str:
        parts = [f"direct swapped {self.tile_m}x{self.tile_n}", f"{self.stages} stages"]
        parts += [f"{self.splits} splits"] * (self.splits > 1)
        return ", ".join([*parts, *self.packing_label, direct.start_label(self.overlap, self.prefetch)])
