"""Races a candidate against a baseline, beside a control, until there is a verdict."""

import time
from dataclasses import dataclass
from statistics import median

from autotune.measure import statistics, timing
from autotune.measure.statistics import Decision, Interval

# The verdict is looked at only after these rounds: each further look is a chance of a false one.
_LOOKS = (9, 17, 33, 65)


@dataclass(frozen=True, slots=True)
class Race:
    """`gain` is the baseline's time over the candidate's; `control` the baseline's over its own."""

    verdict: Decision
    baseline_us: float
    candidate_us: float
    gain: Interval
    control: Interval


def race(
    baseline: timing.Sampler,
    candidate: timing.Sampler,
    seconds: float,
    looks: tuple[int, ...] = _LOOKS,
) -> Race:
    """Sample until a verdict, or until `seconds` have passed and an interval can be given."""
    samplers = {"baseline": baseline, "control": baseline, "candidate": candidate}
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    deadline = time.monotonic() + seconds
    rounds = 0
    while True:
        rounds += 1
        for name, taken in timing.interleave(samplers, 1).items():
            samples[name] += taken
        late = rounds >= statistics.LEAST_ROUNDS and time.monotonic() > deadline
        if not late and rounds not in looks:
            continue
        gain = statistics.ratio(samples["baseline"], samples["candidate"])
        control = statistics.ratio(samples["baseline"], samples["control"])
        if verdict := statistics.judge(gain, control, last=late or rounds == looks[-1]):
            times = median(samples["baseline"]), median(samples["candidate"])
            return Race(verdict, *times, gain, control)
