"""The problems that one kind of device has still to tune, and their shares of the budget."""

import math
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from autotune.backends.backend import Backend
from autotune.errors import AutotuneError
from autotune.ops.problem import Problem
from autotune.search import confirming
from autotune.search.confirming import Outcome
from autotune.store.database import Store

# With less, a problem would get too few trials to be worth starting; it is better left out.
_LEAST_SHARE_SECONDS = 2.0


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
    chosen: dict[str, Problem] = {}
    weights: dict[Problem, float] = {}
    for problem, calls in sorted(workload.items(), key=lambda entry: -entry[1]):
        first = chosen.setdefault(problem.key, problem)
        weights[first] = weights.get(first, 0) + calls * problem.cost
    ordered: dict[Problem, float] = {}
    for problem in sorted(weights, key=lambda p: -weights[p]):
        for part in (*problem.parts, problem):
            first = chosen.setdefault(part.key, part)
            ordered.setdefault(first, weights.get(first, weights[problem]))
    return ordered


@dataclass(frozen=True, slots=True)
class Turn:
    """A problem's turn: about `share` seconds, of those `left` for the whole workload."""

    problem: Problem
    effort: Effort
    share: float
    left: float


class Schedule:
    """`waiting` is in the order of `schedule`."""

    def __init__(
        self,
        store: Store,
        backend: Backend,
        calls: Mapping[Problem, int],
        effort: Effort,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.store, self.backend, self._effort, self._clock = store, backend, effort, clock
        # The square root: twice the trials do not find twice the gain.
        self.waiting = {problem: math.sqrt(weight) for problem, weight in schedule(calls).items()}
        self._deadline: float | None = None

    def ready(
        self, in_hand: Collection[Problem] = (), held: Callable[[Problem], bool] | None = None
    ) -> Problem | None:
        """The next problem that is not `held`, and whose parts, which it must beat, are done."""
        unfinished = {problem.key for problem in (*self.waiting, *in_hand)}
        for problem in self.waiting:
            parts = (part.key for part in problem.parts)
            if unfinished.isdisjoint(parts) and not (held and held(problem)):
                return problem
        return None

    def take(self, problem: Problem, workers: int = 1) -> Turn | Outcome:
        """The problem's turn, or its outcome when no time is left. The first starts the clock."""
        portion = min(1.0, workers * self.waiting[problem] / sum(self.waiting.values()))
        del self.waiting[problem]
        now = self._clock()
        self._deadline = self._deadline or now + (self._effort.budget or math.inf)
        if (left := self._deadline - now) <= 0:
            kept = confirming.current_entry(self.backend, self.store, problem)
            return Outcome(problem, kept, "already tuned" if kept else "the budget ran out first")
        share = max(left * portion, min(left, _LEAST_SHARE_SECONDS))
        return Turn(problem, self._effort, share, left)
