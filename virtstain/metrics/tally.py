"""Scores kept as sums, so that fields pool into slides, patients and cohorts without their pixels."""

import math
from dataclasses import astuple, dataclass
from typing import Self

import numpy as np


@dataclass(frozen=True)
class Tally:
    def __add__(self, other: Self) -> Self:
        return type(self)(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


@dataclass(frozen=True)
class Ratio(Tally):
    part: float = 0
    whole: float = 0

    @property
    def value(self) -> float:
        """NaN if there was nothing to count."""
        return self.part / self.whole if self.whole else math.nan


@dataclass(frozen=True)
class Correlation(Tally):
    count: float = 0
    a: float = 0
    b: float = 0
    aa: float = 0
    bb: float = 0
    ab: float = 0

    @classmethod
    def of(cls, first: np.ndarray, second: np.ndarray) -> Self:
        a, b = first.astype(np.float64), second.astype(np.float64)
        return cls(a.size, *(float(x.sum()) for x in (a, b, a * a, b * b, a * b)))

    @property
    def value(self) -> float:
        """Pearson's r; NaN if either side is constant."""
        spread_a, spread_b = self.count * self.aa - self.a**2, self.count * self.bb - self.b**2
        if spread_a <= 1e-12 * self.count * self.aa or spread_b <= 1e-12 * self.count * self.bb:
            return math.nan
        return (self.count * self.ab - self.a * self.b) / math.sqrt(spread_a * spread_b)
