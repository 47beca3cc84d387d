"""Places numbers along the axis of a chart."""

import math
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class LogScale:
    low: float
    high: float
    start: float  # Where `low` is drawn.
    end: float

    @classmethod
    def around(cls, values: Iterable[float], start: float, end: float) -> "LogScale":
        positive = [value for value in values if value > 0] or [1]
        return cls(min(positive) / 1.15, max(positive) * 1.15, start, end)

    def __call__(self, value: float) -> float:
        share = math.log(max(value, self.low) / self.low) / math.log(self.high / self.low)
        return round(self.start + share * (self.end - self.start), 1)

    @property
    def ticks(self) -> list[float]:
        """Round numbers: the fewest kinds of them that give at least three."""
        powers = [
            10.0**exponent for exponent in range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)))
        ]
        for digits in (
            (1,),
            (1, 2, 5),
            (1, 1.5, 2, 3, 5, 7),
            (1, 1.1, 1.2, 1.4, 1.6, 1.8, 2, 2.5, 3, 3.5, 4, 5, 6, 7, 8, 9),
        ):
            ticks = [digit * power for power in powers for digit in digits if self.low <= digit * power <= self.high]
            if len(ticks) >= 3:
                break
        return ticks
