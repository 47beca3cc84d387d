"""The `collective` back end: kernels from CUTLASS 3's CollectiveBuilder."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

from cutlass_gen.core.sizes import ceil_div, round_up
from cutlass_gen.core.target import HOPPER, Arch, Feature, needs
from cutlass_gen.core.tensor import FLOAT32, INT8
from cutlass_gen.ops import hopper
from cutlass_gen.ops.config import MAX_BLOCKS, CompileCost, Config, KernelPlan, slowest
from cutlass_gen.ops.gemm import direct
from cutlass_gen.ops.gemm.product import ONLY_DIRECT, Product

# Each takes a minute to compile, so they are few: tile_m, tile_n, cluster_m, cluster_n, pingpong, stream_k.
_KERNELS = {
    Feature.WGMMA: (
        (128, 256, 2, 1, False, False),
        (128, 256, 1, 1, False, False),
        (256, 128, 1, 2, False, False),
        (128, 128, 2, 1, False, False),
        (128, 128, 1, 1, False, False),
        (128, 128, 2, 1, True, False),
        (128, 128, 1, 1, True, False),
        (64, 256, 1, 1, True, False),
        (64, 128, 1, 1, True, False),
        (64, 64, 1, 1, True, False),
        (128, 256, 2, 1, False, True),
        (128, 128, 1, 1, False, True),
        (128, 64, 1, 1, False, True),
    ),
    # The two blocks of a cluster issue each instruction together.
    Feature.TCGEN05: (
        (128, 256, 2, 1, False, False),
        (128, 128, 2, 1, False, False),
        (128, 256, 1, 1, False, False),
        (128, 128, 1, 1, False, False),
        (128, 64, 1, 1, False, False),
    ),
}
_SPLITS = (1, 2, 3, 4, 8)
_SWIZZLES = (1, 2, 4, 8)
_SHORTEST_SHARE = 8  # CUTLASS gives no block fewer steps of a tile that it shares.
_MOST_SPLIT_TILES = 1024
_MOST_STREAM_K_BLOCKS = HOPPER.multiprocessors  # Fixed, so that a workspace's size does not depend on the card.
_FLAG_BYTES, _WORKSPACE_PADDING = 8, 256  # For each shared tile, and for rounding the accumulators and the flags up.


def _kernels_of(arch: Arch) -> tuple[tuple[int, int, int, int, bool, bool], ...]:
    return next((kernels for feature, kernels in _KERNELS.items() if arch.has(feature)), ())


@dataclass(frozen=True, eq=False)
class CollectiveGemm(Config):
    backend: ClassVar[str] = "collective"
    form: ClassVar[str] = "collective"
    headers: ClassVar[tuple[str, ...]] = ("gemm_collective",)
    entries: ClassVar[tuple[str, ...]] = ("CollectiveGemm",)
    compile_cost: ClassVar[CompileCost] = CompileCost(memory=4 * 2**30, together=1)
    run_time_fields: ClassVar[tuple[str, ...]] = ("splits", "swizzle", "along_n")
    style_fields: ClassVar[tuple[str, ...]] = ("pingpong",)

    tile_m: int
    tile_n: int
    cluster_m: int
    cluster_n: int
    pingpong: bool
    # Blocks share the steps of the last tiles evenly, and pass their accumulators through the workspace.
    stream_k: bool
    splits: int = 1  # With `stream_k`: cuts every tile into this many parts instead.
    swizzle: int = 1  # Tiles are visited in raster groups of up to this many clusters,
    along_n: bool = False  # which run along m or along n.

    def _grid(self, op: Product) -> tuple[int, int]:
        """In tiles, with those that only fill up a cluster."""
        rows, columns = ceil_div(op.m, self.tile_m), ceil_div(op.n, self.tile_n)
        return round_up(rows, self.cluster_m), round_up(columns, self.cluster_n)

    def _tiles(self, op: Product) -> int:
        """At most: CUTLASS also fills up raster groups."""
        rows, columns = self._grid(op)
        padded = round_up(rows, self.swizzle * self.cluster_m) * round_up(columns, self.swizzle * self.cluster_n)
        return op.extents["batch"] * padded

    def _workspace_size(self, op: Product) -> int:
        if not self.stream_k:
            return 0
        # Stream-K shares less than two waves of tiles.
        shared = self._tiles(op) if self.splits > 1 else min(self._tiles(op), 2 * _MOST_STREAM_K_BLOCKS)
        return shared * (op.accumulator_type.bytes_for(self.tile_m * self.tile_n) + _FLAG_BYTES) + _WORKSPACE_PADDING

    @classmethod
    def kernel_rejection(cls, op: Product, arch: Arch) -> str | None:
        if op.side_inputs:
            return ONLY_DIRECT
        if not _kernels_of(arch):
            return f"{needs(Feature.WGMMA)}, or else {needs(Feature.TCGEN05).removeprefix('needs ')}"
        if op.gated:
            return "does not take gated=True"
        if op.input_type == INT8 and arch.has(Feature.TCGEN05) and not arch.has(Feature.TCGEN05_INT8):
            return f"has no instruction for dtype int8 on {arch.name}"  # CUTLASS would compile a kernel that traps.
        if op.input_type == FLOAT32 and op.math != "tf32":
            return "takes dtype float32 only with math tf32"
        return direct.load_rejection(op) or direct.store_rejection(op)

    @classmethod
    def is_fallback(cls, op: Product, arch: Arch) -> bool:
        return direct.rejection(op, arch) is None

    @classmethod
    def space(cls, op: Product, arch: Arch) -> Iterator[Self]:
        for fields in _kernels_of(arch):
            # Neighbouring blocks should share the larger operand.
            kernel = cls(*fields, along_n=op.m > op.n)
            yield kernel
            for splits in _SPLITS[1:] if kernel.stream_k else ():
                if kernel._tiles(op) * splits <= 2 * arch.multiprocessors:
                    yield kernel.replace(splits=splits)

    def variants(self, op: Product, arch: Arch) -> Iterator[Self]:
        yield self
        if self.splits == 1 and self._tiles(op) > arch.multiprocessors:
            yield self.replace(along_n=not self.along_n)
            yield from (self.replace(swizzle=size) for size in _SWIZZLES[1:] if size <= min(self._grid(op)))

    def config_rejection(self, op: Product, arch: Arch) -> str | None:
        kernel = (self.tile_m, self.tile_n, self.cluster_m, self.cluster_n, self.pingpong, self.stream_k)
        if kernel not in _kernels_of(arch):
            return "has no such tile, cluster and schedule"
        sums_per_thread = self.tile_m * self.tile_n // (128 if self.pingpong else 256)
        if arch.has(Feature.WGMMA) and op.promotes_accumulators and sums_per_thread > 64:
            return "has more accumulators than fit in registers"
        if self.swizzle not in _SWIZZLES:
            return f"needs a swizzle out of {_SWIZZLES}"
        if not 1 <= self.splits <= (min(_SPLITS[-1], direct.steps(op)) if self.stream_k else 1):
            return f"needs from 1 to {_SPLITS[-1]} splits, each with some of k, and stream_k for more than one"
        if self._tiles(op) > (_MOST_SPLIT_TILES if self.splits > 1 else MAX_BLOCKS // 2):
            return "has too many tiles"
        return None

    def estimate(self, op: Product, arch: Arch) -> float:
        tiles, steps = self._tiles(op) * self.splits, ceil_div(direct.steps(op), self.splits)
        waves: float = ceil_div(tiles, arch.multiprocessors)
        if self.stream_k and self.splits == 1 and steps > _SHORTEST_SHARE:
            waves = max(tiles / arch.multiprocessors, _SHORTEST_SHARE / steps)
        step = direct.step_clocks(self.tile_m, self.tile_n, tiles / (waves * arch.multiprocessors), 4)
        products = steps * step * HOPPER.half_macs_per_clock / arch.half_macs_per_clock
        finish = 1000 + self.tile_m * self.tile_n * (8 + op.fused.instructions / 2) / 128
        clocks = waves * max(products, finish) + min(products, finish) * (1 if self.pingpong else waves)
        # Blocks that share a tile add their accumulators one after another.
        sharers = max(2.0, self.splits, 1 / waves) if self.stream_k else 0
        clocks += sharers * (2000 + self.tile_m * self.tile_n / 8)
        return 3.5 + slowest(clocks / arch.clocks_per_us, op.bytes_moved / arch.memory_bytes_per_us)

    def plan(self, op: Product, arch: Arch) -> KernelPlan:
        # The one operand that CUTLASS's epilogue fetches ahead with TMA. Others are read as needed.
        source = next((each for each in op.fused.operands if each.is_matrix and each.dtype == op.output_type), None)
        copied = [*op.main_inputs, "out", *([source.name] if source else [])]
        return KernelPlan(
            constants={"source": source, "is_hopper": arch.has(Feature.WGMMA), "most_blocks": _MOST_STREAM_K_BLOCKS},
            alignments=op.operand_alignments(2) | dict.fromkeys(copied, hopper.TMA_ALIGNMENT),
            workspace_size=self._workspace_size(op),
        )

    @property
    def label(self) -> str:
        parts = [f"collective {self.tile_m}x{self.tile_n}"]
        parts += [f"cluster {self.cluster_m}x{self.cluster_n}"] * (self.cluster_m * self.cluster_n > 1)
        parts += ["ping-pong"] * self.pingpong
        parts += [f"{self.splits} splits" if self.splits > 1 else "stream-K"] * self.stream_k
        parts += [f"swizzle {self.swizzle}"] * (self.swizzle > 1)
        return ", ".join([*parts, f"along {'n' if self.along_n else 'm'}"])
