"""The `direct` kernel for few channels in a group: warps pick their windows out of a halo in shared memory."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import ClassVar, Self

from cutlass_gen.core.arena import Arena, Buffer, lay_out
from cutlass_gen.core.sizes import ceil_div, even_part, round_up
from cutlass_gen.core.target import Arch
from cutlass_gen.ops import mma
from cutlass_gen.ops.config import DIRECT_COMPILE_COST, CompileCost, Config, KernelPlan, slowest
from cutlass_gen.ops.conv import portable
from cutlass_gen.ops.conv.description import Axis, Conv2d
from cutlass_gen.ops.occupancy import MAX_REGISTERS, SCHEDULERS, blocks_that_fit

_QUAD, _QUAD_BYTES = 4, 8  # The channels that a thread gives to one instruction.
_MAX_CHANNELS, _MAX_WARPS, _MAX_PASS_GROUPS = 63, 16, 8
_WARP_PIXELS, _WARP_CHANNELS = (16, 32, 64), (16, 32, 48, 64, 96)
_MOST_HELD_QUADS = 16
_SPARE_REGISTERS = 44

_START_US = 3
_PIECE_INSTRUCTIONS, _FRAGMENT_INSTRUCTIONS, _PIXEL_INSTRUCTIONS, _STORE_INSTRUCTIONS = 25, 50, 12, 3
_LATENCY_CLOCKS = 1200
_STORE_CLOCKS, _QUAD_CLOCKS = 4, 2  # Of the load and store unit, for one instruction.
_EXPOSED = 2.0  # The work that one warp cannot overlap with itself, over the warps of a multiprocessor.
_MEMORY, _MEMORY_WHEN_NARROW = 1.3, 0.05


@dataclass(frozen=True)
class Halo:
    """The pixels under a tile's windows, as they lie in shared memory."""

    height: int
    width: int
    quads: int  # Of one group.
    window_quads: int
    piece_bytes: int  # What a thread copies at once.
    pieces: int
    pitch: int  # Bytes from pixel to pixel.
    size: int

    @property
    def steps(self) -> int:
        return ceil_div(self.window_quads, 4)


def _extent(axis: Axis, windows: int) -> int:
    return (windows - 1) * axis.stride + axis.reach + 1


