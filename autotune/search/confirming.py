"""Turns finalists into a stored result: a winner, "stock is best", or nothing on a noisy run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from autotune.backends.backend import Backend
from autotune.families import staleness
from autotune.measure.child_process import Failure
from autotune.measure.measurer import Confirmation, Measurement, Measurer
from autotune.measure.session import Session
from autotune.measure.statistics import Decision
from autotune.ops.problem import Problem
from autotune.results import STOCK, Config, Entry, State, Status, Trial
from autotune.store.database import Store
from autotune.store.records import Record, problem_to_dict, winner_to_dict

# A confirmation verifies up to four times and runs up to five races.
_TRIALS_IN_A_CONFIRMATION = 10
NOISY = "the machine is too noisy to tell; nothing was stored"
HURRIED = "the budget ran out before every family was tried; run this again to go on"


@dataclass(frozen=True, slots=True)
class Outcome:
    """What became of one problem. With no `winner`, `note` says why."""

    problem: Problem
    winner: Entry | None
    note: str = ""
    failed: bool = False


def as_record(outcome: Outcome) -> Record:
    """An outcome as plain data. With no result, its `kernel` and `speedup` are None."""
    problem = outcome.problem
    blank = {**problem_to_dict(problem), "kernel": None, "speedup": None}
    region = problem.region
    entry = winner_to_dict(outcome.winner) if outcome.winner else blank
    return {**entry, "region": region, "note": outcome.note}


def current_entry(backend: Backend, store: Store, problem: Problem) -> Entry | None:
    """The stored entry, if dispatch would trust it."""
    winner = store.entry(backend.device, problem)
    fresh = winner and staleness.state_of(winner, backend) is State.CONFIRMED
    return winner if fresh else None


def record(
    session: Session, store: Store, problem: Problem, config: Config, result: Measurement | Failure
) -> None:
    """Save a trial as it ends."""
    backend, source = session.backend, session.harness.digest(problem, config)
    trial = Trial(backend.device, backend.environment, problem, config, source, Status.OK)
    if isinstance(result, Failure):
        trial = replace(trial, status=result.status, detail=result.detail)
    else:
        trial = replace(trial, time_us=result.time_us, stock_us=result.stock_us, error=result.error)
    store.add_trial(trial)


def decide(
    session: Session,
    store: Store,
    problem: Problem,
    finalists: Sequence[Config],
    seconds: float,
    hurried: bool = False,
) -> Outcome:
    """Confirm finalists in order until one wins. Each race may take about `seconds`.

    A `hurried` search has left whole families untried, so it cannot show that stock is best.
    """
    entries = [current_entry(session.backend, store, part) for part in problem.parts]
    parts = [entry.config if entry else STOCK for entry in entries]
    stock_us, limit = session.prepare(problem)
    limit = _TRIALS_IN_A_CONFIRMATION * limit + 5 * seconds
    notes, noisy = [], False
    for config in finalists:
        session.say(f"{problem}: confirming {config.family}")
        try:
            result = session.worker.call(limit, Measurer.confirm, problem, config, parts, seconds)
        except Failure as failure:
            record(session, store, problem, config, failure)
            notes.append(f"{config.family} failed ({failure})")
            continue
        if result.verdict is Decision.WIN:
            return _stored(store, _kernel_winner(session, problem, config, result))
        stock_us, noisy = result.race.baseline_us, noisy or result.verdict is Decision.NOISY
        if not result.note:
            # The fastest finalist did not beat stock, so the slower ones will not.
            break
        notes.append(result.note)
    if noisy or hurried:
        kept = current_entry(session.backend, store, problem)
        return Outcome(problem, kept, HURRIED if hurried else NOISY)
    return _stored(store, _stock_winner(session, problem, stock_us), notes[0] if notes else "")


def _stored(store: Store, winner: Entry, note: str = "") -> Outcome:
    store.put_entry(winner)
    return Outcome(winner.problem, winner, note)


def _stock_winner(session: Session, problem: Problem, stock_us: float) -> Entry:
    return Entry(
        session.backend.device,
        session.backend.environment,
        problem,
        STOCK,
        source="",
        state=State.CONFIRMED,
        stock_us=stock_us,
        tuned_us=stock_us,
        speedup=1.0,
        low=1.0,
        high=1.0,
        floor_us=session.ceilings.floor_us(problem),
        bound=session.ceilings.bound(problem, stock_us),
    )


def _kernel_winner(
    session: Session, problem: Problem, config: Config, result: Confirmation
) -> Entry:
    family, race = session.harness.family(config.family), result.race
    return replace(
        _stock_winner(session, problem, race.baseline_us),
        config=config,
        source=session.harness.digest(problem, config),
        tuned_us=race.candidate_us,
        speedup=race.gain.middle,
        low=race.gain.low,
        high=race.gain.high,
        bound=session.ceilings.bound(problem, race.candidate_us),
        error=result.error,
        scratch_bytes=family.scratch_bytes(problem.compiled, config.params),
    )
