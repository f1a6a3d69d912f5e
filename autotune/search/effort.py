"""Checks the limits that a user sets on a search."""

from dataclasses import dataclass, replace
from typing import Self

from autotune.errors import AutotuneError

# For a whole model or program, unless the user gives one.
DEFAULT_BUDGET = 300.0
# Work that is under way at the end of a budget may go on for this long.
GRACE_SECONDS = 2.5
# However long starting up took, or a short budget would buy only imports.
_LEAST_SECONDS = 3.0


@dataclass(frozen=True, slots=True)
class Effort:
    """How hard to search.

    Attributes:
        budget: Seconds for the whole workload.
        trials: Trials for each problem in spaces too large to enumerate.
        retune: Time candidates again that earlier runs timed. Failures stay excluded.
        by_time: The workload's calls were counted, so what took the most time comes first.
    """

    budget: float | None = None
    trials: int | None = None
    retune: bool = False
    by_time: bool = False

    def __post_init__(self) -> None:
        if self.budget is not None and not (
            isinstance(self.budget, int | float) and self.budget > 0
        ):
            raise AutotuneError(f"the budget must be a positive number of seconds: {self.budget!r}")
        if self.trials is not None and not (isinstance(self.trials, int) and self.trials > 0):
            raise AutotuneError(f"trials must be a positive whole number: {self.trials!r}")

    def after(self, spent: float) -> Self:
        """Take the seconds of starting up out of the budget, and the grace out of a long one."""
        if not self.budget:
            return self
        left = self.budget - spent - min(GRACE_SECONDS, self.budget / 20)
        return replace(self, budget=max(left, min(self.budget, _LEAST_SECONDS)))