@lru_cache(maxsize=4096)
def _bank_conflicts(across: Axis, quads: int, pitch: int) -> int:
    """Half of a warp reads four quads of each of four windows at once."""
    offsets = [quad // quads * across.dilation * pitch + quad % quads * _QUAD_BYTES for quad in range(4)]
    read = {window * across.stride * pitch + offset for window in range(4) for offset in offsets}
    return max(Counter(address % 128 for address in read).values())


@lru_cache(maxsize=4096)
def _halo(op: Conv2d, images: int, height: int, width: int, groups: int) -> Halo:
    down, across = op.window_axes
    height, width, quads = _extent(down, height), _extent(across, width), ceil_div(op.group_channels, _QUAD)
    is_wide = op.group_channels % _QUAD == 0 and math.gcd(groups, op.groups) * quads % 2 == 0
    pixels, pixel_bytes, piece = images * height * width, groups * quads * _QUAD_BYTES, _QUAD_BYTES << is_wide
    pitch = min(range(pixel_bytes, pixel_bytes + 64, piece), key=lambda pitch: _bank_conflicts(across, quads, pitch))
    size = round_up(pixels * pitch, 16)
    return Halo(height, width, quads, op.taps * quads, piece, pixels * pixel_bytes // piece, pitch, size)


@lru_cache(maxsize=1024)
def _pixel_tile(down: Axis, across: Axis, pixels: int) -> tuple[int, int, int]:
    """Images, rows and columns: the fewest tiles, and the smallest halos."""

    def tile(most: int) -> tuple[int, int, int]:
        width = even_part(across.windows, most)
        height = even_part(down.windows, pixels // width)
        is_whole = (height, width) == (down.windows, across.windows)
        return pixels // (height * width) if is_whole else 1, height, width

    def work(tile: tuple[int, int, int]) -> float:
        images, height, width = tile
        halo = images * _extent(down, height) * (_extent(across, width) + 2) / (down.stride * across.stride)
        return ceil_div(down.windows, height) * ceil_div(across.windows, width) / images * (2 * pixels + halo)

    return min(map(tile, range(1, pixels + 1)), key=work)


def _channel_tiles(op: Conv2d) -> Iterator[tuple[int, int, int, int]]:
    """A tile's groups and its channels of each, then a pass's."""
    for warp_n in _WARP_CHANNELS:
        pass_groups = max(1, min(warp_n // op.n, op.groups, _MAX_PASS_GROUPS))
        if warp_n >= 2 * max(pass_groups * op.n, 9) or (pass_groups > 1 and warp_n > 32):
            continue
        if op.groups > 1 and op.n <= 128:
            # From one sector of each pixel to a whole line.
            sizes = {min(op.groups, ceil_div(channels, max(_QUAD, op.group_channels))) for channels in (16, 32, 64)}
            for groups in sorted({round_up(size, pass_groups) for size in sizes}):
                yield groups, round_up(op.n, warp_n), pass_groups, warp_n
        else:
            for tile_n in sorted({round_up(even_part(op.n, most), warp_n) for most in (64, 128, 256)}):
                yield 1, tile_n, 1, warp_n


@dataclass(frozen=True, eq=False)
class HaloConv(Config):
    backend: ClassVar[str] = "direct"
    form: ClassVar[str] = "halo"
    headers: ClassVar[tuple[str, ...]] = ("conv_halo",)
    entries: ClassVar[tuple[str, ...]] = ("HaloConv",)
    compile_cost: ClassVar[CompileCost] = DIRECT_COMPILE_COST
    run_time_fields: ClassVar[tuple[str, ...]] = ("overlap", "early")

    tile_images: int
    tile_height: int
    tile_width: int
    tile_groups: int
    tile_n: int  # Output channels of each group.
    # A warp computes its `warp_m` pixels in passes, each of these groups and `warp_n` channels in all.
    pass_groups: int
    warp_n: int
    warp_m: int
    overlap: bool = True  # PDL: blocks may start while the stream's previous kernel drains.
    early: bool = True  # The next kernel may start as soon as this one has.

    @cached_property
    def _warps(self) -> int:
        return ceil_div(self.tile_images * self.tile_height * self.tile_width, self.warp_m)

    @cached_property
    def _passes(self) -> int:
        return self.tile_groups // self.pass_groups * self.tile_n // self.warp_n

    def _halo(self, op: Conv2d) -> Halo:
        return _halo(op, self.tile_images, self.tile_height, self.tile_width, self.tile_groups)

    def _fragments(self, op: Conv2d) -> int:
        """Of the weights, 16 x 16 each."""
        return self._passes * self._halo(op).steps * self.warp_n // 16

    def _shared_memory(self, op: Conv2d) -> Arena:
        return _shared_memory(self._fragments(op), self._halo(op))

    def _vector(self, op: Conv2d) -> int:
        return math.gcd(op.output_type.elements_in(16), self.warp_n // 8, op.n)

    def _held_quads(self, op: Conv2d) -> int:
        """Unaligned channels pass through registers."""
        return ceil_div(self._halo(op).pieces, 32 * self._warps) if op.group_channels % _QUAD else 0

    def _registers(self, op: Conv2d) -> int:
        sums = self.warp_m * self.warp_n // 32 * (2 if self.pass_groups > 1 else 1)
        operands = op.reads_matrix_operand * self.warp_m // 4 * self._vector(op) // 2
        held = self._held_quads(op) * min(_QUAD, op.group_channels)
        return sums + operands + held + self.warp_m * 3 // 4 + _SPARE_REGISTERS

    def _resident(self, op: Conv2d, arch: Arch) -> int:
        return blocks_that_fit(arch, 32 * self._warps, self._registers(op), self._shared_memory(op).size)

    @classmethod
    def kernel_rejection(cls, op: Conv2d, arch: Arch) -> str | None:
        if reason := mma.rejection(arch, op.input_type):
            return reason
        if op.group_channels > _MAX_CHANNELS:
            return f"needs at most {_MAX_CHANNELS} input channels in a group"
        if op.m == 0:
            return "needs a batch of at least 1"
        return None if any(cls.space(op, arch)) else "needs a smaller window"

    @classmethod
    def space(cls, op: Conv2d, arch: Arch) -> Iterator[Self]:
        down, across = op.window_axes
        for warp_m, warps in itertools.product(_WARP_PIXELS, (4, 8)):
            pixels = _pixel_tile(down, across, warp_m * warps)
            configs = (cls(*pixels, *channels, warp_m) for channels in _channel_tiles(op))
            yield from (config for config in configs if config.config_rejection(op, arch) is None)

    def variants(self, op: Conv2d, arch: Arch) -> Iterator[Self]:
        return (self.replace(**start) for start in portable.starts(arch))

    def config_rejection(self, op: Conv2d, arch: Arch) -> str | None:
        if self.warp_m not in _WARP_PIXELS or self.warp_n not in _WARP_CHANNELS:
            return f"needs a warp_m out of {_WARP_PIXELS}, and a warp_n out of {_WARP_CHANNELS}"
        if not 1 <= self._warps <= _MAX_WARPS:
            return f"needs a tile of from 1 to {_MAX_WARPS} times warp_m pixels"
        if not 1 <= self.pass_groups <= _MAX_PASS_GROUPS or not self._passes:
            return f"needs at least one pass, of at most {_MAX_PASS_GROUPS} groups"
        if self.tile_groups % self.pass_groups or self.tile_n % self.warp_n:
            return "needs a tile of whole passes"
        if self.pass_groups > 1 and (self.pass_groups * op.n > self.warp_n or self.tile_n > self.warp_n):
            return "needs the groups of a pass to fit in warp_n, and tile_n to equal it"
        padded = math.prod(axis.length + 2 * axis.padding for axis in op.window_axes)
        if self.tile_images * padded * op.in_channels >= 2**31:
            return "has more of x in a tile than 32 bits can count"
        if self._shared_memory(op).size > arch.shared_memory:
            return "does not fit in shared memory"
        if self._held_quads(op) > _MOST_HELD_QUADS or self._registers(op) > MAX_REGISTERS:
            return "has more than fits in registers"
        return None if self._resident(op, arch) else "has more than fits in registers"

    def _tile_clocks(self, op: Conv2d, arch: Arch) -> tuple[float, float, float]:
        """What one tile takes of a multiprocessor's tensor cores, shared memory and schedulers."""
        halo, columns, fragments = self._halo(op), self.warp_m // 8, self._fragments(op)
        products, quads = fragments * columns * self.pass_groups, self._passes * self.pass_groups * halo.steps * columns
        stores = self._passes * self.warp_m * self.warp_n / 32 / (vector := self._vector(op))
        reads = halo.pieces / 32 * (min(_QUAD, op.group_channels) if op.group_channels % _QUAD else 1)
        instructions = stores * (_STORE_INSTRUCTIONS + vector * (0.5 + op.fused.instructions))
        instructions += products * (1 if self.pass_groups == 1 else 2) + 2 * quads + fragments
        instructions += 2 * columns * _PIXEL_INSTRUCTIONS + halo.pieces / 32 / self._warps * _PIECE_INSTRUCTIONS
        accesses = 4 * fragments + _QUAD_CLOCKS * quads + _STORE_CLOCKS * stores
        rate = arch.half_macs_per_clock * arch.mma_share
        return (
            self._warps * products * 16 * 8 * 16 / rate,
            self._warps * accesses + 2 * reads + halo.pieces * halo.piece_bytes / 128,
            (self._warps * instructions + reads) / SCHEDULERS,
        )

    def estimate(self, op: Conv2d, arch: Arch) -> float:
        down, across = op.window_axes
        tiles = ceil_div(down.windows, self.tile_height) * ceil_div(across.windows, self.tile_width)
        tiles *= ceil_div(op.batch, self.tile_images)
        slices, resident = ceil_div(op.n, self.tile_n) * ceil_div(op.groups, self.tile_groups), self._resident(op, arch)
        walkers = min(tiles, max(1, arch.multiprocessors * resident // slices))
        blocks = ceil_div(walkers * slices, arch.multiprocessors)
        turns = ceil_div(tiles, walkers)
        own_tiles = min(blocks * turns, ceil_div(tiles * slices, arch.multiprocessors) + 1)
        units = self._tile_clocks(op, arch)
        work = own_tiles * (slowest(*units) + sum(units) * _EXPOSED / (min(blocks, resident) * self._warps))
        waiting = ceil_div(blocks, resident) * turns * _LATENCY_CLOCKS
        setup = blocks * self._fragments(op) * _FRAGMENT_INSTRUCTIONS / SCHEDULERS
        narrow = _MEMORY_WHEN_NARROW * 4 / op.output_type.bytes_for(self._vector(op))
        memory = op.bytes_moved / arch.memory_bytes_per_us * (_MEMORY + narrow) * arch.clocks_per_us
        return _START_US + (setup + slowest(work, waiting, memory)) / arch.clocks_per_us

    def plan(self, op: Conv2d, arch: Arch) -> KernelPlan:
        halo, vector = self._halo(op), self._vector(op)
        is_aligned = op.group_channels % _QUAD == 0
        return KernelPlan(
            constants={
                **portable.window_fields(op, "kernel", "stride", "dilation"),
                "channels": op.group_channels,
                "halo": halo,
                "vector": vector,
                "threads": 32 * self._warps,
                "resident": self._resident(op, arch),
                "shared_memory": self._shared_memory(op),
            },
            alignments=op.operand_alignments(vector)
            | {"x": halo.piece_bytes if is_aligned else 2, "w": _QUAD_BYTES if is_aligned else 2}
            | {"out": op.output_type.bytes_for(vector)},
        )

    @property
    def label(self) -> str:
        parts = [f"direct halo {self.tile_images}x{self.tile_height}x{self.tile_width}x{self.tile_n}"]
        parts += [f"{self.tile_groups} groups"] * (self.tile_groups > 1) + [f"warps {self.warp_m}x{self.warp_n}"]
        return ", ".join(parts + portable.start_labels(self.overlap, self.early))


@lru_cache(maxsize=4096)
def _shared_memory(fragments: int, halo: Halo) -> Arena:
    return lay_out(
        Buffer("weights", fragments * 16 * 16 * 2, 16),
        Buffer("halos", 2 * halo.size, 16),
        Buffer("quads", halo.steps * 4 * 4, 4),
    )
