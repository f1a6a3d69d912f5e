"""The races that a verified candidate must win before it is stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from autotune.measure import comparing, dependency, statistics, timing
from autotune.measure.comparing import Race
from autotune.measure.inputs import Inputs
from autotune.measure.statistics import Decision
from autotune.measure.timing import Contender, Timer
from autotune.ops.operation import Call
from autotune.results import STOCK

_TOLERATED_LOSS = 0.97
# No wrapper costs the host this much.
_DEAREST_WRAPPER_US = 1000.0


class Rival(NamedTuple):
    """Something that the candidate would replace."""

    name: str
    inputs: Inputs
    call: Call


@dataclass(frozen=True, slots=True)
class Confirmation:
    """`race` is against stock at the problem's own size. `note` names any other that it lost."""

    decision: Decision
    race: Race
    error: float
    note: str = ""


def against(
    rivals: Sequence[Rival], ours: Contender, timer: Timer, seconds: float, error: float
) -> Confirmation:
    """Race each rival for about `seconds`. The first is stock, at the problem's own size."""
    first, *others = rivals
    # A fused problem runs only in a replayed step, and the verdict's race guards that whole step.
    fused, family = bool(first.inputs.problem.parts), ours.config.family
    main = _race(first, ours, timer, seconds, break_ties=fused)
    if main.decision is not Decision.WIN:
        return Confirmation(main.decision, main, error)
    for rival in others:
        decision = _race(rival, ours, timer, seconds, break_ties=True).decision
        if decision is not Decision.WIN:
            return Confirmation(decision, main, error, f"{family} did not beat {rival.name}")
    if not fused and _loses_uncompiled(first, ours, timer, main):
        note = f"{family} costs the host more than it saves"
        return Confirmation(Decision.STOCK, main, error, note)
    return Confirmation(Decision.WIN, main, error)


def _race(rival: Rival, ours: Contender, timer: Timer, seconds: float, break_ties: bool) -> Race:
    """By the host's clock, on which short calls all look alike. The device's may break a tie."""
    inputs, fused = rival.inputs, bool(rival.inputs.problem.parts)

    def run(on_device: bool, looks: tuple[int, ...] = comparing.LOOKS) -> Race:
        theirs, mine = (
            timer(inputs, each._replace(bare=fused, on_device=on_device))
            for each in (Contender(STOCK, rival.call), ours)
        )
        timing.warm_up(inputs.backend, theirs)
        return comparing.landslide(theirs, mine) or comparing.race(theirs, mine, seconds, looks)

    if not (break_ties and dependency.has_clock(inputs.backend)):
        return run(on_device=False)
    race = run(on_device=False, looks=(statistics.LEAST_ROUNDS,))
    tied = race.decision is not Decision.WIN and race.gain.high >= _TOLERATED_LOSS
    return run(on_device=True) if tied else race


def _loses_uncompiled(stock: Rival, ours: Contender, timer: Timer, main: Race) -> bool:
    """Whether a program that compiles nothing would lose, by the wrapper's cost to the host."""
    if main.baseline_us - main.candidate_us > _DEAREST_WRAPPER_US:
        return False
    pair = (Contender(STOCK, stock.call), ours)
    samplers = {each.config: timer(stock.inputs, each._replace(compiled=False)) for each in pair}
    for _ in range(statistics.LEAST_ROUNDS):
        samples = timing.interleave(samplers, 1)
        if samples[STOCK][0] >= _TOLERATED_LOSS * samples[ours.config][0]:
            return False
    return True
