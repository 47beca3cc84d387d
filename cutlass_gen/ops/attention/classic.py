"""The `classic` back end: the products, softmax and epilogue of CUTLASS's example 41."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

from cutlass_gen.core.sizes import ceil_div
from cutlass_gen.core.target import Arch, Feature, needs
from cutlass_gen.core.tensor import BFLOAT16, FLOAT32
from cutlass_gen.ops.attention.description import Attention
from cutlass_gen.ops.attention.mma import MmaAttention
from cutlass_gen.ops.config import MAX_BLOCKS, CompileCost, Config, KernelPlan, slowest

_TILES = ((64, 64), (64, 128), (32, 128))
_TENSOR_CORE_ALIGNMENT = 4  # Elements, in their narrowest accesses and in all their stores.


def _access_width(op: Attention, arch: Arch) -> int:
    """Elements in one load. At 1, the products are scalar."""
    numbers = (number for place in op.places.values() for number in (place.width, *place.offsets))
    width = math.gcd(op.element_type.elements_in(16), *numbers)
    on_tensor_cores = width >= _TENSOR_CORE_ALIGNMENT and (arch.has(Feature.TF32) or op.element_type != FLOAT32)
    return width if on_tensor_cores else 1


@dataclass(frozen=True, eq=False)
class ClassicAttention(Config):
    backend: ClassVar[str] = "classic"
    form: ClassVar[str] = "classic"
    headers: ClassVar[tuple[str, ...]] = ("attention_classic",)
    entries: ClassVar[tuple[str, ...]] = ("ClassicAttention",)
    compile_cost: ClassVar[CompileCost] = CompileCost(memory=2**30, together=2)
    run_time_fields: ClassVar[tuple[str, ...]] = ()

    tile_queries: int
    tile_keys: int

    def _is_wide(self, op: Attention) -> bool:
        """Sums wider than a tile of keys do not stay in registers."""
        return max(op.head_dim, op.sizes["head_dim_v"]) > self.tile_keys

    def _blocks(self, op: Attention) -> int:
        return op.all_query_heads * ceil_div(op.seq_q, self.tile_queries)

    @classmethod
    def kernel_rejection(cls, op: Attention, arch: Arch) -> str | None:
        if op.element_type == BFLOAT16 and not arch.has(Feature.BFLOAT16):
            return f"{needs(Feature.BFLOAT16)} for dtype bfloat16"
        return "has no float8 cache" if op.kv_dtype else None

    @classmethod
    def is_fallback(cls, op: Attention, arch: Arch) -> bool:
        """Its steps end with each page."""
        return op.is_paged and MmaAttention.kernel_rejection(op, arch) is None

    @classmethod
    def space(cls, op: Attention, arch: Arch) -> Iterator[Self]:
        configs = [cls(*tile) for tile in _TILES]
        return iter([config for config in configs if not config._is_wide(op)] or configs)

    def config_rejection(self, op: Attention, arch: Arch) -> str | None:
        if (self.tile_queries, self.tile_keys) not in _TILES:
            return f"needs tile_queries and tile_keys out of {_TILES}"
        largest = self.tile_queries * self.tile_keys == 64 * 128 and op.element_type == FLOAT32 and self._is_wide(op)
        if largest and _access_width(op, arch) > 1 and arch.shared_memory < 102 * 1024:
            return "does not fit in shared memory"
        if self._blocks(op) > MAX_BLOCKS:
            return "has too many blocks for one launch"
        return None

    def estimate(self, op: Attention, arch: Arch) -> float:
        steps = ceil_div(len(op.visible_keys(op.seq_q // 2, op.seq_q // 2 + self.tile_queries)), self.tile_keys)
        # The second product is always a whole number of tiles wide.
        depth = op.head_dim + ceil_div(op.sizes["head_dim_v"], self.tile_keys) * self.tile_keys
        share = 1 / 16 if _access_width(op, arch) == 1 else 1.5 * arch.mma_share / op.element_type.item_bytes**2
        rate = share * arch.half_macs_per_clock
        step = (self.tile_queries + 16) * self.tile_keys * (depth / rate + 0.1) + 300
        clocks = ceil_div(self._blocks(op), arch.multiprocessors) * (steps * step + 1500)
        # Its loads are short and wait for one another, so they reach only part of the memory's rate.
        return 6 + slowest(clocks / arch.clocks_per_us, op.bytes_moved / (0.6 * arch.memory_bytes_per_us))

    def plan(self, op: Attention, arch: Arch) -> KernelPlan:
        width, size = _access_width(op, arch), op.element_type.item_bytes
        # A float32 output holds its own accumulators.
        needs_accumulator = self._is_wide(op) and op.element_type != FLOAT32
        outputs = op.all_query_heads * op.seq_q * op.sizes["head_dim_v"]
        return KernelPlan(
            constants={
                "arch_tag": "Sm50" if width == 1 else "Sm80" if arch.has(Feature.CP_ASYNC) else "Sm75",
                "access_width": width,
                "is_wide": self._is_wide(op),
                "accumulator_bytes": FLOAT32.item_bytes if needs_accumulator else 0,
                "shared_memory_limit": arch.shared_memory,
            },
            alignments={tensor.name: tensor.dtype.item_bytes for tensor in op.tensors}
            | dict.fromkeys(op.main_inputs, width * size)
            | {"out": min(width, _TENSOR_CORE_ALIGNMENT) * size},
            workspace_size=FLOAT32.bytes_for(outputs) if needs_accumulator else 0,
        )

    @property
    def label(self) -> str:
        return f"classic {self.tile_queries}x{self.tile_keys}"
