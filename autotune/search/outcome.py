"""Describes how one problem's search ended, for callers to store and print."""

from dataclasses import dataclass
from enum import Enum
from typing import Self

from autotune.ops.problem import Problem, Record
from autotune.results import Entry, Trial
from autotune.store.codec import entry_to_record
from autotune.store.database import Store


class Reason(Enum):
    """How a problem's turn ended. Each value is what users read."""

    TUNED = ""
    ALREADY_TUNED = "already tuned"
    NOISY = "the machine is too noisy to tell; nothing was stored"
    MACHINE_FAULT = "the system stopped the work; run this again"
    HURRIED = "the budget ran out before it was settled; run this again to go on, or give it longer"
    UNREACHED = "the budget ran out first"
    TOO_SLOW = "skipped, as the budget is too short for it"
    NEEDLESS = "skipped, as the model's replayed steps never run it"
    TOO_BIG = "skipped"
    KERNELS_FAILED = "no kernel ran, so nothing was stored"
    FAILED = "failed"


@dataclass(frozen=True, slots=True)
class Outcome:
    """The end of one problem's turn.

    Attributes:
        entry: The result that now stands, new or not, if there is one.
        new: What the caller is to store: a new result, or an old one marked stale.
        trials: Those of this turn, also for the caller to store.
        between: Nobody asked for it: it lies between two sizes that were asked for.
    """

    problem: Problem
    reason: Reason
    detail: str = ""
    entry: Entry | None = None
    new: Entry | None = None
    trials: tuple[Trial, ...] = ()
    between: bool = False

    @classmethod
    def failure(cls, problem: Problem, cause: object) -> Self:
        return cls(problem, Reason.FAILED, " ".join(str(cause).split()))

    @property
    def note(self) -> str:
        """The reason and its detail, for users."""
        return ": ".join(filter(None, (self.reason.value, self.detail)))

    @property
    def failed(self) -> bool:
        """Whether a command should exit with status 1."""
        return self.reason in (Reason.FAILED, Reason.KERNELS_FAILED)

    def save(self, store: Store) -> None:
        if self.trials:
            store.merge((), self.trials)
        if self.new:
            store.put_entry(self.new)


def as_record(outcome: Outcome) -> Record:
    """Turn an outcome into plain data. With no result, its `kernel` and `speedup` are None."""
    problem = outcome.problem
    blank = {**problem.to_record(), "kernel": None, "speedup": None}
    entry = entry_to_record(outcome.entry) if outcome.entry else blank
    return {**entry, "region": problem.region, "note": outcome.note}
