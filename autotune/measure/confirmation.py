"""Runs the races that a verified candidate must win before it is stored."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import median
from typing import Any, NamedTuple

from autotune.measure import dependency, statistics, timing
from autotune.measure.inputs import Inputs
from autotune.measure.statistics import Decision, Interval
from autotune.measure.timing import Contender, Timer
from autotune.ops.operation import Call
from autotune.results import STOCK

# The race is judged only after these rounds: each further look is a chance of a false decision.
LOOKS = (9, 17, 33, 65)
# A gain of this much in every one of the first rounds is not noise, and needs no control.
_LANDSLIDE = 1.3
_TOLERATED_LOSS = 0.97
# No wrapper costs the host this much.
_DEAREST_WRAPPER_US = 1000.0
# By the host's clock, a gain of this much is no accident of the host's pace.
_CLEAR_GAIN = 1.25
# What saving a launch in a replayed step is worth of the GPU's time.
_LAUNCH_US = 5.0
# Looking for a loss takes shorter samples than measuring a gain.
_SHORT_SAMPLE_SECONDS = 0.002


@dataclass(frozen=True, slots=True)
class Race:
    """The result of a race. `gain` is the baseline's time over the candidate's."""

    decision: Decision
    baseline_us: float
    candidate_us: float
    gain: Interval


class Rival(NamedTuple):
    """Something that the candidate would replace, and the fewest launches that it makes."""

    name: str
    inputs: Inputs
    call: Call
    launches: int = 1


@dataclass(frozen=True, slots=True)
class Confirmation:
    """The result of a candidate's races.

    Attributes:
        race: Against stock, at the problem's own size.
        note: Any other that it lost.
        host_bound: It is the faster, but costs the host more than it saves.
    """

    decision: Decision
    race: Race
    error: float
    note: str = ""
    host_bound: bool = False


def against(
    rivals: Sequence[Rival], ours: Contender, timer: Timer, seconds: float, error: float
) -> Confirmation:
    """Race each rival for about `seconds`. The first is stock, at the problem's own size.

    A `bare` contender runs in a replayed step. There the host calls no wrapper, and the verdict's
    race guards the step as a whole.
    """
    family, races = ours.config.family, []
    for rival in rivals:
        races.append(race := _race(rival, ours, timer, seconds))
        if race.decision is not Decision.WIN:
            note = f"{family} did not beat {rival.name}" if len(races) > 1 else ""
            return Confirmation(race.decision, races[0], error, note)
    if not ours.bare and any(map(partial(_loses_by_the_host, ours, timer), rivals, races)):
        note = f"{family} costs the host more than it saves"
        return Confirmation(Decision.STOCK, races[0], error, note, host_bound=True)
    return Confirmation(Decision.WIN, races[0], error)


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


def compare(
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


def _is_clocked(inputs: Inputs) -> bool:
    return dependency.has_clock(inputs.backend) and inputs.problem.traceable


def _pair(rival: Rival, ours: Contender, timer: Timer, **how: Any) -> list[timing.Sampler]:
    theirs = ours._replace(config=STOCK, call=rival.call)
    return [timer(rival.inputs, each._replace(**how)) for each in (theirs, ours)]


def _race(rival: Rival, ours: Contender, timer: Timer, seconds: float) -> Race:
    """Race by the device's clock, if it has one. A far smaller cost to the host breaks a tie."""
    clocked = _is_clocked(rival.inputs)
    theirs, mine = _pair(rival, ours, timer, on_device=clocked, bare=clocked or ours.bare)
    timing.warm_up(rival.inputs.backend, theirs)
    race = landslide(theirs, mine) or compare(theirs, mine, seconds)
    if not clocked or race.decision is Decision.WIN:
        return race
    near = ours.bare and race.candidate_us - race.baseline_us <= _LAUNCH_US
    # The rival's launches cost the host more, and MLX's own among them would end a CUDA graph.
    if near and (rival.launches > 1 or rival.inputs.problem.wins_a_tie):
        return replace(race, decision=Decision.WIN)
    if not (near or race.gain.middle >= _TOLERATED_LOSS):
        return race
    theirs, mine = _pair(rival, ours, timer, seconds=_SHORT_SAMPLE_SECONDS)
    by_host = compare(theirs, mine, seconds, LOOKS[:1])
    clear = by_host.decision is Decision.WIN and by_host.gain.middle >= _CLEAR_GAIN
    return by_host if clear else race


def _loses_by_the_host(ours: Contender, timer: Timer, rival: Rival, race: Race) -> bool:
    """Tell whether the wrapper's cost would slow a program that waits on the host."""
    if race.baseline_us - race.candidate_us > _DEAREST_WRAPPER_US:
        return False
    ours = ours._replace(seconds=_SHORT_SAMPLE_SECONDS)
    # Uncompiled is the dearest way to call it, and no way of calling stock beats its time so far.
    dearest = timer(rival.inputs, ours._replace(compiled=False))
    # Another process on the device can only add time, so one quick sample is enough.
    if any(dearest() <= race.baseline_us for _ in range(statistics.LEAST_ROUNDS)):
        return False
    forms = (False, True) if _is_clocked(rival.inputs) else (False,)
    return any(_loses(*_pair(rival, ours, timer, compiled=compiled)) for compiled in forms)


def _loses(theirs: timing.Sampler, mine: timing.Sampler) -> bool:
    gains: list[float] = []
    while len(gains) < statistics.LEAST_ROUNDS:
        samples = timing.interleave({"theirs": theirs, "mine": mine}, 1)
        gains.append(samples["theirs"][0] / samples["mine"][0])
        if len(gains) == 2 and min(gains) > _CLEAR_GAIN:
            break
    return median(gains) < _TOLERATED_LOSS
