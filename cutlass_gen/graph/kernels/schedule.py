"""Deals a fused group to threads.

Without a reduction, each thread takes one chunk of the flattened output. With one, a group of threads takes each row:
part of a warp, a block, or in the fallback a single thread.
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from cutlass_gen.core.arena import Buffer, StretchedArena, lay_out_stretched
from cutlass_gen.core.signature import TENSOR_ALIGNMENT
from cutlass_gen.core.sizes import Dim, Size, Symbolic, bounds, dims_in, exact_quotient
from cutlass_gen.core.target import CPU, Arch
from cutlass_gen.graph.access import CHUNK, ROW, SEGMENT, Scope, rows_and_columns
from cutlass_gen.graph.graph import sizes_in
from cutlass_gen.graph.kernels.program import Line, Program
from cutlass_gen.graph.kernels.row_passes import Pass, passes, passes_by_load
from cutlass_gen.graph.nodes import Fused, Number, Reduce, Scan, Top

_WARP = 32
_LARGEST_GROUP = 512
_REGISTER_BYTES = 256  # That a thread may fill with loads.
_HOSTED_REGISTER_BYTES = 96
_CHUNKS_EACH = 4
_REDUCER_BYTES = 16
_LARGEST_32_BIT_SIZE = 2**31


@dataclass(frozen=True, eq=False)
class Schedule:
    dims: tuple[Dim, ...]
    is_64_bit: bool
    rows: Size | None  # None without a reduction.
    columns: Size
    programs: list[Program]  # A second one takes the elements that are left over after whole chunks.
    group: int = 1  # Threads to a row.
    chunks_each: int | None = None  # Set where a thread keeps its loads in registers.
    fetched_in: Mapping[Line, int] = field(default_factory=dict)
    host_threads: int | None = None  # Set where the block of another kernel runs it, with all its rows side by side.

    @property
    def vector(self) -> int:
        return self.programs[0].vector

    @property
    def threads(self) -> int:
        return self.host_threads or (self.group if self.group > _WARP else 256 if self.rows is None else 128)

    @property
    def stays_within_warps(self) -> bool:
        """Then it needs neither barriers nor shared memory, and runs in a block of any size."""
        return self.group <= _WARP

    @cached_property
    def passes(self) -> list[Pass]:
        return [own for program in self.programs for own in passes(program, self.fetched_in)]

    @cached_property
    def shared_memory(self) -> StretchedArena:
        """It stretches with the chunks of a row. Its steps are the intervals between barriers."""
        reductions = [own.reductions for own in self.passes]
        steps = [0, *itertools.accumulate(map(len, reductions))]
        partial_bytes = self.threads // _WARP * _REDUCER_BYTES
        in_turn = enumerate(itertools.chain(*reductions) if self.group > _WARP else ())
        partials = [Buffer(line.name, partial_bytes, _REDUCER_BYTES, step, step + 1) for step, line in in_turn]
        uses = {} if self.chunks_each else passes_by_load(self.programs[0])
        rows = [
            Buffer(
                line.name, line.loaded_bytes, min(line.loaded_bytes, TENSOR_ALIGNMENT), steps[own[0]], steps[own[-1]]
            )
            for line, own in uses.items()
            if line in self.fetched_in
        ]
        return lay_out_stretched(partials, rows)

    @property
    def most_shared_bytes(self) -> int:
        return self.shared_memory.size_for(bounds(self.columns)[1] // self.vector)

    def overwrites_safely(self, result: int, parameter: int) -> bool:
        """Whether each element of that input is read only by the thread that then stores it."""
        return all(
            (store := program.stores[result]).scope == Scope.ELEMENT
            and all(load.offset == store.access.offset for load in program.loads if load.tensor == f"in{parameter}")
            for program in self.programs
        )


def _power_of_two_from(number: float) -> int:
    return 1 << (max(1, math.ceil(min(number, 2**30))) - 1).bit_length()


def _rows_are_neighbours(program: Program) -> bool:
    """Then neighbouring threads should take neighbouring rows."""
    offsets = [access.offset for access in program.loads if CHUNK in access.offset.levels]
    return any(atom.levels == {ROW} and factor == 1 for offset in offsets for atom, factor in offset.terms.items())


def _with_groups(plain: Schedule, arch: Arch, least: int, may_keep: bool) -> Schedule:
    """Of at least so many threads. Unless it `may_keep` rows there, shared memory is left to its reductions."""
    uses, chunks = passes_by_load(plain.programs[0]), bounds(plain.columns)[1] / plain.vector
    register_bytes = sum(max(4, line.loaded_bytes) for line in uses)
    # Several chunks keep a thread's loads in flight together, but few rows need all the threads that they can get.
    has_few_rows = bounds(plain.rows)[1] <= 2 * arch.multiprocessors
    most_each = 1 if has_few_rows else _CHUNKS_EACH * (2 if plain.vector == 1 else 1)
    wanted_each = max(1, min(most_each, _REGISTER_BYTES // max(1, register_bytes)))
    group = min(_LARGEST_GROUP, _power_of_two_from(max(chunks / wanted_each, min(chunks, 8), least)))
    # A block that is sized for the top of a range would mostly idle lower down.
    is_sized_well = isinstance(plain.columns, int) or group <= _WARP
    if is_sized_well and math.ceil(chunks / group) * max(4, register_bytes) <= _REGISTER_BYTES:
        # A warp hides the latency of later loads by making them early. A block would pay for that in occupancy.
        early = {line: line.phase for line, own in uses.items() if group <= _WARP or own[0] == 0 or len(own) > 1}
        return dataclasses.replace(plain, group=group, chunks_each=max(1, math.ceil(chunks / group)), fetched_in=early)
    rereading = dataclasses.replace(plain, group=max(2 * _WARP, group) if is_sized_well else 256)
    keeping = dataclasses.replace(rereading, fetched_in={line: own[0] for line, own in uses.items() if len(own) > 1})
    return keeping if may_keep and chunks < math.inf and keeping.most_shared_bytes <= arch.shared_memory else rereading


def hosted(own: Schedule, threads: int) -> Schedule:
    """For a few rows, in one block that has few registers to spare."""
    if own.rows is None:
        return own
    uses, chunks = passes_by_load(own.programs[0]), own.columns // own.vector
    group = min(_power_of_two_from(chunks), threads // _power_of_two_from(bounds(own.rows)[1]))
    each = math.ceil(chunks / group)
    keeps = each * sum(max(4, line.loaded_bytes) for line in uses) <= _HOSTED_REGISTER_BYTES
    kept = {line: line.phase for line in uses if keeps}
    return dataclasses.replace(
        own, group=group, chunks_each=each if keeps else None, fetched_in=kept, host_threads=threads
    )


def schedule(kernel: Fused, arch: Arch) -> Schedule:
    nodes = kernel.body
    dims = dims_in(*dict.fromkeys(size for node in nodes for size in sizes_in(node)))
    numbers = (node.value for node in nodes if isinstance(node, Number))
    sizes = [*(node.size for node in nodes), *(number for number in numbers if isinstance(number, Symbolic))]
    is_64_bit = any(low < 0 or high > _LARGEST_32_BIT_SIZE for low, high in map(bounds, sizes))
    widths = [node.dtype.item_bytes for node in (*kernel.parameters, *kernel.results)]
    vector = min(TENSOR_ALIGNMENT // min(widths), TENSOR_ALIGNMENT if max(widths) == 1 else 8)

    if (first := next((node for node in nodes if isinstance(node, Reduce)), None)) is None:
        size = math.prod(kernel.results[0].computed_shape)
        vectors = [1] if bounds(size)[1] < vector else [vector, *[1] * (exact_quotient(size, vector) is None)]
        return Schedule(dims, is_64_bit, None, size, [Program(kernel, width, 1, size) for width in vectors])

    rows, columns = rows_and_columns(first)
    fallback = Schedule(dims, is_64_bit, rows, columns, [Program(kernel, 1, rows, columns)])
    has_segments = any(line.is_within_pass and not line.is_scan for line in fallback.programs[0].lines)
    if has_segments:  # The threads of a segment lie within one warp.
        vector = SEGMENT if arch == CPU else max(vector, SEGMENT // _WARP)
    elif _rows_are_neighbours(fallback.programs[0]) and bounds(rows)[1] >= 8 * arch.multiprocessors:
        return fallback
    while exact_quotient(columns, vector) is None:
        vector //= 2
    plain = dataclasses.replace(fallback, programs=[Program(kernel, vector, rows, columns)])
    may_keep = not any(isinstance(node, Scan | Top) for node in nodes)
    return plain if arch == CPU else _with_groups(plain, arch, SEGMENT // vector if has_segments else 1, may_keep)
