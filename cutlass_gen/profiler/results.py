"""What a search found."""

from dataclasses import dataclass

from cutlass_gen.ops.config import Config
from cutlass_gen.ops.operation import Operation
from cutlass_gen.ops.ranged import AnyConfig, Sizes

EFFORTS = ("first", "default", "max")  # From narrow to wide.


@dataclass(frozen=True)
class Trial:
    """One candidate: its time, or why it was dropped."""

    config: Config
    microseconds: float | None = None
    error: str | None = None
    sizes: Sizes = ()  # Where the operation has ranges. The first trial at each size is the one that ships.

    def to_dict(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if value != ()}


@dataclass(frozen=True)
class Result:
    op: Operation
    gpu: str
    config: AnyConfig
    microseconds: float  # Measured afresh, after the winner was chosen. With ranges, at the last sizes measured.
    trials: tuple[Trial, ...]
    effort: str
    complete: bool  # False if a budget or a lack of memory cut the search short.
    cached: bool = False

    @property
    def tflops(self) -> float:
        return (
            self.op.at(self.trials[-1].sizes).flops / self.microseconds / 1e6
            if self.microseconds and self.trials
            else 0.0
        )
