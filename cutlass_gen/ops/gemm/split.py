"""The `direct` kernel for few tiles and a long k: `tiled` on splits of k, and a launch that adds them."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

from cutlass_gen.core.sizes import ceil_div, round_up
from cutlass_gen.core.target import Arch
from cutlass_gen.core.tensor import FLOAT32, DType
from cutlass_gen.ops.config import KernelPlan
from cutlass_gen.ops.costs import COSTS
from cutlass_gen.ops.gemm import direct
from cutlass_gen.ops.gemm.product import Product, vector_width
from cutlass_gen.ops.gemm.tiled import TiledGemm

_ROWS, _COLUMNS = (64, 128, 192, 256), (16, 32, 64, 96, 128, 160, 192, 256)
_FEWEST_STEPS = 6  # Of one split. Shorter ones do not pay for the second launch.
_MOST_SUMS = 2**28  # Counted in 32 bits.


@dataclass(frozen=True, eq=False)
class SplitGemm(TiledGemm):
    form: ClassVar[str] = "split"
    headers: ClassVar[tuple[str, ...]] = ("gemm_split",)
    entries: ClassVar[tuple[str, ...]] = ("SplitGemm", "AddSplits")
    run_time_fields: ClassVar[tuple[str, ...]] = ("band", "overlap", "prefetch", "splits")

    splits: int = 1

    @classmethod
    def suits(cls, op: Product, arch: Arch) -> bool:
        return super().suits(op, arch) and not op.is_int4

    @classmethod
    def _stored(cls, op: Product) -> tuple[DType, int]:
        return FLOAT32, 1

    def _tiles(self, op: Product) -> int:
        return super()._tiles(op) * self.splits

    def _steps(self, op: Product) -> int:
        return ceil_div(direct.steps(op), self.splits)

    def _could_share(self, op: Product, arch: Arch) -> bool:
        return False

    def _epilogue_clocks(self, op: Product) -> float:
        return COSTS["split_store_clocks"]

    def _partial_bytes(self, op: Product) -> int:
        sums = op.extents["batch"] * self.splits * op.m * op.sums_per_output * round_up(op.n, 64)
        return op.accumulator_type.bytes_for(sums)

    @classmethod
    def space(cls, op: Product, arch: Arch) -> Iterator[Self]:
        if (most := direct.steps(op) // _FEWEST_STEPS) < 2:
            return
        tiles = itertools.product(_ROWS, _COLUMNS, [False])
        for shape in cls._legal_shapes(op, arch, tiles, pingpongs=(False,), plain_stores=False):
            if (splits := min(most, shape._places(arch) // shape._tiles(op))) > 1:
                for config in shape._pipelines(op, resident=1):
                    yield next(config.replace(splits=splits).variants(op, arch))

    def config_rejection(self, op: Product, arch: Arch) -> str | None:
        if self.transposed or self.pingpong or self.plain_stores or self.early or self.wide_reads:
            return "takes none of transposed, pingpong, plain_stores, early and wide_reads"
        if not 1 <= self.splits <= direct.steps(op):
            return "needs at least one split, each with some of k"
        return super().config_rejection(op, arch)

    def _output_rejection(self, op: Product) -> str | None:
        return "has too many partial sums" if self._partial_bytes(op) > 4 * _MOST_SUMS else None

    def estimate(self, op: Product, arch: Arch) -> float:
        reread = op.accumulator_type.bytes_for(op.out.size * op.sums_per_output * self.splits)
        adding = COSTS["split_add_us"] + COSTS["split_add_memory"] * reread / arch.memory_bytes_per_us
        return super().estimate(op, arch) + adding

    def plan(self, op: Product, arch: Arch) -> KernelPlan:
        tiled, width = super().plan(op, arch), vector_width(op.parts[2], most=4)
        outputs = op.operand_alignments(width) | {"out": op.output_type.bytes_for(width)}
        return KernelPlan(
            constants={**tiled.constants, "vector": width},
            alignments=outputs | self.input_alignments(op),
            workspace_size=self._partial_bytes(op) + tiled.workspace_size,
        )

    @property
    def label(self) -> str:
        return f"{super().label}, {self.splits} splits"
