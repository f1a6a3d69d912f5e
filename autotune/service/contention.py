"""Decides which timings to distrust because the device was in use, and when to try again."""

import time
from dataclasses import replace

from autotune.results import State, Status
from autotune.search.outcome import Outcome, Reason

MOST_ATTEMPTS = 10
# A program's counts are written every 2 s and read every second.
_BUSY_SECONDS = 5.0
# A program that never pauses must get winners too, but is disturbed only this often for a job.
_ATTEMPTS_WHILE_BUSY = 3
_PATIENCE_SECONDS = 8.0
# Stock ran interleaved under the same load, which may hide a gain but hardly invents one this big.
_CLEAR_WIN = 1.25
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 5.0, 900.0
# Another program's use of the device cannot cause these.
_LASTING = (Status.WRONG, Status.COMPILE)


class Activity:
    """Remembers when a followed program last used this device."""

    def __init__(self) -> None:
        self._quiet_from = 0.0

    def note(self) -> None:
        self._quiet_from = time.time() + _BUSY_SECONDS

    def busy_since(self, moment: float) -> bool:
        return self._quiet_from > moment

    def allows(self, due: float, attempts: int) -> bool:
        """Tell whether a queued job may start now."""
        now = time.time()
        if self.busy_since(now):
            return attempts < _ATTEMPTS_WHILE_BUSY and now >= due + _PATIENCE_SECONDS
        return now >= due


def retry_seconds(attempts: int) -> float:
    return min(_FIRST_RETRY_SECONDS * 2.0 ** (attempts - 1), _LONGEST_RETRY_SECONDS)


def trustworthy(outcome: Outcome, busy: bool) -> tuple[Outcome, bool]:
    """Keep the part of an outcome that can be stored, and say if it must be tried again."""
    if not (busy or outcome.reason in (Reason.NOISY, Reason.MACHINE_FAULT)):
        return outcome, False
    new = outcome.new
    clear = new is not None and new.state is State.CONFIRMED and new.low >= _CLEAR_WIN
    trials = tuple(trial for trial in outcome.trials if trial.status in _LASTING)
    return replace(outcome, new=new if clear else None, trials=trials), not clear
