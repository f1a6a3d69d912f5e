"""Tunes a workload: runs each problem's study in its turn, and stores the results."""

import contextlib
import math
from collections.abc import Iterator, Mapping

from autotune.families import registry
from autotune.problem import STOCK, Config, Problem
from autotune.results import Trial
from autotune.search import deciding, hints, stage
from autotune.search.agenda import Agenda, Effort, Turn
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
_RACE_SECONDS = 5.0


def tune(
    lab: Lab, store: Store, workload: Mapping[Problem, int], effort: Effort
) -> Iterator[Outcome]:
    """Each problem's outcome as it is reached. Everything finished is already in the store."""
    agenda = Agenda(store, lab.backend, workload, effort, lab.clock)
    total = len(agenda.waiting)
    for problem in agenda.waiting:
        stage.check_fits(problem, lab.backend)
    lab.warm(agenda.waiting)
    while ready := agenda.ready(held=lab.warmer.busy) or agenda.ready():
        lab.done = 1 - len(agenda.waiting) / total
        turn = agenda.take(ready)
        yield turn if isinstance(turn, Outcome) else tune_problem(lab, store, turn)


def tune_problem(lab: Lab, store: Store, turn: Turn) -> Outcome:
    try:
        with lab.device():
            return _tune_problem(lab, store, turn)
    except Failure as failure:
        return Outcome(turn.problem, None, f"stock MLX cannot run it ({failure})", failed=True)


def _tune_problem(lab: Lab, store: Store, turn: Turn) -> Outcome:
    problem, effort, device = turn.problem, turn.effort, lab.backend.device
    known = hints.gather(problem, device, store)
    study = Study(lab.rig.families, problem, lab.backend, known.configs, known.hopeless)
    earlier = [trial for trial in store.trials(device, problem) if _still_holds(lab, trial)]
    for trial in earlier:
        if not (effort.retune and trial.time_us):
            study.tell(trial.config, trial.time_us)
    kept = None if effort.retune else deciding.current_winner(lab.backend, store, problem)
    if kept and any(trial.created > kept.created for trial in earlier):
        kept = None
    trials = effort.trials or next(count for reach, count in _TRIALS if known.distance <= reach)
    # A shipped winner needs only confirming, and the search follows if that fails. Where the
    # shipped search found none, only the neighbours' winners are tried.
    rounds = (0, trials) if known.shipped and not (effort.trials or effort.retune) else (trials,)
    outcome = Outcome(problem, kept, "already tuned")
    for allowed in rounds:
        searched = _search(lab, store, turn, study, allowed)
        if searched or not outcome.winner:
            finalists = _finalists(lab, problem, study)
            if finalists or allowed:
                seconds = min(_RACE_SECONDS, turn.share * (1 - _SEARCH_SHARE))
                hurried = bool(allowed) and not study.surveyed
                outcome = deciding.decide(lab, store, problem, finalists, seconds, hurried)
        if _settled(outcome, known.shipped):
            break
    return outcome


def _settled(outcome: Outcome, shipped: Config | None) -> bool:
    """Whether a search could add nothing. A faster kernel cures neither noise nor slow launches."""
    if winner := outcome.winner:
        return winner.config != STOCK or shipped == STOCK or winner.bound == "launch"
    return outcome.note == deciding.NOISY


def _still_holds(lab: Lab, trial: Trial) -> bool:
    """Whether an earlier trial ran the same source in the same software."""
    sources = {family.name: registry.digest(family) for family in lab.rig.families}
    same_source = sources.get(trial.config.family) == trial.source
    return same_source and trial.environment == lab.backend.environment


def _search(lab: Lab, store: Store, turn: Turn, study: Study, trials: int) -> bool:
    """Run trials for most of the turn, and say whether there were any."""
    batch = study.ask(TRIALS, trials)
    if not batch:
        return False
    problem, ceilings = turn.problem, lab.ceilings
    stock_us, limit = lab.prepare(problem, max(turn.left, lab.rig.trial_seconds, 60))
    deadline = lab.clock() + turn.share * _SEARCH_SHARE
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
