"""One problem, tuned away from the database: in a job's process, or on a cluster's worker."""

from dataclasses import dataclass
from typing import cast

from autotune.errors import AutotuneError
from autotune.problem import Problem
from autotune.results import Device, Trial, Winner
from autotune.search import stage, tuner
from autotune.search.agenda import Agenda, Turn
from autotune.search.deciding import Outcome
from autotune.search.lab import Lab
from autotune.store.database import Store


@dataclass(frozen=True, slots=True)
class Task:
    """A problem's turn, with all that its search would read from the store.

    Attributes:
        winners: The device's, as hints and as the rivals of a fused problem.
        trials: This problem's, from earlier runs.
    """

    turn: Turn
    winners: tuple[Winner, ...]
    trials: tuple[Trial, ...]

    @property
    def problem(self) -> Problem:
        return self.turn.problem


def take(agenda: Agenda, problem: Problem, workers: int = 1) -> Task | Outcome:
    """The problem's task, or its outcome when no time is left."""
    if isinstance(turn := agenda.take(problem, workers), Outcome):
        return turn
    store, device = agenda.store, agenda.backend.device
    return Task(turn, tuple(store.winners(device)), tuple(store.trials(device, problem)))


@dataclass(frozen=True, slots=True)
class Findings:
    """The outcome, with all that the search would have written to the store."""

    outcome: Outcome
    winner: Winner | None = None
    trials: tuple[Trial, ...] = ()

    @classmethod
    def failure(cls, problem: Problem, cause: object) -> "Findings":
        return cls(Outcome(problem, None, " ".join(str(cause).split()), failed=True))

    def save(self, store: Store) -> None:
        if self.trials:
            store.merge((), self.trials)
        if self.winner:
            store.put_winner(self.winner)


class _Notebook:
    """Stands in for the store during one task."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self.new_trials: list[Trial] = []
        self.new_winner: Winner | None = None

    def winners(self, device: Device) -> list[Winner]:
        return list(self._task.winners)

    def winner(self, device: Device, problem: Problem) -> Winner | None:
        known = filter(None, (self.new_winner, *self._task.winners))
        return next((winner for winner in known if winner.problem.key == problem.key), None)

    def trials(self, device: Device, problem: Problem) -> list[Trial]:
        known = (*self._task.trials, *self.new_trials)
        return [trial for trial in known if trial.problem.key == problem.key]

    def add_trial(self, trial: Trial) -> None:
        self.new_trials.append(trial)

    def put_winner(self, winner: Winner) -> None:
        self.new_winner = winner


def perform(lab: Lab, task: Task) -> Findings:
    notebook, problem = _Notebook(task), task.problem
    try:
        stage.check_fits(problem, lab.backend)
        store = cast(Store, notebook)
        outcome = tuner.tune_problem(lab, store, task.turn)
    except AutotuneError as error:
        outcome = Outcome(problem, None, str(error), failed=True)
    return Findings(outcome, notebook.new_winner, tuple(notebook.new_trials))
