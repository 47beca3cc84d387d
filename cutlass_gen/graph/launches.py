"""Joins neighbouring steps of a plan into launches."""

import dataclasses
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence

from cutlass_gen.core.sizes import Size, bounds, exact_quotient
from cutlass_gen.core.target import Arch
from cutlass_gen.graph.indices import flatten, unravel
from cutlass_gen.graph.kernels import streaming
from cutlass_gen.graph.kernels.program import Program
from cutlass_gen.graph.kernels.schedule import Schedule, hosted
from cutlass_gen.graph.kernels.streaming import Streaming
from cutlass_gen.graph.nodes import Fused, Node, Reduce, Streamed
from cutlass_gen.graph.steps import Follower, Memory, PlainLaunch, PlannedLaunch, PlannedStep, Prologue, StreamedLaunch
from cutlass_gen.ops.gemm.description import Gemm

_MOST_SIDE_BY_SIDE, _MOST_TENSORS = 8, 256  # The parameters of a launch have 4 KB.
_MOST_LINES = 256  # Of a step within a streamed product, which has few registers to spare.
_MOST_REPEATED_BYTES = 2**17  # That each block may read for a prologue.
_LARGEST_GRANULE = 512
_MOST_PASSED = 8


def _first_column(program: Program, step: PlannedStep, source: Memory, span: range, m: Size, width: int) -> int | None:
    """If each row of the program reads only its own run of those columns, and the runs follow one another."""
    domain, tensors = program.domain, [f"in{place}" for place, memory in enumerate(step.reads) if memory is source]
    if span.start % domain.columns or len(span) % domain.columns:
        return None
    runs = unravel(domain.row, (m, exact_quotient(domain.rows, m)))
    own = flatten(runs, (m, len(span) // domain.columns)) * domain.columns
    limits = [(load.offset + own * -1).limits for load in program.loads if load.tensor in tensors]
    ends: list[Size] = [end for each in limits for end in each or [None]]
    if not all(isinstance(end, int) for end in ends) or len(starts := {end // domain.columns for end in ends}) != 1:
        return None
    start = int(starts.pop() * domain.columns)
    return span.start + start if 0 <= start <= len(span) - width else None


def _written_in_order(program: Program, step: PlannedStep) -> tuple[Memory, ...]:
    """The results of which each row of the program writes just its own run."""
    domain = program.domain
    return tuple(
        memory
        for memory, store in zip(step.writes, program.stores, strict=True)
        if store.guard is None and store.access.offset == domain.row * domain.columns + domain.column
    )


class _Joining:
    def __init__(
        self, schedules: Mapping[Node, Schedule], readers: Mapping[Memory, Sequence[PlannedStep]], arch: Arch
    ) -> None:
        self._schedules, self._readers, self._arch = schedules, readers, arch
        self._hosted: dict[Schedule, Schedule] = {}

    def _guest(self, step: PlannedStep) -> Schedule | None:
        """Its schedule, if a streamed product can run it. Threads without an item of their own repeat another's."""
        if not isinstance(kernel := step.node, Fused) or len((own := self._schedules[kernel]).programs) > 1:
            return None
        reads = [memory for place, memory in enumerate(step.reads) if place not in kernel.overwritten.values()]
        is_plain = all(type(node) is Reduce for node in kernel.body if isinstance(node, Reduce))
        is_plain &= not any(line.is_within_pass for line in own.programs[0].lines)
        return own if is_plain and len(own.programs[0].lines) <= _MOST_LINES and not step.writes_any(reads) else None

    def _prologue(self, step: PlannedStep, product: PlannedStep, op: Gemm, m: Size) -> Prologue | None:
        rows, own = product.reads[0], self._guest(step)
        if not own or rows not in step.writes or product.writes_any([*step.reads, *step.writes]):
            return None
        program, result = own.programs[0], step.writes.index(rows)
        if rows in product.reads[1:] or op.strides["lda"] != op.k or rows.bytes != 2 * op.k * m:
            return None
        if (store := program.stores[result]).guard or store.per_row or op.k % own.vector:
            return None
        is_by_row = (own.rows, own.columns) == (m, op.k)
        if own.rows is not None and not (
            is_by_row and (store.access.offset + program.domain.row * -op.k).is_within(op.k)
        ):
            return None
        loaded = sum(line.loaded_bytes for line in program.lines) * bounds(m)[1] * op.k / own.vector
        schedule = self._hosted.setdefault(own, hosted(own, streaming.THREADS))
        if loaded > _MOST_REPEATED_BYTES or schedule.shared_memory.fixed.size > streaming.PROLOGUE_BYTES:
            return None
        return Prologue(step, schedule, result, is_kept=bool(rows.parameter) or len(self._readers[rows]) > 1)

    def _follower(self, step: PlannedStep, launch: StreamedLaunch, m: Size) -> Follower | None:
        own, n = self._guest(step), launch.streaming.op.n
        sources = {memory: span for memory, span in launch.spans.items() if memory in step.reads}
        if not own or not own.stays_within_warps or not sources or step.writes_any([*sources]):
            return None
        others = dataclasses.replace(step, reads=[memory for memory in step.reads if memory not in sources])
        if any(others.conflicts_with(earlier) for earlier in launch.steps):
            return None
        kernel, width = step.node, exact_quotient(own.columns * (own.rows or 1), m)
        if not isinstance(kernel, Fused) or not isinstance(width, int):
            return None
        shape, waits = kernel.results[0].computed_shape, [*sources] != launch.product.writes[:1]
        for granule in (
            [streaming.UNIT, *map(math.prod, (shape[-1:], shape[-2:]))] if own.rows is None else [own.columns]
        ):
            if isinstance(granule, int) and granule % streaming.UNIT == width % granule == n % granule == 0:
                program = Program(kernel, 1, m * (width // granule), granule)
                starts = {_first_column(program, step, memory, span, m, width) for memory, span in sources.items()}
                if len(starts) == 1 and (start := starts.pop()) is not None:
                    span = own.vector if own.rows is None else granule
                    return Follower(step, start, width, span, granule, _written_in_order(program, step), waits)
        return None

    def _with_followers(self, launch: StreamedLaunch, m: Size, waiting: deque[PlannedStep]) -> list[PlannedLaunch]:
        """Takes them from the start of `waiting`, with any other fused steps among them, which then run first."""
        passed: list[PlannedStep] = []
        moved = 0
        while waiting and isinstance(waiting[0].node, Fused) and len(passed) - moved < _MOST_PASSED:
            if len(launch.followers) < _MOST_SIDE_BY_SIDE and (follower := self._follower(waiting[0], launch, m)):
                granule = math.lcm(launch.streaming.granule or 1, follower.granule)
                sized = dataclasses.replace(launch.streaming, granule=granule)
                if granule > _LARGEST_GRANULE or not sized.fits:
                    break
                launch = dataclasses.replace(launch, streaming=sized, followers=(*launch.followers, follower))
                moved = len(passed)
            elif any(map(waiting[0].conflicts_with, launch.steps)):
                break
            else:
                passed.append(waiting[0])
            waiting.popleft()
        waiting.extendleft(reversed(passed[moved:]))
        return [*(PlainLaunch((step,)) for step in passed[:moved]), launch]

    def streamed(self, steps: Iterable[PlannedStep]) -> list[PlannedLaunch]:
        launches: list[PlannedLaunch] = []
        waiting = deque(steps)
        while waiting:
            if not isinstance(node := (step := waiting.popleft()).node, Streamed):
                launches.append(PlainLaunch((step,)))
                continue
            assert isinstance(node.op, Gemm)
            m, prologue = node.sizes[0] if node.sizes else node.op.m, None
            if launches and isinstance(launches[-1], PlainLaunch) and node.offsets[0] == 0:
                prologue = self._prologue(launches[-1].steps[0], step, node.op, m)
            launch = StreamedLaunch(step, Streaming(node.op, self._arch), prologue)
            launches[len(launches) - bool(prologue) :] = self._with_followers(launch, m, waiting)
        return launches

    def _may_share_a_grid(self, steps: Sequence[PlannedStep], step: PlannedStep) -> bool:
        together = (*steps, step)
        if not all(isinstance(own.node, Fused) and self._schedules[own.node].stays_within_warps for own in together):
            return False
        tensors = sum(len(own.reads) + len(own.writes) for own in together)
        return len(steps) < _MOST_SIDE_BY_SIDE and tensors <= _MOST_TENSORS and not any(map(step.conflicts_with, steps))

    def side_by_side(self, launches: Iterable[PlannedLaunch]) -> Iterator[PlannedLaunch]:
        steps: tuple[PlannedStep, ...] = ()
        for launch in launches:
            if steps and not (isinstance(launch, PlainLaunch) and self._may_share_a_grid(steps, launch.steps[0])):
                yield PlainLaunch(steps)
                steps = ()
            if isinstance(launch, PlainLaunch):
                steps += launch.steps
            else:
                yield launch
        if steps:
            yield PlainLaunch(steps)


def joined(
    steps: Iterable[PlannedStep],
    schedules: Mapping[Node, Schedule],
    readers: Mapping[Memory, Sequence[PlannedStep]],
    arch: Arch,
) -> list[PlannedLaunch]:
    joining = _Joining(schedules, readers, arch)
    return list(joining.side_by_side(joining.streamed(steps)))
