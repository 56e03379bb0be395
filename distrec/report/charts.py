"""The geometry of a line chart, which a template draws as SVG. Matplotlib would add a second to every run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class Series:
    label: str
    values: Sequence[float]
    """For the epochs from 1 on."""
    is_background: bool = False


@dataclass(frozen=True)
class Axis:
    """From the first tick, at `start` on the page, to the last, at `end`."""

    ticks: list[float]
    start: float
    end: float

    def place(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + share * (self.end - self.start), 1)


class Chart:
    """`marked` is an epoch to point out. Of background series, the outliers are left off."""

    WIDTH: ClassVar[int] = 460
    HEIGHT: ClassVar[int] = 250

    def __init__(self, title: str, series: Sequence[Series], marked: int = 0) -> None:
        self.title, self.marked = title, marked
        self.series = sorted(series, key=lambda line: not line.is_background)
        values = [value for line in series if not line.is_background for value in line.values]
        others = sorted(value for line in series if line.is_background for value in line.values)
        values += others[len(others) // 10 : len(others) - len(others) // 10]
        epochs = max(len(line.values) for line in series)
        self.x = Axis(round_ticks(0, max(epochs, 4), least_step=1), 52, self.WIDTH - 12)
        self.y = Axis(round_ticks(min(values), max(values)), self.HEIGHT - 36, 10)

    def points(self, line: Series) -> list[tuple[float, float]]:
        points = ((self.x.place(epoch), self.y.place(value)) for epoch, value in enumerate(line.values, 1))
        return [(x, y) for x, y in points if self.y.end <= y <= self.y.start]


def round_ticks(low: float, high: float, least_step: float = 0) -> list[float]:
    """About five, a step of 1, 2 or 5 times a power of ten apart, that reach around `low` and `high`."""
    rough = max((high - low) / 6, least_step, abs(high) * 1e-4) or 1
    step = next(size for n in (1, 2, 5, 10) if (size := n * 10.0 ** math.floor(math.log10(rough))) >= rough)
    first = math.floor(low / step)
    return [index * step for index in range(first, max(math.ceil(high / step), first + 1) + 1)]
