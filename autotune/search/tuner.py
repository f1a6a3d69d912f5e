"""Tunes a workload: gives each problem its turn, and stores what the turn returns."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from autotune.measure import inputs
from autotune.measure.child_process import Failure
from autotune.measure.session import OutOfTime, Session
from autotune.ops.problem import Problem
from autotune.results import Trial
from autotune.search import order
from autotune.search.effort import GRACE_SECONDS, Effort
from autotune.search.lookahead import Lookahead
from autotune.search.order import Tier
from autotune.search.outcome import Outcome, Reason
from autotune.search.problem_search import ProblemSearch, Skipped
from autotune.search.schedule import Schedule, Turn
from autotune.store.database import Store

# A commit takes a quarter as long as a quick trial, so those are saved a few at a time.
_SAVE_SECONDS = 0.12


@dataclass(frozen=True, slots=True)
class Interlude:
    """Other work for the device, inside the budget.

    Attributes:
        after: It is run once this tier is finished, or sooner if only its `seconds` are left.
        run: Is given the seconds that are left of the budget.
        needless: Tells, once it has run, which problems the workload can do without.
        ready: Tells whether it could start at once. Until it can, the search goes on.
    """

    after: Tier
    seconds: float
    run: Callable[[float], None]
    needless: Callable[[Problem], bool] = lambda problem: False
    ready: Callable[[], bool] = lambda: True


def tune(
    session: Session,
    store: Store,
    workload: Mapping[Problem, int],
    effort: Effort,
    replayed: Collection[Problem] = (),
    interludes: Sequence[Interlude] = (),
) -> Iterator[Outcome]:
    """Tune a workload. Each problem's outcome is stored, and then yielded."""
    if workload and all(inputs.why_too_big(problem, session.backend) for problem in workload):
        inputs.check_fits(next(iter(workload)), session.backend)
    schedule = Schedule(store, session.backend, workload, effort, session.clock, True, replayed)
    schedule.start()
    schedule.reserved = sum(interlude.seconds for interlude in interludes)
    total = len(schedule.waiting)
    lookahead, due = Lookahead(session, schedule), list(interludes)

    def compile_ahead() -> None:
        # No search should keep the compilers busy during the interlude.
        lookahead.advance(due[0].after if due else max(Tier))

    def is_due(interlude: Interlude) -> bool:
        if schedule.left <= schedule.reserved:
            return True
        # Waiting for MLX's compiler could take the rest of the budget, so the interlude goes first.
        return schedule.is_past(interlude.after) and (
            interlude.ready() or not schedule.ready(held=session.warmup.busy)
        )

    compile_ahead()
    untuned = [problem for problem in schedule.waiting if not schedule.current(problem)]
    session.warm(untuned, rehearse=True)
    while True:
        while due and is_due(due[0]):
            _pause(session, schedule, due.pop(0))
        held = session.warmup.busy if schedule.left > 0 else None
        if not (problem := schedule.ready(held=held) or schedule.ready()):
            break
        spent = 1 - schedule.left / effort.budget if effort.budget else 0
        session.done = min(1, max(1 - len(schedule.waiting) / total, spent))
        if isinstance(turn := schedule.take(problem), Outcome):
            yield turn
            continue
        # A model has too many problems to announce each.
        session.topic = f"tuning {order.TITLES[turn.tier]}: " if interludes else ""
        with session.meanwhile(compile_ahead), _saving(store, session) as save:
            outcome = run_turn(session, turn, save)
        session.compilers.forget(problem)
        if outcome.new:
            store.put_entry(outcome.new)
            lookahead.settle(outcome.new, turn.replayed, turn.tier)
        if schedule.finish(outcome):
            yield outcome
    yield from schedule.skipped()


def _pause(session: Session, schedule: Schedule, interlude: Interlude) -> None:
    schedule.reserved, session.topic = max(0.0, schedule.reserved - interlude.seconds), ""
    if schedule.left > 0:
        session.release()
        with session.device():
            interlude.run(schedule.left)
        schedule.set_aside(interlude.needless)


def run_turn(
    session: Session, turn: Turn, on_trial: Callable[[Trial], None] | None = None
) -> Outcome:
    """Search for one problem. `on_trial` is given each trial as it ends, so that none is lost."""
    problem, search = turn.problem, ProblemSearch(session, turn, on_trial)
    with session.device(turn.left + GRACE_SECONDS):
        try:
            outcome = search.run()
        except Skipped as skipped:
            outcome = Outcome(problem, *skipped.args)
        except OutOfTime as late:
            outcome = Outcome(problem, Reason.HURRIED, *late.args)
        except Failure as failure:
            outcome = Outcome.failure(problem, f"stock MLX cannot run it ({failure})")
            if failure.transient:
                outcome = Outcome(problem, Reason.MACHINE_FAULT, failure.detail)
    return replace(search.judge.close(outcome, search.kept), between=turn.between)


@contextmanager
def _saving(store: Store, session: Session) -> Iterator[Callable[[Trial], None]]:
    """Give a function that saves trials. However the block ends, none is left unsaved."""
    waiting: list[Trial] = []
    saved = -math.inf

    def flush() -> None:
        nonlocal saved
        if waiting:
            store.merge((), waiting)
            waiting.clear()
        saved = session.clock()

    def save(trial: Trial) -> None:
        waiting.append(trial)
        if session.clock() > saved + _SAVE_SECONDS:
            session.soon(flush)

    try:
        yield save
    finally:
        flush()
