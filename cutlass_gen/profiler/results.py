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
    warnings: tuple[str, ...] = ()  # What ptxas said of its speed.

    def is_close(self, best: "Trial", factor: float) -> bool:
        return bool(self.microseconds and best.microseconds and self.microseconds <= factor * best.microseconds)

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
    interrupted: bool = False  # Then it is incomplete too, and the next search goes on from its trials.
    cached: bool = False
    apart: bool = False  # Whether another kernel ran between the launches that were timed.

    @property
    def timing(self) -> str:
        return "apart" if self.apart else "chained"

    @property
    def measured_op(self) -> Operation:
        """At the sizes that `microseconds` is for. Only where there are trials."""
        return self.op.at(self.trials[-1].sizes)

    @property
    def shipped(self) -> dict[Sizes, Trial]:
        """The winner's trial at each of the sizes that were measured."""
        firsts: dict[Sizes, Trial] = {}
        for trial in self.trials:
            firsts.setdefault(trial.sizes, trial)
        return firsts

    @property
    def dropped(self) -> dict[str, list[Config]]:
        """The candidates that failed, by the reason."""
        reasons: dict[str, list[Config]] = {}
        for trial in self.trials:
            if trial.error:
                reasons.setdefault(trial.error, []).append(trial.config)
        return reasons

    @property
    def warnings(self) -> list[str]:
        """Of the kernels that ship."""
        each = (f"{trial.config.label}: {text}" for trial in self.shipped.values() for text in trial.warnings)
        return list(dict.fromkeys(each))

    @property
    def tflops(self) -> float:
        return self.measured_op.tflops(self.microseconds) if self.microseconds and self.trials else 0.0
