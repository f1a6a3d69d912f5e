"""One problem, tuned away from the database: in a job's process, or on a cluster's worker."""

from dataclasses import dataclass
from typing import cast

from autotune.backends.device import Device
from autotune.errors import AutotuneError
from autotune.measure import inputs
from autotune.measure.session import Session
from autotune.ops.problem import Problem
from autotune.results import Entry, Trial
from autotune.search import tuner
from autotune.search.confirming import Outcome
from autotune.search.schedule import Schedule, Turn
from autotune.store.database import Store


@dataclass(frozen=True, slots=True)
class Task:
    """A problem's turn, with all that its search would read from the store.

    Attributes:
        winners: The device's, as hints and as the rivals of a fused problem.
        trials: This problem's, from earlier runs.
    """

    turn: Turn
    winners: tuple[Entry, ...]
    trials: tuple[Trial, ...]

    @property
    def problem(self) -> Problem:
        return self.turn.problem


def take(agenda: Schedule, problem: Problem, workers: int = 1) -> Task | Outcome:
    """The problem's task, or its outcome when no time is left."""
    if isinstance(turn := agenda.take(problem, workers), Outcome):
        return turn
    store, device = agenda.store, agenda.backend.device
    return Task(turn, tuple(store.entries(device)), tuple(store.trials(device, problem)))


@dataclass(frozen=True, slots=True)
class Findings:
    """The outcome, with all that the search would have written to the store."""

    outcome: Outcome
    winner: Entry | None = None
    trials: tuple[Trial, ...] = ()

    @classmethod
    def failure(cls, problem: Problem, cause: object) -> "Findings":
        return cls(Outcome(problem, None, " ".join(str(cause).split()), failed=True))

    def save(self, store: Store) -> None:
        if self.trials:
            store.merge((), self.trials)
        if self.winner:
            store.put_entry(self.winner)


class _Notebook:
    """Stands in for the store during one task."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self.new_trials: list[Trial] = []
        self.new_winner: Entry | None = None

    def entries(self, device: Device) -> list[Entry]:
        return list(self._task.winners)

    def entry(self, device: Device, problem: Problem) -> Entry | None:
        known = filter(None, (self.new_winner, *self._task.winners))
        return next((winner for winner in known if winner.problem.key == problem.key), None)

    def trials(self, device: Device, problem: Problem) -> list[Trial]:
        known = (*self._task.trials, *self.new_trials)
        return [trial for trial in known if trial.problem.key == problem.key]

    def add_trial(self, trial: Trial) -> None:
        self.new_trials.append(trial)

    def put_entry(self, winner: Entry) -> None:
        self.new_winner = winner


def perform(session: Session, task: Task) -> Findings:
    notebook, problem = _Notebook(task), task.problem
    try:
        inputs.check_fits(problem, session.backend)
        store = cast(Store, notebook)
        outcome = tuner.tune_problem(session, store, task.turn)
    except AutotuneError as error:
        outcome = Outcome(problem, None, str(error), failed=True)
    return Findings(outcome, notebook.new_winner, tuple(notebook.new_trials))
