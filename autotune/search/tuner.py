"""Tunes a workload: runs each problem's study in its turn, and stores the results."""

import contextlib
import math
from collections.abc import Iterator, Mapping

from autotune.measure import inputs
from autotune.measure.child_process import Failure
from autotune.measure.measurer import Measurer
from autotune.measure.session import Session
from autotune.ops.problem import Problem
from autotune.results import STOCK, Config, Trial
from autotune.search import confirming, hints
from autotune.search.confirming import Outcome
from autotune.search.schedule import Effort, Schedule, Turn
from autotune.search.study import Study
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
    session: Session, store: Store, workload: Mapping[Problem, int], effort: Effort
) -> Iterator[Outcome]:
    """Each problem's outcome as it is reached. Everything finished is already in the store."""
    agenda = Schedule(store, session.backend, workload, effort, session.clock)
    total = len(agenda.waiting)
    for problem in agenda.waiting:
        inputs.check_fits(problem, session.backend)
    session.warm(agenda.waiting)
    while ready := agenda.ready(held=session.warmup.busy) or agenda.ready():
        session.done = 1 - len(agenda.waiting) / total
        turn = agenda.take(ready)
        yield turn if isinstance(turn, Outcome) else tune_problem(session, store, turn)


def tune_problem(session: Session, store: Store, turn: Turn) -> Outcome:
    try:
        with session.device():
            return _tune_problem(session, store, turn)
    except Failure as failure:
        return Outcome(turn.problem, None, f"stock MLX cannot run it ({failure})", failed=True)


def _tune_problem(session: Session, store: Store, turn: Turn) -> Outcome:
    problem, effort, device = turn.problem, turn.effort, session.backend.device
    known = hints.gather(problem, device, store)
    study = Study(session.harness.families, problem, session.backend, known.configs, known.hopeless)
    earlier = [trial for trial in store.trials(device, problem) if _still_holds(session, trial)]
    for trial in earlier:
        if not (effort.retune and trial.time_us):
            study.tell(trial.config, trial.time_us)
    kept = None if effort.retune else confirming.current_entry(session.backend, store, problem)
    if kept and any(trial.created > kept.created for trial in earlier):
        kept = None
    trials = effort.trials or next(count for reach, count in _TRIALS if known.distance <= reach)
    # A shipped winner needs only confirming, and the search follows if that fails. Where the
    # shipped search found none, only the neighbours' winners are tried.
    rounds = (0, trials) if known.shipped and not (effort.trials or effort.retune) else (trials,)
    outcome = Outcome(problem, kept, "already tuned")
    for allowed in rounds:
        searched = _search(session, store, turn, study, allowed)
        if searched or not outcome.winner:
            finalists = _finalists(session, problem, study)
            if finalists or allowed:
                seconds = min(_RACE_SECONDS, turn.share * (1 - _SEARCH_SHARE))
                hurried = bool(allowed) and not study.surveyed
                outcome = confirming.decide(session, store, problem, finalists, seconds, hurried)
        if _settled(outcome, known.shipped):
            break
    return outcome


def _settled(outcome: Outcome, shipped: Config | None) -> bool:
    """Whether a search could add nothing. A faster kernel cures neither noise nor slow launches."""
    if winner := outcome.winner:
        return winner.config != STOCK or shipped == STOCK or winner.bound == "launch"
    return outcome.note == confirming.NOISY


def _still_holds(session: Session, trial: Trial) -> bool:
    """Whether an earlier trial ran the same source in the same software."""
    known = any(family.name == trial.config.family for family in session.harness.families)
    same_software = known and trial.environment == session.backend.environment
    return same_software and session.harness.digest(trial.problem, trial.config) == trial.source


def _search(session: Session, store: Store, turn: Turn, study: Study, trials: int) -> bool:
    """Run trials for most of the turn, and say whether there were any."""
    batch = study.ask(TRIALS, trials)
    if not batch:
        return False
    problem, ceilings = turn.problem, session.ceilings
    stock_us, limit = session.prepare(problem, max(turn.left, session.harness.trial_seconds, 60))
    deadline = session.clock() + turn.share * _SEARCH_SHARE
    while batch:
        session.compilers.compile([(problem, config) for config in batch])
        for config in batch:
            session.say(f"{problem}: trial {len(study.times) + 1}, {config.family}")
            if not session.worker.running:
                # Staging again after a crash is not the next candidate's time.
                session.prepare(problem)
            best_us = min([stock_us, *(time for _, time in study.ranking())])
            try:
                result = session.worker.call(
                    limit, Measurer.trial, problem, config, best_us, ceilings
                )
            except Failure as failure:
                confirming.record(session, store, problem, config, failure)
                study.tell(config, None)
            else:
                confirming.record(session, store, problem, config, result)
                study.tell(config, result.time_us)
            if session.clock() > deadline:
                return True
        batch = study.ask(BATCH, trials)
    return True


def _finalists(session: Session, problem: Problem, study: Study) -> list[Config]:
    """The fastest few, in order. The close ones are timed again to settle it."""
    ranking = study.ranking()[:_FINALISTS]
    configs = [config for config, _ in ranking]
    close = [config for config, time in ranking if time <= _CLOSE * ranking[0][1]]
    if len(close) > 1:
        _, limit = session.prepare(problem)
        # Whichever of them failed will fail again when it is confirmed, alone.
        with contextlib.suppress(Failure):
            close = session.worker.call(len(close) * limit, Measurer.rank, problem, close)
    return close + configs[len(close) :]
