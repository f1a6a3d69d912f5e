"""Tunes a workload: shares out the budget, runs each problem's study, and stores the results."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from autotune.errors import AutotuneError
from autotune.families import registry
from autotune.problem import STOCK, Config, Problem
from autotune.results import Trial
from autotune.search import deciding, hints, stage, unfused
from autotune.search.deciding import Outcome
from autotune.search.lab import Lab
from autotune.search.study import Study
from autotune.search.workbench import Workbench
from autotune.search.worker import Failure
from autotune.store.database import Store

TRIALS = 44
# Fewer will do when the same weights are tuned for an M that is within so many doublings.
_TRIALS = ((0.35, 10), (1.0, 18), (math.inf, TRIALS))
# Asked together, and so compiled together. A larger batch would learn less from its own results.
BATCH = 8
_FINALISTS = 3
# Finalists further behind the fastest than this are not worth a second timing.
_CLOSE = 1.15
# The rest of a problem's share is kept for confirmation.
_SEARCH_SHARE = 0.7
# With less, a problem would get too few trials to be worth starting; it is better left out.
_LEAST_SHARE_SECONDS = 2.0
_RACE_SECONDS = 5.0


@dataclass(frozen=True, slots=True)
class Effort:
    """How hard to search.

    Attributes:
        budget: Seconds for the whole workload. A confirmation that has begun is finished.
        trials: Trials for each problem in spaces too large to enumerate.
        retune: Time candidates again that earlier runs timed. Failures stay excluded.
    """

    budget: float | None = None
    trials: int | None = None
    retune: bool = False

    def __post_init__(self) -> None:
        if self.budget is not None and not (
            isinstance(self.budget, int | float) and self.budget > 0
        ):
            raise AutotuneError(f"the budget must be a positive number of seconds: {self.budget!r}")
        if self.trials is not None and not (isinstance(self.trials, int) and self.trials > 0):
            raise AutotuneError(f"trials must be a positive whole number: {self.trials!r}")


def schedule(workload: Mapping[Problem, int]) -> dict[Problem, float]:
    """One problem for each key with its weight, calls times cost, heaviest first.

    The parts of a fused problem come before it, since it has to beat their winners.
    """
    chosen: dict[Problem, Problem] = {}
    weights: dict[Problem, float] = {}
    for problem, calls in sorted(workload.items(), key=lambda entry: -entry[1]):
        first = chosen.setdefault(problem.key, problem)
        weights[first] = weights.get(first, 0) + calls * problem.cost
    ordered: dict[Problem, float] = {}
    for problem in sorted(weights, key=lambda p: -weights[p]):
        for part in (*unfused.parts(problem), problem):
            first = chosen.setdefault(part.key, part)
            ordered.setdefault(first, weights.get(first, weights[problem]))
    return ordered


def tune(
    lab: Lab, store: Store, workload: Mapping[Problem, int], effort: Effort
) -> Iterator[Outcome]:
    """Each problem's outcome as it is reached. Everything finished is already in the store."""
    weights = schedule(workload)
    for problem in weights:
        stage.check_fits(problem, lab.backend)
    deadline = lab.clock() + (effort.budget or math.inf)
    lab.warmer.start(weights)
    # The square root: twice the trials do not find twice the gain.
    claims = {problem: math.sqrt(weight) for problem, weight in weights.items()}
    while claims:
        problem = next((p for p in claims if not lab.warmer.busy(p)), next(iter(claims)))
        lab.done, left = 1 - len(claims) / len(weights), deadline - lab.clock()
        share = left * claims[problem] / sum(claims.values())
        del claims[problem]
        if left <= 0 and lab.done:
            kept = deciding.current_winner(lab, store, problem)
            yield Outcome(problem, kept, "already tuned" if kept else "the budget ran out first")
        else:
            share = max(share, min(left, _LEAST_SHARE_SECONDS))
            yield tune_problem(lab, store, problem, effort, share, left)


