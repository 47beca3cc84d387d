"""Places numbers along the axis of a chart."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

_CHARACTER_WIDTH, _LINE_HEIGHT = 7, 13
_FINEST_DIGITS = (1, 1.1, 1.2, 1.4, 1.6, 1.8, 2, 2.5, 3, 3.5, 4, 5, 6, 7, 8, 9)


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
        share = math.log(value / self.low) / math.log(self.high / self.low)
        return round(self.start + share * (self.end - self.start), 1)

    @property
    def ticks(self) -> list[float]:
        """Round numbers: the fewest kinds of them that give at least three."""
        exponents = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)))
        powers = [10.0**exponent for exponent in exponents]
        for digits in ((1,), (1, 2, 5), (1, 1.5, 2, 3, 5, 7), _FINEST_DIGITS):
            ticks = [digit * power for power in powers for digit in digits if self.low <= digit * power <= self.high]
            if len(ticks) >= 3:
                break
        return ticks


def label_heights(labels: Sequence[tuple[str, float, float]]) -> list[float]:
    """For texts that end at these places: each as high as its place, or as far below as keeps it off the others."""
    heights: dict[int, float] = {}
    for index in sorted(range(len(labels)), key=lambda index: labels[index][2]):
        text, x, y = labels[index]
        beside = (
            height
            for other, height in heights.items()
            if -_CHARACTER_WIDTH * len(text) < labels[other][1] - x < _CHARACTER_WIDTH * len(labels[other][0])
        )
        for height in sorted(beside):
            y = height + _LINE_HEIGHT if abs(height - y) < _LINE_HEIGHT else y
        heights[index] = y
    return [heights[index] for index in range(len(labels))]
