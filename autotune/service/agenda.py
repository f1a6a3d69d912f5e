"""The problems that one kind of device has still to tune, and their shares of the budget."""

import math
import time
from collections.abc import Collection, Mapping

from autotune.backends.backend import Backend
from autotune.families import staleness
from autotune.problem import Problem
from autotune.results import State, Winner
from autotune.search import tuner, unfused
from autotune.search.deciding import Outcome
from autotune.service.tasks import Task
from autotune.store.database import Store

# With less, a problem would get too few trials to be worth starting.
_LEAST_SHARE_SECONDS = 2.0


class Agenda:
    """`waiting` is in the tuner's order: heaviest first, and a fused problem after its parts."""

    def __init__(
        self, store: Store, backend: Backend, calls: Mapping[Problem, int], effort: tuner.Effort
    ) -> None:
        self.backend, self._store, self._effort = backend, store, effort
        self.waiting = {p: math.sqrt(weight) for p, weight in tuner.schedule(calls).items()}
        self._deadline: float | None = None

    def ready(self, in_hand: Collection[Problem] = ()) -> Problem | None:
        """The next problem whose parts, which it must beat, are all finished."""
        unfinished = {problem.key for problem in (*self.waiting, *in_hand)}
        for problem in self.waiting:
            if unfinished.isdisjoint(part.key for part in unfused.parts(problem)):
                return problem
        return None

    def current_winner(self, problem: Problem) -> Winner | None:
        winner = self._store.winner(self.backend.device, problem)
        fresh = winner and staleness.state_of(winner, self.backend) is State.CONFIRMED
        return winner if fresh else None

    def take(self, problem: Problem, workers: int = 1) -> Task | Outcome:
        """The problem's task, or its outcome when no time is left. The first starts the clock."""
        portion = min(1.0, workers * self.waiting[problem] / sum(self.waiting.values()))
        del self.waiting[problem]
        now = time.monotonic()
        self._deadline = self._deadline or now + (self._effort.budget or math.inf)
        if (left := self._deadline - now) <= 0:
            kept = self.current_winner(problem)
            return Outcome(problem, kept, "already tuned" if kept else "the budget ran out first")
        share = max(left * portion, min(left, _LEAST_SHARE_SECONDS))
        device = self.backend.device
        known = tuple(self._store.winners(device)), tuple(self._store.trials(device, problem))
        return Task(problem, self._effort, share, left, *known)