def tune_problem(
    lab: Lab, store: Store, problem: Problem, effort: Effort, share: float, left: float
) -> Outcome:
    """Tune for about `share` seconds. Stock's own first run may take all that is `left`."""
    try:
        with lab.device():
            return _tune_problem(lab, store, problem, effort, share, left)
    except Failure as failure:
        return Outcome(problem, None, f"stock MLX cannot run it ({failure})", failed=True)


def _tune_problem(
    lab: Lab, store: Store, problem: Problem, effort: Effort, share: float, left: float
) -> Outcome:
    device = lab.backend.device
    known = hints.gather(problem, device, store)
    study = Study(lab.rig.families, problem, lab.backend, known.configs, known.hopeless)
    earlier = [trial for trial in store.trials(device, problem) if _still_holds(lab, trial)]
    for trial in earlier:
        if not (effort.retune and trial.time_us):
            study.tell(trial.config, trial.time_us)
    kept = None if effort.retune else deciding.current_winner(lab, store, problem)
    if kept and any(trial.created > kept.created for trial in earlier):
        kept = None
    trials = effort.trials or next(count for reach, count in _TRIALS if known.distance <= reach)
    # A shipped winner needs only confirming. The search follows if that fails.
    rounds = (0, TRIALS) if known.shipped and not (effort.trials or effort.retune) else (trials,)
    outcome = Outcome(problem, kept, "already tuned")
    for allowed in rounds:
        searched = _search(lab, store, problem, study, allowed, share * _SEARCH_SHARE, left)
        if searched or not outcome.winner:
            finalists = _finalists(lab, problem, study)
            if finalists or allowed:
                seconds = min(_RACE_SECONDS, share * (1 - _SEARCH_SHARE))
                outcome = deciding.decide(lab, store, problem, finalists, seconds)
        if outcome.winner and outcome.winner.config != STOCK:
            break
    return outcome


def _still_holds(lab: Lab, trial: Trial) -> bool:
    """Whether an earlier trial ran the same source in the same software."""
    sources = {family.name: registry.digest(family) for family in lab.rig.families}
    same_source = sources.get(trial.config.family) == trial.source
    return same_source and trial.environment == lab.backend.environment


def _search(
    lab: Lab, store: Store, problem: Problem, study: Study, trials: int, seconds: float, left: float
) -> bool:
    """Run trials for about `seconds`, and say whether there were any."""
    batch = study.ask(TRIALS, trials)
    if not batch:
        return False
    ceilings = lab.ceilings
    stock_us, limit = lab.prepare(problem, max(left, lab.rig.trial_seconds, 60))
    deadline = lab.clock() + seconds
    while batch:
        lab.compilers.compile([(problem, config) for config in batch])
        for config in batch:
            lab.say(f"{problem}: trial {len(study.times) + 1}, {config.family}")
            if not lab.worker.running:
                # Staging again after a crash is not the next candidate's time.
                lab.prepare(problem)
            best_us = min([stock_us, *(time for _, time in study.ranking())])
            try:
                result = lab.worker.call(limit, Workbench.trial, problem, config, best_us, ceilings)
            except Failure as failure:
                deciding.record(lab, store, problem, config, failure)
                study.tell(config, None)
            else:
                deciding.record(lab, store, problem, config, result)
                study.tell(config, result.time_us)
            if lab.clock() > deadline:
                return True
        batch = study.ask(BATCH, trials)
    return True


def _finalists(lab: Lab, problem: Problem, study: Study) -> list[Config]:
    """The fastest few, in order. The close ones are timed again to settle it."""
    ranking = study.ranking()[:_FINALISTS]
    configs = [config for config, _ in ranking]
    close = [config for config, time in ranking if time <= _CLOSE * ranking[0][1]]
    if len(close) > 1:
        _, limit = lab.prepare(problem)
        # Whichever of them failed will fail again when it is confirmed, alone.
        with contextlib.suppress(Failure):
            close = lab.worker.call(len(close) * limit, Workbench.rank, problem, close)
    return close + configs[len(close) :]
