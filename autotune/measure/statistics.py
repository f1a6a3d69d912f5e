"""Decides a race from interleaved samples, assuming nothing about the shape of the noise."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import accumulate
from math import comb
from statistics import median

# A win must clear this, at the low end of its interval.
MARGIN = 1.03
# "Stock is best" is final only if no gain of this size could be hiding in the noise.
_HIDDEN_GAIN = 1.12
# Six is the fewest samples whose extremes bound their median with 95% confidence.
LEAST_ROUNDS = 6


class Decision(StrEnum):
    WIN = "win"
    STOCK = "stock"
    NOISY = "noisy"


@dataclass(frozen=True, slots=True)
class Interval:
    """A median ratio with its 95% confidence interval."""

    middle: float
    low: float
    high: float

    @property
    def spread(self) -> float:
        """How far from 1 the interval reaches, as a factor."""
        return max(self.high, 1 / self.low)


def ratio(slower: Sequence[float], faster: Sequence[float]) -> Interval:
    """Find the median of paired ratios, bounded by the order statistics of the sign test."""
    ratios = sorted(a / b for a, b in zip(slower, faster, strict=True))
    count = len(ratios)
    tails = accumulate(comb(count, below) / 2**count for below in range(count))
    dropped = max(0, sum(tail <= 0.025 for tail in tails) - 1)
    return Interval(median(ratios), ratios[dropped], ratios[-1 - dropped])


def judge(gain: Interval, control: Interval, last: bool) -> Decision | None:
    """Decide a race, or return None to keep sampling. `control` is stock against itself."""
    if gain.low > max(MARGIN, control.spread):
        return Decision.WIN
    if gain.high * control.spread < _HIDDEN_GAIN and (last or gain.high < MARGIN):
        return Decision.STOCK
    if not last:
        return None
    # On a quiet machine an unproved gain is at most a few percent over the margin.
    return (
        Decision.STOCK if control.spread < MARGIN and gain.high < _HIDDEN_GAIN else Decision.NOISY
    )
