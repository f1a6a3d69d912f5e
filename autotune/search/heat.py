"""Watches stock's time during a search, to notice when the device slows down, as with heat.

A lower clock slows arithmetic more than it slows memory, so even times that are taken beside
stock's rank the candidates differently on a hot device.
"""

from collections import deque
from statistics import median

from autotune.measure.measurer import Measurer
from autotune.measure.session import Session
from autotune.ops.problem import Problem

# Stock's time over its best: above the first it has drifted, and below the second it is back.
_DRIFTED, _RECOVERED = 1.10, 1.03
_PAUSE_SECONDS = 0.25


class HeatWatch:
    """Compares each new time of stock for one problem with its best so far."""

    def __init__(self, session: Session, problem: Problem, stock_us: float, limit: float) -> None:
        self._session, self._problem, self._limit = session, problem, limit
        self._best_us, self._recent = stock_us, deque([stock_us], 3)
        self._may_wait = True

    @property
    def cool(self) -> bool:
        return self._recent[-1] <= _RECOVERED * self._best_us

    def has_drifted(self, stock_us: float) -> bool:
        """Take note of a time of stock, and judge it."""
        self._recent.append(stock_us)
        if len(self._recent) == self._recent.maxlen:
            # A median, so that one lucky sample does not make all the others look slow.
            self._best_us = min(self._best_us, median(self._recent))
        return stock_us > _DRIFTED * self._best_us

    def wait(self, until: float) -> None:
        """Idle and time stock again until it is back, for at most half of the time to `until`."""
        session, now = self._session, self._session.clock()
        if not self._may_wait or now >= until:
            return None
        end = now + min(session.cooling_seconds, (until - now) / 2)
        while True:
            # The first look comes at once, since a single stall needs no pause.
            self.has_drifted(session.call(self._limit, Measurer.baseline, self._problem))
            if self.cool:
                return None
            if session.clock() + _PAUSE_SECONDS > end:
                return self.stop_waiting()
            session.say(f"{self._problem}: the device has slowed down; letting it cool")
            session.sleep(_PAUSE_SECONDS)

    def stop_waiting(self) -> None:
        """Wait no more for this problem, and half as long for later ones: it does not help."""
        if self._may_wait:
            self._may_wait = False
            self._session.cooling_seconds /= 2
