"""The `direct` kernel without WGMMA: a block copies one tile with cp.async, and multiplies it with mma.sync."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, ClassVar, Self

from cutlass_gen.core.arena import Arena, Buffer, lay_out
from cutlass_gen.core.signature import WORKSPACE_ALIGNMENT
from cutlass_gen.core.sizes import ceil_div, round_up
from cutlass_gen.core.target import Arch, Feature
from cutlass_gen.core.tensor import BFLOAT16, FLOAT8, FLOAT16, INT8
from cutlass_gen.ops import hopper, mma, occupancy
from cutlass_gen.ops.config import DIRECT_COMPILE_COST, MAX_BLOCKS, CompileCost, KernelPlan, slowest
from cutlass_gen.ops.costs import COSTS
from cutlass_gen.ops.gemm import direct
from cutlass_gen.ops.gemm.packing import PackingGemm, int4_tile_bytes
from cutlass_gen.ops.gemm.product import MAX_SPLIT_OUTPUTS, Product, vector_width
from cutlass_gen.ops.mma import BANK_BYTES, SLICE_BYTES

_WARP_SIDES = (16, 32, 48, 64)
# Warps along m, n and k.
_GRIDS = ((2, 2, 1), (2, 4, 1), (4, 2, 1), (1, 4, 1), (4, 1, 1), (1, 8, 1))
_GRIDS_THAT_SHARE_K = ((2, 2, 2), (1, 2, 2), (2, 1, 2), (1, 4, 2), (1, 1, 4), (1, 2, 4))
_SLICES = (4, 2)  # Of a warp in one step. Its two sets of fragments take turns, so the number is even.
_MOST_STAGES, _ENOUGH_STAGE_BYTES = 8, 96 * 1024
_FEWEST_STEPS = 4  # Of one split.
_STRIP_ROWS = 16


@cache
def _shared_memory(stage_bytes: int, sum_bytes: int, staging_bytes: int) -> Arena:
    after = (Buffer("sums", sum_bytes, BANK_BYTES, first=1), Buffer("staging", staging_bytes, BANK_BYTES, first=1))
    return lay_out(Buffer("stages", stage_bytes, hopper.SWIZZLE_ALIGNMENT, last=0), *after)


@direct.once_each
def _obstacles(op: Product) -> tuple[str | None, ...]:
    """Why `a` and why `b` must be packed."""

    def obstacle(part: Any, k_is_contiguous: bool) -> str | None:
        if not k_is_contiguous and op.input_type.bits != 16:  # ldmatrix transposes only 16-bit elements.
            return "must have k contiguous"
        offsets = (part.dtype.bytes_for(part.shape[-1]), *part.byte_strides[:-1])
        return None if mma.can_copy(offsets, offsets[-1]) else f"has rows that are not whole {mma.CHUNK_BYTES} bytes"

    return tuple(map(obstacle, op.parts, (not op.transpose_a, op.transpose_b)))


@direct.once_each
def _widest_store(op: Product) -> int:
    return vector_width(op.parts[2], most=8)


@dataclass(frozen=True, eq=False)
class MmaGemm(PackingGemm):
    backend: ClassVar[str] = "direct"
    form: ClassVar[str] = "mma"
    headers: ClassVar[tuple[str, ...]] = ("gemm_mma",)
    entries: ClassVar[tuple[str, ...]] = ("MmaGemm", "AddSplits")
    compile_cost: ClassVar[CompileCost] = DIRECT_COMPILE_COST
    run_time_fields: ClassVar[tuple[str, ...]] = ("band", "splits", "overlap")
    style_fields: ClassVar[tuple[str, ...]] = ("warps_k",)
    races_all_backends: ClassVar[bool] = True
    swaps: ClassVar[bool] = False

    tile_m: int
    tile_n: int  # In a gated product, half of these columns are the gate's.
    step_bytes: int  # Of k, in one stage.
    warp_m: int
    warp_n: int
    warps_k: int  # Warps that share each part of the tile, and add their sums at the end.
    stages: int
    align_out: int  # Elements in one store.
    band: int = 8  # Tiles are visited column by column within raster groups of this many rows.
    splits: int = 1  # Parts of k, summed through the workspace by a second launch.
    overlap: bool = False  # PDL: blocks may start while the stream's previous kernel drains.
    pack_a: bool = False
    pack_b: bool = False

    @cached_property
    def _warps(self) -> int:
        return (self.tile_m // self.warp_m) * (self.tile_n // self.warp_n) * self.warps_k

    def _weight_bytes(self, op: Product) -> int:
        """Of one step."""
        return int4_tile_bytes(op, self.tile_n, self.step_bytes // 2) if op.is_int4 else self.tile_n * self.step_bytes

    def stage_bytes(self, op: Product) -> int:
        return self.tile_m * self.step_bytes + round_up(self._weight_bytes(op), BANK_BYTES)

    def _store_bytes(self, op: Product) -> int:
        return op.output_type.bytes_for(math.gcd(op.output_type.elements_in(128), self.warp_n // op.sums_per_output))

    def _shared_memory(self, op: Product) -> Arena:
        sums = (self.warps_k - 1) * op.accumulator_type.bytes_for(self.tile_m * self.tile_n)
        staging = self._warps // self.warps_k * 2 * _STRIP_ROWS * self._store_bytes(op)
        return _shared_memory(self.stages * self.stage_bytes(op), sums, staging)

    def _registers(self, op: Product) -> int:
        """Accumulators, two sets of fragments, and addresses."""
        rows = op.gather * ceil_div(self.tile_m * min(self.step_bytes, 128) // mma.CHUNK_BYTES, 32 * self._warps)
        weights = op.is_int4 * (self.warp_n // 3 + 6)
        return self.warp_m * self.warp_n // 32 + (self.warp_m + self.warp_n) // 2 + 40 + rows + weights

    def _resident(self, op: Product, arch: Arch) -> int:
        registers = max(128, self._registers(op))  # An epilogue may want that many.
        return occupancy.blocks_that_fit(arch, 32 * self._warps, registers, self._shared_memory(op).size)

    def _grid(self, op: Product) -> tuple[int, int]:
        return ceil_div(op.tallest, self.tile_m), ceil_div(direct.columns(op), self.tile_n)

    def _blocks(self, op: Product) -> int:
        return op.tile_rows(self.tile_m) * self._grid(op)[1] * self.splits

    def _steps(self, op: Product) -> int:
        """Of all splits."""
        return ceil_div(op.input_type.bytes_for(op.k), self.step_bytes)

    def _partial_bytes(self, op: Product) -> int:
        sums = (self.splits > 1) * self.splits * op.extents["batch"] * op.m * op.sums_per_output * round_up(op.n, 8)
        return round_up(op.accumulator_type.bytes_for(sums), WORKSPACE_ALIGNMENT)

    @classmethod
    def _reasons_to_pack(cls, op: Product) -> tuple[str | None, ...]:
        return _obstacles(op)

    @property
    def optional_launches(self) -> Mapping[str, str]:
        return {"PackInputs": "gemm_pack"} if self.packs else {}

    @classmethod
    def suits(cls, op: Product, arch: Arch) -> bool:
        """On Hopper too, for what TMA cannot load and no launch may pack."""
        is_unpacked = bool(op.side_inputs) and not op.is_block_scaled
        return not arch.has(Feature.WGMMA) or (is_unpacked and direct.rejection(op.typical, arch) is not None)

    def _parts(self, op: Product) -> dict[str, bool]:
        return {"gemm_groups": op.is_grouped, "gemm_mma_gather": op.gather, "gemm_mma_int4": op.is_int4}

    @classmethod
    def kernel_rejection(cls, op: Product, arch: Arch) -> str | None:
        if op.is_block_scaled:
            return "takes block scales only with WGMMA"
        if op.side_inputs and (
            found := [f"{name} {why}" for name, why in zip("ab", _obstacles(op), strict=True) if why]
        ):
            return f"cannot pack the inputs of a grouped or a 4-bit product, and {found[0]}"
        reason = mma.rejection(arch, op.input_type, (FLOAT16, BFLOAT16, INT8, FLOAT8))
        return reason or direct.size_rejection(op) or direct.gather_rejection(op)

    @classmethod
    def space(cls, op: Product, arch: Arch) -> Iterator[Self]:
        pack_a, pack_b = map(bool, cls._reasons_to_pack(op))
        for shape in _shapes(cls, _widest_store(op), pack_a, pack_b):
            if shape._suits(op, arch) and shape.config_rejection(op, arch) is None:
                for config in shape._pipelines(op, arch):
                    for splits in config._split_counts(op, arch):
                        yield next(config.replace(splits=splits).variants(op, arch))

    def _suits(self, op: Product, arch: Arch) -> bool:
        # A tile that is half outside the matrix multiplies zeros.
        if self.tile_m >= max(2 * op.tallest, 17) or self.tile_n >= max(2 * direct.columns(op), 33):
            return False
        if self.warps_k > 1 and self._steps(op) == 1 and self.tile_m * self.tile_n > 1024:
            return False
        # Small tiles read their inputs again and again, which pays only to fill the GPU.
        is_small = self.warps_k > 1 or self.warp_m * self.warp_n < 1024
        is_whole_side = self.tile_m >= op.tallest or self.tile_n >= direct.columns(op)
        return not is_small or is_whole_side or self._blocks(op) <= 8 * arch.multiprocessors

    def _pipelines(self, op: Product, arch: Arch) -> Iterator[Self]:
        """The deepest that is of use, for each number of blocks that can share a multiprocessor."""
        most, fewer = min(_MOST_STAGES, max(3, _ENOUGH_STAGE_BYTES // self.stage_bytes(op)), self._steps(op) + 1), 0
        for stages in range(most, 1, -1):
            if (resident := (config := self.replace(stages=stages))._resident(op, arch)) > fewer:
                fewer = resident
                yield config

    def _split_counts(self, op: Product, arch: Arch) -> list[int]:
        """Those that give each multiprocessor as many blocks."""
        counts = (each * arch.multiprocessors // self._blocks(op) for each in (1, 2, 3) if not op.is_grouped)
        return sorted({1} | {max(1, min(count, self._steps(op) // _FEWEST_STEPS)) for count in counts})

    def variants(self, op: Product, arch: Arch) -> Iterator[Self]:
        rows, columns = self._grid(op)
        at_once = arch.multiprocessors * self._resident(op, arch)
        # One wave of tiles reads the fewest bytes when it covers a square of the output.
        square = round(math.sqrt(at_once * self.tile_n / self.tile_m))
        bands = dict.fromkeys(direct.even_group(rows, near) for near in (square, 2 * square, 1))
        first, *others = bands if columns > 1 else [1]
        yield from (self.replace(band=first, overlap=overlap) for overlap in mma.starts(arch))
        yield from (self.replace(band=band, overlap=mma.starts(arch)[0]) for band in others)

    def config_rejection(self, op: Product, arch: Arch) -> str | None:
        if self.warp_m not in _WARP_SIDES or self.warp_n not in _WARP_SIDES or self.warp_n % (16 * op.sums_per_output):
            return f"needs a warp_m and a warp_n out of {_WARP_SIDES}, and for a gated product a warp_n of 32 or 64"
        grid = (self.tile_m / self.warp_m, self.tile_n / self.warp_n, self.warps_k)
        if grid not in _GRIDS + _GRIDS_THAT_SHARE_K:
            return f"needs warps along m, n and k out of {_GRIDS + _GRIDS_THAT_SHARE_K}"
        if self.step_bytes / (SLICE_BYTES * self.warps_k) not in _SLICES:
            return "needs step_bytes of 64 or 128 for each of warps_k"
        if op.is_int4 and self.step_bytes < 128:
            return "needs step_bytes of at least 128 for 4-bit weights"
        if op.is_grouped and self.splits > 1:
            return "cannot split a grouped product"
        if self.align_out < 1 or _widest_store(op) % self.align_out:
            return f"needs align_out to divide {_widest_store(op)}"
        if not 2 <= self.stages <= _MOST_STAGES or self._shared_memory(op).size > arch.shared_memory:
            return f"needs from 2 to {_MOST_STAGES} stages, within shared memory"
        if self._registers(op) > occupancy.MAX_REGISTERS:
            return "has more than fits in registers"
        if self.band < 1 or not 1 <= self.splits <= self._steps(op):
            return "needs a band of at least 1, and at least one split, each with some of k"
        if self._blocks(op) > MAX_BLOCKS or (self.splits > 1 and op.out.size > MAX_SPLIT_OUTPUTS):
            return "has too many blocks for one launch"
        return mma.start_rejection(arch, self.overlap) or self.packing_rejection(op)

    def _chunk_clocks(self, op: Product) -> float:
        """Of the instructions that find and copy one chunk of `a`."""
        return COSTS["mma_chunk_clocks"]

    def _loaded_bytes(self, rows: int, warp_rows: int, is_transposed: bool, alignment: int, packs: bool) -> float:
        """Of one input in one step. A request takes a line of L2, however little of it is wanted."""
        panel = 2 * (warp_rows if warp_rows % 3 == 0 else rows) if is_transposed and not packs else self.step_bytes
        narrowness: float = (128 / math.gcd(128, panel)) ** COSTS["mma_narrow_panels"]
        return rows * self.step_bytes * narrowness * (1 if packs or alignment == 128 else COSTS["mma_across_lines"])

    def _step(self, op: Product, arch: Arch) -> mma.StepCost:
        rate = 2 * arch.half_macs_per_clock * arch.mma_share  # In bytes of k.
        fragments = self._warps // self.warps_k * (self.warp_m + self.warp_n) * self.step_bytes
        of_a, of_b, _ = direct.row_alignments(op)
        loaded = self._loaded_bytes(min(self.tile_m, op.tallest), self.warp_m, op.transpose_a, of_a, self.pack_a)
        share = self._weight_bytes(op) / (self.tile_n * self.step_bytes)
        loaded += share * self._loaded_bytes(self.tile_n, self.warp_n, not op.transpose_b, of_b, self.pack_b)
        chunks = self.tile_m * self._chunk_clocks(op) + share * self.tile_n * COSTS["mma_chunk_clocks"]
        widened = op.is_int4 * self.tile_m // self.warp_m * self.tile_n * self.step_bytes / 2
        return mma.StepCost(
            self._warps,
            products=COSTS["mma_products"] * self.tile_m * self.tile_n * self.step_bytes / rate,
            shared_memory=COSTS["mma_shared_memory"] * (fragments + self.stage_bytes(op)) / BANK_BYTES,
            others=chunks * self.step_bytes / mma.CHUNK_BYTES / 128
            + (COSTS["int4_widening_clocks"] + COSTS["int4_scaling_clocks"]) * widened / 1024,
            loads=loaded / COSTS["mma_l2_bytes_a_clock"],
            latency=slowest(COSTS["mma_barrier_clocks"], COSTS["mma_latency_clocks"] / (self.stages - 1)),
            alone=COSTS["mma_alone"],
        )

    def _memory_bytes(self, op: Product, arch: Arch, at_once: int) -> float:
        """Each wave reads its rows and columns afresh, unless L2 keeps them."""
        wave = op.input_type.bytes_for(op.k) * 2 * math.sqrt(at_once * self.tile_m * self.tile_n) / self.splits
        smaller = min(matrix.span_bytes for matrix in op.matrices[:2]) / op.extents["batch"]
        reread = COSTS["mma_reread"] * wave * (self._blocks(op) // at_once) if 2 * smaller > arch.l2_bytes else 0
        return op.bytes_moved + reread

    def estimate(self, op: Product, arch: Arch) -> float:
        step, resident = self._step(op, arch), self._resident(op, arch)
        steps = ceil_div(self._steps(op), self.splits)
        each = COSTS["mma_store_clocks"] + COSTS["mma_narrow_store_clocks"] / self.align_out
        each += COSTS["mma_instruction_clocks"] * op.fused.instructions
        each += COSTS["mma_operand_clocks"] * op.reads_matrix_operand
        each = each / op.sums_per_output if self.splits == 1 else COSTS["mma_partial_clocks"]
        finish = self.tile_m * self.tile_n * (each + COSTS["mma_reduce_clocks"] * (self.warps_k - 1)) / 128

        def wave(blocks: int) -> float:
            exposed = 1 + COSTS["mma_exposed"] * (blocks - 1)
            return (steps * step.clocks(blocks) + exposed * (COSTS["mma_tile_clocks"] + finish)) if blocks else 0

        whole, rest = divmod(ceil_div(self._blocks(op), arch.multiprocessors), resident)
        clocks = whole * wave(resident) + wave(rest)
        at_once = min(self._blocks(op), resident * arch.multiprocessors)
        # Reads are as fast as memory only if enough of them are under way.
        in_flight = (
            at_once * (self.stages - 1) * (self._weight_bytes(op) + min(self.tile_m, op.tallest) // 2 * self.step_bytes)
        )
        each_byte = slowest(COSTS["mma_memory"] / arch.memory_bytes_per_us, COSTS["mma_latency_us"] / in_flight)
        start = COSTS["mma_start_us"] + self.packing_microseconds(op, arch)
        if self.splits > 1:
            start += COSTS["mma_add_us"] + COSTS["mma_add_memory"] * self._partial_bytes(op) / arch.memory_bytes_per_us
        return start + slowest(clocks / arch.clocks_per_us, self._memory_bytes(op, arch, at_once) * each_byte)

    def plan(self, op: Product, arch: Arch) -> KernelPlan:
        # Spread over a step, copies do not hold up the fragments' reads. But the last of them has less time to arrive.
        spreads = self.stages > 2 and self.warp_m * self.warp_n >= 1024
        outputs = op.operand_alignments(min(4, self.align_out)) | {"out": op.output_type.bytes_for(self.align_out)}
        return KernelPlan(
            constants={
                "threads": 32 * self._warps,
                "resident": self._resident(op, arch),
                "copy_parts": self.step_bytes // (SLICE_BYTES * self.warps_k) if spreads else 1,
                "aligned_scales": op.is_int4 and op.n % 8 == 0,
                "store_bytes": self._store_bytes(op),
                "shared_memory": self._shared_memory(op),
            },
            alignments=outputs | self.input_alignments(op),
            workspace_size=self._partial_bytes(op) + self.copied_bytes(op),
        )

    @property
    def label(self) -> str:
        warps = f"{self.tile_m // self.warp_m}x{self.tile_n // self.warp_n}x{self.warps_k} warps"
        parts = [f"direct mma {self.tile_m}x{self.tile_n}", warps, f"{self.stages} stages of {self.step_bytes} bytes"]
        parts += [f"{self.splits} splits"] * (self.splits > 1) + self.packing_label
        return ", ".join([*parts, f"raster group {self.band}", *["PDL"] * self.overlap])


@cache
def _shapes(kernel: Any, align_out: int, pack_a: bool, pack_b: bool) -> list[Any]:
    """With two stages."""
    options = itertools.product(_GRIDS + _GRIDS_THAT_SHARE_K, _WARP_SIDES[::-1], _WARP_SIDES[::-1], _SLICES)
    packing = {"pack_a": pack_a, "pack_b": pack_b}
    return [
        kernel(down * m, across * n, deep * slices * SLICE_BYTES, m, n, deep, 2, align_out, **packing)
        for (down, across, deep), m, n, slices in options
    ]
