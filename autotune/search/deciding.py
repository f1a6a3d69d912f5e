"""Turns finalists into a stored result: a winner, "stock is best", or nothing on a noisy run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from autotune.backends.backend import Backend
from autotune.families import registry, staleness
from autotune.problem import STOCK, Config, Problem
from autotune.regions.classifier import classify
from autotune.results import State, Status, Trial, Winner
from autotune.search import unfused
from autotune.search.lab import Lab
from autotune.search.statistics import Verdict
from autotune.search.workbench import Confirmation, Measurement, Workbench
from autotune.search.worker import Failure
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
    winner: Winner | None
    note: str = ""
    failed: bool = False


def as_record(outcome: Outcome) -> Record:
    """An outcome as plain data. With no result, its `kernel` and `speedup` are None."""
    problem = outcome.problem
    blank = {**problem_to_dict(problem), "kernel": None, "speedup": None}
    region = classify(problem.m, problem.n, problem.k).value
    entry = winner_to_dict(outcome.winner) if outcome.winner else blank
    return {**entry, "region": region, "note": outcome.note}


def current_winner(backend: Backend, store: Store, problem: Problem) -> Winner | None:
    """The stored entry, if dispatch would trust it."""
    winner = store.winner(backend.device, problem)
    fresh = winner and staleness.state_of(winner, backend) is State.CONFIRMED
    return winner if fresh else None


def record(
    lab: Lab, store: Store, problem: Problem, config: Config, result: Measurement | Failure
) -> None:
    """Save a trial as it ends."""
    backend, source = lab.backend, registry.digest(lab.rig.family(config.family))
    trial = Trial(backend.device, backend.environment, problem, config, source, Status.OK)
    if isinstance(result, Failure):
        trial = replace(trial, status=result.status, detail=result.detail)
    else:
        trial = replace(trial, time_us=result.time_us, stock_us=result.stock_us, error=result.error)
    store.add_trial(trial)


def decide(
    lab: Lab,
    store: Store,
    problem: Problem,
    finalists: Sequence[Config],
    seconds: float,
    hurried: bool = False,
) -> Outcome:
    """Confirm finalists in order until one wins. Each race may take about `seconds`.

    A `hurried` search has left whole families untried, so it cannot show that stock is best.
    """
    entries = [current_winner(lab.backend, store, part) for part in unfused.parts(problem)]
    parts = [entry.config if entry else STOCK for entry in entries]
    stock_us, limit = lab.prepare(problem)
    limit = _TRIALS_IN_A_CONFIRMATION * limit + 5 * seconds
    notes, noisy = [], False
    for config in finalists:
        lab.say(f"{problem}: confirming {config.family}")
        try:
            result = lab.worker.call(limit, Workbench.confirm, problem, config, parts, seconds)
        except Failure as failure:
            record(lab, store, problem, config, failure)
            notes.append(f"{config.family} failed ({failure})")
            continue
        if result.verdict is Verdict.WIN:
            return _stored(store, _kernel_winner(lab, problem, config, result))
        stock_us, noisy = result.race.baseline_us, noisy or result.verdict is Verdict.NOISY
        if not result.note:
            # The fastest finalist did not beat stock, so the slower ones will not.
            break
        notes.append(result.note)
    if noisy or hurried:
        kept = current_winner(lab.backend, store, problem)
        return Outcome(problem, kept, HURRIED if hurried else NOISY)
    return _stored(store, _stock_winner(lab, problem, stock_us), notes[0] if notes else "")


def _stored(store: Store, winner: Winner, note: str = "") -> Outcome:
    store.put_winner(winner)
    return Outcome(winner.problem, winner, note)


def _stock_winner(lab: Lab, problem: Problem, stock_us: float) -> Winner:
    return Winner(
        lab.backend.device,
        lab.backend.environment,
        problem,
        STOCK,
        source="",
        state=State.CONFIRMED,
        stock_us=stock_us,
        tuned_us=stock_us,
        speedup=1.0,
        low=1.0,
        high=1.0,
        floor_us=lab.ceilings.floor_us(problem),
        bound=lab.ceilings.bound(problem, stock_us),
    )


def _kernel_winner(lab: Lab, problem: Problem, config: Config, result: Confirmation) -> Winner:
    family, race = lab.rig.family(config.family), result.race
    return replace(
        _stock_winner(lab, problem, race.baseline_us),
        config=config,
        source=registry.digest(family),
        tuned_us=race.candidate_us,
        speedup=race.gain.middle,
        low=race.gain.low,
        high=race.gain.high,
        bound=lab.ceilings.bound(problem, race.candidate_us),
        error=result.error,
        scratch_bytes=family.scratch_bytes(problem.key, config.params),
    )
