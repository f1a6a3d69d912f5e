"""Races a candidate against a baseline, beside a control, until there is a decision."""

import time
from dataclasses import dataclass
from statistics import median

from autotune.measure import statistics, timing
from autotune.measure.statistics import Decision, Interval

# The race is judged only after these rounds: each further look is a chance of a false decision.
LOOKS = (9, 17, 33, 65)
# A gain of this much in every one of the first rounds is not noise, and needs no control.
_LANDSLIDE = 1.3


@dataclass(frozen=True, slots=True)
class Race:
    """The result of a race. `gain` is the baseline's time over the candidate's."""

    decision: Decision
    baseline_us: float
    candidate_us: float
    gain: Interval


def landslide(baseline: timing.Sampler, candidate: timing.Sampler) -> Race | None:
    """Return a win if the candidate is far ahead in each of a few rounds, or else None."""
    theirs: list[float] = []
    ours: list[float] = []
    for _ in range(statistics.LEAST_ROUNDS):
        taken = timing.interleave({"baseline": baseline, "candidate": candidate}, 1)
        theirs += taken["baseline"]
        ours += taken["candidate"]
        if theirs[-1] < _LANDSLIDE * ours[-1]:
            return None
    return Race(Decision.WIN, median(theirs), median(ours), statistics.ratio(theirs, ours))


def race(
    baseline: timing.Sampler,
    candidate: timing.Sampler,
    seconds: float,
    looks: tuple[int, ...] = LOOKS,
) -> Race:
    """Sample until a decision, or until `seconds` have passed and an interval can be given."""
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
        if decision := statistics.judge(gain, control, last=late or rounds == looks[-1]):
            return Race(decision, median(samples["baseline"]), median(samples["candidate"]), gain)
