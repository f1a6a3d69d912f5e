"""Checks the limits that a user sets on a search."""

from dataclasses import dataclass

from autotune.errors import AutotuneError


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
