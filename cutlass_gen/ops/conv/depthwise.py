"""The `direct` kernel for one input channel in a group: each thread walks down a strip of the output."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

from cutlass_gen.core.sizes import ceil_div, even_part
from cutlass_gen.core.target import Arch
from cutlass_gen.ops.config import DIRECT_COMPILE_COST, MAX_BLOCKS, CompileCost, Config, KernelPlan, slowest
from cutlass_gen.ops.conv import portable
from cutlass_gen.ops.conv.description import Axis, Conv2d
from cutlass_gen.ops.occupancy import MAX_REGISTERS, blocks_that_fit

_THREADS, _MAX_LANES = 128, 32
_VECTORS, _COLUMNS = (1, 2, 4, 8), (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16)
_MAX_SPAN, _MAX_ROWS, _MAX_SPACING = 64, 1024, 2**16  # A mask has a bit for each column, and positions have 32 bits.
_MOST_HELD_WEIGHTS, _MOST_PRODUCTS = 128, 4096  # The latter bounds the code of one step.
_SPARE_REGISTERS = 30
_PREFETCHES = (0, 3)

_START_US = 1.2
_SETUP_INSTRUCTIONS, _STEP_INSTRUCTIONS, _LOAD_INSTRUCTIONS, _STORE_INSTRUCTIONS = 130, 23, 2.9, 2.1
_ISSUE_CLOCKS, _ALONE_CLOCKS = 1.2, 1.1  # For an instruction: of a scheduler, and of a warp that has one to itself.
_SETUP_CLOCKS, _LATENCY_CLOCKS = 1100, 730  # What a block waits at its start, and at each step.
_MEMORY, _MEMORY_WHEN_NARROW = 1.5, 0.03


def _hop(axis: Axis) -> int:
    """The stride on the grid of every `dilation`-th pixel."""
    return axis.stride // math.gcd(axis.stride, axis.dilation)


def _phases(axis: Axis) -> int:
    """How many such grids the windows lie on."""
    return axis.dilation // math.gcd(axis.stride, axis.dilation)


def _strips(axis: Axis, length: int) -> int:
    return min(_phases(axis), axis.windows) * ceil_div(axis.windows, _phases(axis) * length)


def _lanes(op: Conv2d, vector: int) -> int:
    """The fewest idle threads, with slices that end on whole sectors, and then the widest."""
    vectors, size = op.out_channels // vector, op.input_type.bytes_for(vector)

    def waste(lanes: int) -> float:
        idle = ceil_div(vectors, lanes) * lanes / vectors * _THREADS / (_THREADS // lanes * lanes)
        return idle * (1 + (32 if lanes < vectors and lanes * size % 32 else 4) / (lanes * size))

    return min(range(1, _MAX_LANES + 1), key=waste)


@dataclass(frozen=True, eq=False)
class DepthwiseConv(Config):
    backend: ClassVar[str] = "direct"
    form: ClassVar[str] = "depthwise"
    headers: ClassVar[tuple[str, ...]] = ("conv_depthwise",)
    entries: ClassVar[tuple[str, ...]] = ("DepthwiseConv",)
    compile_cost: ClassVar[CompileCost] = DIRECT_COMPILE_COST
    run_time_fields: ClassVar[tuple[str, ...]] = ("lanes", "rows", "prefetch", "overlap", "early")

    vector: int  # A thread's channels,
    columns: int  # and the width and
    rows: int = 1  # height of its strip.
    lanes: int = _MAX_LANES  # Threads that take neighbouring channels of one strip.
    prefetch: int = 0  # How many steps ahead rows are fetched into L2.
    overlap: bool = True  # PDL: blocks may start while the stream's previous kernel drains.
    early: bool = True  # The next kernel may start as soon as this one has.

    def _span(self, op: Conv2d) -> int:
        _, across = op.window_axes
        return (self.columns - 1) * _hop(across) + across.kernel

    def _loads(self, op: Conv2d) -> int:
        """Of one step."""
        down, across = op.window_axes
        return min(_hop(down), down.kernel) * min(self._span(op), self.columns * across.kernel)

    def _open_rows(self, op: Conv2d) -> int:
        down, _ = op.window_axes
        return ceil_div(down.kernel, _hop(down))

    def _holds_weights(self, op: Conv2d) -> bool:
        return self.vector * op.taps <= _MOST_HELD_WEIGHTS

    def _registers(self, op: Conv2d) -> int:
        floats = self._holds_weights(op) * op.taps + (self._open_rows(op) + op.reads_matrix_operand) * self.columns
        each_load = self.vector + ceil_div(op.input_type.bytes_for(self.vector), 4)
        return self.vector * floats + self._loads(op) * each_load + _SPARE_REGISTERS

    def _shared_memory(self, op: Conv2d) -> int:
        return op.input_type.bytes_for(_MAX_LANES * self.vector * op.taps)

    def _resident(self, op: Conv2d, arch: Arch) -> int:
        return blocks_that_fit(arch, _THREADS, self._registers(op), self._shared_memory(op))

    def _blocks(self, op: Conv2d) -> int:
        down, across = op.window_axes
        strips = op.batch * _strips(down, self.rows) * _strips(across, self.columns)
        return ceil_div(op.out_channels // self.vector, self.lanes) * ceil_div(strips, _THREADS // self.lanes)

    @classmethod
    def kernel_rejection(cls, op: Conv2d, arch: Arch) -> str | None:
        if op.group_channels != 1:
            return "needs groups to equal in_channels"
        if op.m == 0:
            return "needs a batch of at least 1"
        if any(axis.stride * axis.dilation > _MAX_SPACING for axis in op.window_axes):
            return "needs a shorter stride or dilation"
        return cls(vector=1, columns=1)._size_rejection(op, arch)

    @classmethod
    def space(cls, op: Conv2d, arch: Arch) -> Iterator[Self]:
        down, across = op.window_axes
        height, width = (ceil_div(axis.windows, _phases(axis)) for axis in (down, across))
        heights = {even_part(height, min(_MAX_ROWS, ceil_div(height, parts))) for parts in range(1, 17)}
        heights |= {even_part(height, most) for most in (2, 4, 8, 16, 32)}
        for vector, columns in itertools.product(_VECTORS, _COLUMNS):
            shape = cls(vector, columns)
            # Reading weights at each use is for windows that leave no choice.
            is_useful = columns < 2 * width and (vector == 1 or shape._holds_weights(op))
            if is_useful and shape._size_rejection(op, arch) is None:
                lanes = _lanes(op, vector)
                yield from (cls(vector, columns, rows, lanes) for rows in sorted(heights))

    def variants(self, op: Conv2d, arch: Arch) -> Iterator[Self]:
        for start, prefetch in itertools.product(portable.starts(arch), _PREFETCHES):
            yield self.replace(prefetch=prefetch, **start)

    def _size_rejection(self, op: Conv2d, arch: Arch) -> str | None:
        if self.vector not in _VECTORS or op.input_type.bytes_for(self.vector) > 16 or op.out_channels % self.vector:
            return "needs a vector of 1, 2, 4 or 8 that divides the channels, within 16 bytes"
        if self.vector > 1 and op.n > 1:
            return "needs a vector of 1 where a group has several output channels"
        if self.columns < 1 or self._span(op) > _MAX_SPAN:
            return f"needs at least one column, whose windows span at most {_MAX_SPAN}"
        if self._registers(op) > MAX_REGISTERS or self.vector * self.columns * op.taps > _MOST_PRODUCTS:
            return "has more of the window than fits in registers"
        return "does not fit in shared memory" if self._shared_memory(op) > arch.shared_memory else None

    def config_rejection(self, op: Conv2d, arch: Arch) -> str | None:
        if reason := self._size_rejection(op, arch):
            return reason
        if not (1 <= self.lanes <= _MAX_LANES and 1 <= self.rows <= _MAX_ROWS):
            return f"needs from 1 to {_MAX_LANES} lanes, and from 1 to {_MAX_ROWS} rows"
        return "has too many blocks for one launch" if self._blocks(op) > MAX_BLOCKS // _THREADS else None

    def estimate(self, op: Conv2d, arch: Arch) -> float:
        steps, weights = self.rows + self._open_rows(op) - 1, self.vector * op.taps
        reading = _STEP_INSTRUCTIONS + self._loads(op) * (_LOAD_INSTRUCTIONS + self.vector * (op.input_type.bits < 32))
        row = self.columns * (weights + _STORE_INSTRUCTIONS + self.vector * (0.5 + op.fused.instructions))
        instructions = _SETUP_INSTRUCTIONS + steps * reading + self.rows * row
        instructions += 2 * weights * (1 if self._holds_weights(op) else self.rows)

        def wave_clocks(blocks: int) -> float:
            """A block has one warp for each scheduler."""
            alone = instructions * _ALONE_CLOCKS + steps * _LATENCY_CLOCKS
            return _SETUP_CLOCKS + slowest(blocks * instructions * _ISSUE_CLOCKS, alone) if blocks else 0

        resident = self._resident(op, arch)
        waves, rest = divmod(ceil_div(self._blocks(op), arch.multiprocessors), resident)
        clocks = waves * wave_clocks(resident) + wave_clocks(rest)
        narrow = _MEMORY_WHEN_NARROW * 4 / op.input_type.bytes_for(self.vector)
        memory = op.bytes_moved / arch.memory_bytes_per_us * (_MEMORY + narrow)
        return _START_US + slowest(clocks / arch.clocks_per_us, memory)

    def plan(self, op: Conv2d, arch: Arch) -> KernelPlan:
        return KernelPlan(
            constants={
                **portable.window_fields(op, "kernel", "dilation"),
                "channels": (op.in_channels, op.out_channels),
                "phases": tuple(map(_phases, op.window_axes)),
                "hops": tuple(map(_hop, op.window_axes)),
                "holds_weights": self._holds_weights(op),
                "max_lanes": _MAX_LANES,
                "threads": _THREADS,
                "resident": self._resident(op, arch),
                "shared_bytes": self._shared_memory(op),
            },
            alignments=op.operand_alignments(self.vector)
            | {matrix.name: min(16, matrix.dtype.bytes_for(self.vector)) for matrix in op.matrices},
        )

    @property
    def label(self) -> str:
        parts = [f"direct depthwise {self.rows}x{self.columns}x{self.vector}", f"{self.lanes} lanes"]
        parts += [f"prefetch {self.prefetch}"] * (self.prefetch > 0)
        return ", ".join(parts + portable.start_labels(self.overlap, self.early))
