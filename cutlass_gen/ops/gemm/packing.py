"""How the `direct` kernels get at inputs that they cannot copy or multiply as they are: a first launch packs them."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from cutlass_gen.core.sizes import ceil_div, round_up
from cutlass_gen.core.target import Arch, Feature
from cutlass_gen.core.tensor import BFLOAT16, DType
from cutlass_gen.ops import hopper
from cutlass_gen.ops.config import Config
from cutlass_gen.ops.costs import COSTS
from cutlass_gen.ops.gemm import direct
from cutlass_gen.ops.gemm.product import Product
from cutlass_gen.ops.hopper import LINE_BYTES

_LONGEST_K = 2**29  # Three parts of each element are counted in 32 bits.
INT4_STEPS = (256, 128, 64)  # Their packed rows are one swizzled line.
_PRODUCTS_OF_PARTS = 3  # Six, each of half a step.


def line_bytes(in_parts: bool) -> int:
    """Of one row of the instruction's other side, for one step."""
    return LINE_BYTES * 3 // 2 if in_parts else LINE_BYTES


def int4_tile_bytes(op: Any, rows: int, depth: int) -> int:
    """The weights of one step, their scales and their zero points."""
    groups = ceil_div(depth, op.compiled_group_size or depth)
    return rows * (depth // 2 + (4 if op.zero_points else 2) * groups)


@direct.once_each
def _obstacles(op: Product) -> list[str | None]:
    """Why `a` and why `b` must be packed, on either side of the instruction."""
    found: list[str | None] = []
    for matrix, k_is_contiguous in zip(op.matrices, (not op.transpose_a, op.transpose_b), strict=False):
        # The instructions transpose only 16-bit operands, and threads do it for those that they cut into parts.
        if not (k_is_contiguous or op.input_type.bits == 16 or direct.needs_parts(op)):
            found.append("must have k contiguous")
        elif op.gated and matrix.name == "b" and (op.n % 8 or matrix.span_bytes >= hopper.TMA_STRIDE_LIMIT):
            found.append("has halves that TMA cannot interleave")
        else:
            found.append(direct.stride_rejection(matrix) and "has strides that TMA cannot address")
    return found


def _lines(rows: float, extent: int, in_panels: bool, dtype: DType) -> float:
    """For one step of a tile. A box ends with its matrix, and a narrow panel has as many lines as a wide one."""
    if not in_panels:
        return min(rows, extent)
    whole = dtype.elements_in(LINE_BYTES)
    return float(rows * (whole / math.gcd(int(rows), whole)) ** COSTS["gemm_narrow_panels"])


class PackingGemm(Config):
    """Not a dataclass: each kernel has these fields after its own."""

    swaps: ClassVar[bool]  # In float32, `b` is on the instruction's 64-row side.
    optional_flags = ("pack_a", "pack_b", "in_parts", "plain_stores", "wide_reads", "step_k")

    tile_m: int
    tile_n: int
    pack_a: bool
    pack_b: bool
    in_parts = False  # Exact float32, as sums of bfloat16.
    step_k = 0  # With 4-bit weights, the elements of k in a stage.

    @classmethod
    def suits(cls, op: Product, arch: Arch) -> bool:
        return arch.has(Feature.WGMMA) and not op.is_grouped

    def headers_for(self, op: Product) -> tuple[str, ...]:
        parts = self._parts(op) | {"tile_epilogue_matrix": op.reads_matrix_operand}
        return (*super().headers_for(op), *(name for name, is_needed in parts.items() if is_needed))

    def _parts(self, op: Product) -> dict[str, bool]:
        """Headers that only some operations need."""
        return {"gemm_int4": op.is_int4, "gemm_block_scales": op.is_block_scaled}

    @staticmethod
    def step_choices(op: Product) -> tuple[int, ...]:
        return tuple(own for own in INT4_STEPS if own < 2 * max(op.k, 64)) if op.is_int4 else (0,)

    def all_steps(self, op: Product) -> int:
        """Along all of k."""
        return op.steps(self.step_k) if self.step_k else direct.steps(op)

    def stage_bytes(self, op: Product) -> int:
        if self.step_k:
            weights = round_up(int4_tile_bytes(op, self.tile_n, self.step_k), hopper.SWIZZLE_ALIGNMENT)
            return weights + op.input_type.bytes_for(self.tile_m * self.step_k)
        left, right = (self.tile_n, self.tile_m) if self.swaps else (self.tile_m, self.tile_n)
        return left * LINE_BYTES + right * line_bytes(self.in_parts)

    def step_rejection(self, op: Product) -> str | None:
        if self.step_k not in (INT4_STEPS if op.is_int4 else (0,)):
            return f"needs a step_k out of {INT4_STEPS} for 4-bit weights, and none for others"
        return None

    @classmethod
    def _reasons_to_pack(cls, op: Product) -> tuple[str | None, ...]:
        (a, b), cut = _obstacles(op), "is cut into parts" if direct.needs_parts(op) else None
        return (cut or a, b) if cls.swaps else (a, cut or b)

    @classmethod
    def least_packing(cls, op: Product) -> dict[str, Any]:
        """The values of these fields that the operation needs."""
        pack_a, pack_b = map(bool, cls._reasons_to_pack(op))
        return {"pack_a": pack_a, "pack_b": pack_b, "in_parts": direct.needs_parts(op)}

    @property
    def packs(self) -> bool:
        return self.pack_a or self.pack_b

    def packing_rejection(self, op: Product) -> str | None:
        if op.is_grouped and self.form not in ("grouped", "mma"):
            return "takes no groups"
        if self.in_parts != direct.needs_parts(op):
            return "needs in_parts for float32 without math tf32, and for nothing else"
        if self.packs and not (direct.may_pack(op) and op.k <= _LONGEST_K):
            return f"packs only the inputs of a GEMM without groups or 4-bit weights, whose k is at most {_LONGEST_K}"
        a, b = self._reasons_to_pack(op)
        if a and not self.pack_a:
            return f"needs pack_a, since a {a}"
        return f"needs pack_b, since b {b}" if b and not self.pack_b else None

    def copied_bytes(self, op: Product) -> int:
        if not self.packs:
            return 0
        sides = ((self.pack_a, op.m, "a", self.swaps), (self.pack_b, direct.columns(op), "b", not self.swaps))
        return sum(
            (op.batches if op.strides[f"batch_stride_{name}"] else 1)
            * rows
            * round_up(direct.steps(op) * line_bytes(self.in_parts and is_right), LINE_BYTES)
            for packs, rows, name, is_right in sides
            if packs
        )

    def packing_microseconds(self, op: Product, arch: Arch) -> float:
        if not self.packs:
            return 0
        return COSTS["gemm_pack_us"] + COSTS["gemm_pack_memory"] * self.copied_bytes(op) / arch.memory_bytes_per_us

    def step_clocks(
        self, op: Product, a: direct.Side, b: direct.Side, swapped: bool, busy: float, stages: int, warpgroups: int
    ) -> float:
        """For tiles of `a` and `b`, with so many stages in flight and warpgroups at work on a multiprocessor."""
        if self.step_k:
            return direct.int4_step_clocks(a, b, self.step_k, busy, stages, warpgroups)
        a_alignment, b_alignment, _ = direct.row_alignments(op)
        of_a = _lines(a.rows, op.m, op.transpose_a and not self.pack_a, op.input_type)
        of_b = op.sums_per_output * _lines(
            b.rows // op.sums_per_output, op.n, not (op.transpose_b or self.pack_b), op.input_type
        )
        if self.in_parts:
            of_a, of_b = (
                (of_a * COSTS["gemm_parts_lines"], of_b) if swapped else (of_a, of_b * COSTS["gemm_parts_lines"])
            )
        requests = of_a / a.sharers * (1 if self.pack_a else direct.straddling(a_alignment))
        requests *= 1 if getattr(op, "is_pointwise", True) else COSTS["gemm_window_requests"]
        requests += of_b / b.sharers * (1 if self.pack_b else direct.straddling(b_alignment))
        passes = _PRODUCTS_OF_PARTS if self.in_parts else 1
        rows, columns = (b.rows, a.rows) if swapped else (a.rows, b.rows)
        return direct.step_clocks(rows, columns, busy, stages, passes, of_a + of_b, requests)

    def factor_type(self, op: Product) -> DType:
        """What the instruction multiplies."""
        return BFLOAT16 if self.in_parts else op.input_type

    def input_alignments(self, op: Product) -> dict[str, int]:
        packed = zip(op.main_inputs, (self.pack_a, self.pack_b), strict=True)
        found = {name: op.input_type.item_bytes if packs else hopper.TMA_ALIGNMENT for name, packs in packed}
        for tensor in op.side_inputs:
            is_copied = op.is_int4 and tensor.dtype == op.input_type and op.n % 8 == 0
            found[tensor.name] = hopper.TMA_ALIGNMENT if is_copied else tensor.dtype.item_bytes
        return found

    @property
    def optional_launches(self) -> Mapping[str, str]:
        return {"PackInputs": "gemm_packed_inputs"} if self.packs else {}

    @property
    def packing_label(self) -> list[str]:
        names = " and ".join(["a"] * self.pack_a + ["b"] * self.pack_b)
        return [f"packs {names}"] * self.packs + [f"steps of {self.step_k}"] * bool(self.step_k)
