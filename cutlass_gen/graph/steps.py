"""What a graph's plan is made of: memory, the steps that read and write it, and the launches that run those."""

from collections.abc import Sequence
from dataclasses import dataclass

from cutlass_gen.core.sizes import Size
from cutlass_gen.graph.kernels.schedule import Schedule
from cutlass_gen.graph.kernels.streaming import Streaming
from cutlass_gen.graph.nodes import ExternalCall, Fused, Offloaded


@dataclass(eq=False)
class Memory:
    """Where one stored value lies. With neither a parameter nor data, that is the workspace.

    A tensor among the weights counts as a parameter.
    """

    bytes: Size
    parameter: str | None = None
    data: bytes | None = None


def _places(memories: Sequence[Memory]) -> set[object]:
    """An update shares its parameter with the value that it replaces."""
    return {memory.parameter or memory for memory in memories}


@dataclass(frozen=True, eq=False)
class PlannedStep:
    node: Fused | Offloaded | ExternalCall
    reads: list[Memory]
    writes: list[Memory]

    def writes_any(self, memories: Sequence[Memory]) -> bool:
        return not _places(self.writes).isdisjoint(_places(memories))

    def conflicts_with(self, other: "PlannedStep") -> bool:
        """Whether their order matters."""
        return self.writes_any([*other.reads, *other.writes]) or other.writes_any(self.reads)


@dataclass(frozen=True)
class Prologue:
    """A fused step that each block of a streamed product repeats, to have its rows in shared memory."""

    step: PlannedStep
    schedule: Schedule
    result: int
    is_kept: bool  # Whether later steps need that result too.


@dataclass(frozen=True)
class Follower:
    """A fused step that reads `width` columns of a streamed product, from `start` on."""

    step: PlannedStep
    start: int
    width: int
    span: int  # Columns to each of its items.
    granule: int  # An item reads only within so many.
    matrices: tuple[Memory, ...]  # Its results that have those columns too.
    waits: bool  # Whether it reads such a result of an earlier follower.


@dataclass(frozen=True)
class StreamedLaunch:
    product: PlannedStep
    streaming: Streaming
    prologue: Prologue | None = None
    followers: tuple[Follower, ...] = ()

    @property
    def steps(self) -> tuple[PlannedStep, ...]:
        before = [self.prologue.step] if self.prologue else []
        return (*before, self.product, *(own.step for own in self.followers))

    @property
    def spans(self) -> dict[Memory, range]:
        """What a further follower may read, each with the product's columns that it stands for."""
        later = {memory: range(own.start, own.start + own.width) for own in self.followers for memory in own.matrices}
        return {self.product.writes[0]: range(self.streaming.op.n)} | later


@dataclass(frozen=True)
class PlainLaunch:
    """One step, or fused ones that are independent and share a grid."""

    steps: tuple[PlannedStep, ...]


PlannedLaunch = StreamedLaunch | PlainLaunch
