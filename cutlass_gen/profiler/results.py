"""What a search found."""

from dataclasses import dataclass

from cutlass_gen.ops.config import Config
from cutlass_gen.ops.operation import Operation

EFFORTS = ("first", "default", "max")  # From narrow to wide.


@dataclass(frozen=True)
class Trial:
    """One candidate: its time, or why it was dropped."""

    config: Config
    microseconds: float | None = None
    error: str | None = None


@dataclass(frozen=True)
class Result:
    op: Operation
    gpu: str
    config: Config
    microseconds: float  # Measured afresh, after the winner was chosen.
    trials: tuple[Trial, ...]
    effort: str
    complete: bool  # False if a budget or a lack of memory cut the search short.
    cached: bool = False

    @property
    def tflops(self) -> float:
        return self.op.flops / self.microseconds / 1e6 if self.microseconds else 0.0
