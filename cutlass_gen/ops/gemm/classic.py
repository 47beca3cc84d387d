"""The `classic` back end: the main loops of CUTLASS's device::Gemm and device::GemmBatched."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

from cutlass_gen.core.sizes import ceil_div
from cutlass_gen.core.target import Arch, Feature, needs
from cutlass_gen.core.tensor import BFLOAT16, FLOAT8
from cutlass_gen.ops.config import MAX_BLOCKS, CompileCost, Config, KernelPlan
from cutlass_gen.ops.gemm.product import MAX_SPLIT_OUTPUTS, ONLY_DIRECT, Product, vector_width

# Rows and columns of a block's tile, then of a warp's.
Shape = tuple[int, int, int, int]

_SMALL: tuple[Shape, ...] = ((128, 128, 64, 64), (128, 64, 64, 32), (64, 128, 32, 64), (64, 64, 32, 32))
_LARGE: tuple[Shape, ...] = ((128, 256, 64, 64), (256, 128, 64, 64))
_NARROW_WARPS: tuple[Shape, ...] = ((128, 128, 32, 64), (128, 64, 64, 32), (64, 128, 32, 64), (64, 64, 32, 32))
_SPLITS = (1, 2, 4, 8, 16, 32)


@dataclass(frozen=True)
class MathUnit:
    """The hardware that multiplies, and the tiles that CUTLASS can build on it."""

    instruction: tuple[int, int, int]
    shapes: tuple[Shape, ...]
    depths: tuple[int, ...]  # Choices of tile_k.
    rate: float  # Relative to 16-bit tensor cores.
    operator: str = "OpMultiplyAdd"

    @property
    def is_scalar(self) -> bool:
        return self.instruction == (1, 1, 1)


def _unit(op: Product, arch: Arch) -> MathUnit:
    turing = not arch.has(Feature.WIDE_MMA)
    if op.input_type.bits == 16:
        return MathUnit((16, 8, 8 if turing else 16), _SMALL + _LARGE, (32, 64), 1)
    if op.math == "tf32":
        return MathUnit((16, 8, 8), _SMALL + _LARGE, (16, 32), 1 / 2)
    if op.math == "3xtf32":
        return MathUnit((16, 8, 8), _NARROW_WARPS, (16,), 1 / 6, "OpMultiplyAddFastF32")
    # Tensor cores take 8-bit operands only with k contiguous in both.
    if op.input_type.is_integer and not op.transpose_a and op.transpose_b:
        return MathUnit((8, 8, 16) if turing else (16, 8, 32), _SMALL + _LARGE, (64,), 2, "OpMultiplyAddSaturate")
    return MathUnit((1, 1, 1), _NARROW_WARPS, (8,), 1 / 16)


def _input_widths(op: Product, unit: MathUnit) -> tuple[int, int]:
    return (1, 1) if unit.is_scalar else (vector_width(op.parts[0]), vector_width(op.parts[1]))


def _stage_counts(op: Product, arch: Arch, unit: MathUnit, widths: tuple[int, int]) -> tuple[int, ...]:
    # Deeper pipelines use asynchronous copies, which move at least 4 bytes.
    if not arch.has(Feature.CP_ASYNC) or min(widths) * op.input_type.bits < 32:
        return (2,)
    return (3, 4) if unit.is_scalar else (3, 4, 5)


@dataclass(frozen=True, eq=False)
class ClassicGemm(Config):
    backend: ClassVar[str] = "classic"
    form: ClassVar[str] = "classic"
    headers: ClassVar[tuple[str, ...]] = ("gemm_classic",)
    entries: ClassVar[tuple[str, ...]] = ("ClassicGemm", "AddSplits")
    compile_cost: ClassVar[CompileCost] = CompileCost(memory=2**30, together=3)
    run_time_fields: ClassVar[tuple[str, ...]] = ("splits",)

    tile_m: int
    tile_n: int
    tile_k: int
    warp_m: int
    warp_n: int
    stages: int
    align_a: int  # Elements in one access.
    align_b: int
    align_out: int
    splits: int = 1  # Parts of k, summed through the workspace by a second launch.

    def _shared_memory(self, op: Product) -> int:
        return self.stages * (self.tile_m + self.tile_n) * op.input_type.bytes_for(self.tile_k)

    def _blocks(self, op: Product) -> int:
        return op.extents["batch"] * ceil_div(op.m, self.tile_m) * ceil_div(op.n, self.tile_n) * self.splits

    def _steps(self, op: Product) -> int:
        """Of one block, for each half of a gated b."""
        return op.steps(self.tile_k * self.splits)

    def _workspace_size(self, op: Product) -> int:
        return 0 if self.splits == 1 else self.splits * op.accumulator_type.bytes_for(op.sums_per_output * op.out.size)

    @staticmethod
    def _output_width(op: Product, unit: MathUnit) -> int:
        return 1 if unit.is_scalar else vector_width(op.parts[2], most=4 if op.input_type.is_integer else 8)

    @classmethod
    def kernel_rejection(cls, op: Product, arch: Arch) -> str | None:
        if op.side_inputs:
            return ONLY_DIRECT
        if op.input_type == FLOAT8:
            return f"does not take dtype {op.dtype}"
        if op.input_type == BFLOAT16 and not arch.has(Feature.BFLOAT16):
            return f"{needs(Feature.BFLOAT16)} for dtype bfloat16"
        if op.math and not arch.has(Feature.TF32):
            return f"{needs(Feature.TF32)} for math {op.math}"
        return None

    @classmethod
    def space(cls, op: Product, arch: Arch) -> Iterator[Self]:
        unit = _unit(op, arch)
        widths = _input_widths(op, unit)
        options = itertools.product(unit.shapes, unit.depths, _stage_counts(op, arch, unit, widths))
        for (tile_m, tile_n, warp_m, warp_n), tile_k, stages in options:
            shape = cls(tile_m, tile_n, tile_k, warp_m, warp_n, stages, *widths, cls._output_width(op, unit))
            yield shape
            # Splitting pays only while it fills idle multiprocessors with a fair share of k each.
            for splits in _SPLITS[1:]:
                if 0 < shape._blocks(op) * splits <= 4 * arch.multiprocessors and op.k >= 4 * tile_k * splits:
                    yield shape.replace(splits=splits)

    def config_rejection(self, op: Product, arch: Arch) -> str | None:
        unit = _unit(op, arch)
        if (self.tile_m, self.tile_n, self.warp_m, self.warp_n) not in unit.shapes or self.tile_k not in unit.depths:
            return "has no such tile and warp shape for this type"
        widths = (self.align_a, self.align_b, self.align_out)
        widest = (*_input_widths(op, unit), self._output_width(op, unit))
        if any(width < 1 or most % width for width, most in zip(widths, widest, strict=True)):
            return f"needs align_a, align_b and align_out to divide {widest}"
        if self.stages not in (counts := _stage_counts(op, arch, unit, widths[:2])):
            return f"needs stages out of {counts}"
        if self._shared_memory(op) > arch.shared_memory:
            return "does not fit in shared memory"
        # Each access holds a predicate and, in a two-stage pipeline, a register.
        threads = 32 * (self.tile_m // self.warp_m) * (self.tile_n // self.warp_n)
        if max(self.tile_m // self.align_a, self.tile_n // self.align_b) * self.tile_k > 32 * threads:
            return "has too many narrow accesses for each thread"
        if not 1 <= self.splits <= max(1, ceil_div(op.k, self.tile_k)):
            return "needs at least one split, each with some of k"
        if self._blocks(op) > MAX_BLOCKS or (self.splits > 1 and op.out.size > MAX_SPLIT_OUTPUTS):
            return "has too many blocks for one launch"
        return None

    def estimate(self, op: Product, arch: Arch) -> float:
        unit = _unit(op, arch)
        waves = max(1, ceil_div(self._blocks(op), arch.multiprocessors))
        together = min(waves, arch.shared_memory // self._shared_memory(op), 3)
        rate = arch.half_macs_per_clock * unit.rate * arch.mma_share
        # Small warp tiles reread shared memory more for each product.
        products = self.tile_m * self.tile_n * self.tile_k / rate * (0.7 + 12 / self.warp_m + 12 / self.warp_n)
        accesses = (self.tile_m / self.align_a + self.tile_n / self.align_b) * self.tile_k
        step = max(products, accesses / 2, 900 / (self.stages - 1) / together) + accesses / 16 + 30
        finish = self.tile_m * self.tile_n * (4 + op.fused.instructions + 16 / self.align_out) / 64
        clocks = waves * op.sums_per_output * (self._steps(op) * step + (finish + 1000) / together)
        moved = op.bytes_moved + 2 * self._workspace_size(op)
        # Without TMA, a block's loads and stores take turns, and reach only part of the memory's rate.
        times = (clocks / arch.clocks_per_us, moved / (0.65 * arch.memory_bytes_per_us))
        return (4.0 if self.splits == 1 else 6.5) + max(times) + 0.15 * min(times)

    def plan(self, op: Product, arch: Arch) -> KernelPlan:
        unit = _unit(op, arch)
        # The output's type only picks the layout in which CUTLASS passes accumulators through shared memory.
        staged = op.output_type if self.align_out == 8 else op.accumulator_type
        widths = (self.align_a, self.align_b, self.align_out)
        return KernelPlan(
            constants={
                "unit": unit,
                "arch_tag": "Sm80"
                if arch.has(Feature.CP_ASYNC) and not (unit.is_scalar and self.stages == 2)
                else "Sm75",
                "staged_type": staged,
                "shared_memory_limit": arch.shared_memory,
            },
            alignments=op.operand_alignments(self.align_out)
            | {matrix.name: matrix.dtype.bytes_for(width) for matrix, width in zip(op.matrices, widths, strict=True)},
            workspace_size=self._workspace_size(op),
        )

    @property
    def label(self) -> str:
        parts = [f"classic {self.tile_m}x{self.tile_n}x{self.tile_k}", f"{self.stages} stages"]
        parts += [f"align {self.align_a}/{self.align_b}/{self.align_out}"]
        return ", ".join(parts + [f"{self.splits} splits"] * (self.splits > 1))
