"""Holds the state of dispatch: the table, the cached routes and the counts of calls."""

import os
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from functools import lru_cache
from operator import attrgetter, sub
from pathlib import Path
from typing import Any

import mlx.core as mx

from autotune.backends.backend import Backend
from autotune.dispatch import table, transforms
from autotune.dispatch.table import Table
from autotune.ops.operation import Call
from autotune.ops.problem import Problem
from autotune.results import Verdict

REPLAYED = "replayed"
_MOST_PROBLEMS = 16384
_TOO_MANY = f"their shapes came after the first {_MOST_PROBLEMS:,}, and are not listed"


@dataclass(slots=True)
class Tally:
    """How many calls ran a winner, and how many were left to MLX.

    Attributes:
        unfused: How many of the latter ran as several calls, which are counted by themselves.
    """

    tuned: int = 0
    fallback: int = 0
    unfused: int = 0


# A replayed step counts each of its problems, and spelling a key takes ten microseconds.
_key_of: Callable[[Problem], str] = lru_cache(256)(attrgetter("key"))
# Calls are counted under their problem, or under the reason why they have none.
Counts = dict[Problem | str, Tally]


class Dispatcher:
    """There is one in a process, `autotune.dispatch.dispatcher`.

    Attributes:
        routes: For each function, its routes by key. Each dict is emptied, and never replaced.
        listeners: Each is called when the routes that were handed out no longer hold.
        steps: Model steps, under `REPLAYED` or under the reason why they were not.
        verdicts: Those that a model's steps have followed.
        counting: Whether every call is hooked, winner or not, for `run` or a recording.
        recording: Whether the counts go into a recording, which must list every step's problems.
        fusing: Whether `run --fuse` asks for every model to be replayed.
    """

    def __init__(self) -> None:
        self.routes: defaultdict[Hashable, dict[Hashable, Any]] = defaultdict(dict)
        self.listeners: list[Callable[[], None]] = []
        self.steps: Counter[str] = Counter()
        self.verdicts: set[Verdict] = set()
        self.counting = self.recording = self.fusing = False
        self._tallies: Counts = {}
        self._range_tallies: dict[str, Tally] = {}
        self._table: Table | None = None
        self._pauses: list[Table] = []
        self._new_lock()
        # A thread that holds the lock during a fork is not there to release it in the child.
        os.register_at_fork(after_in_child=self._new_lock)

    def _new_lock(self) -> None:
        self.lock = threading.RLock()

    def current_table(self) -> Table:
        with self.lock:
            if self._table is None:
                self._table = table.load()
            return self._table

    def active_table(self) -> Table:
        """The table that decides calls: an empty one while dispatch is paused."""
        with self.lock:
            return self._pauses[-1] if self._pauses else self.current_table()

    def use(self, location: str | Path | None, backend: Backend | None = None) -> None:
        """Dispatch from this database from now on, on this back end."""
        loaded = table.load(location, backend)
        with self.lock:
            if self._table is not None and loaded.agrees_with(self._table):
                return
            self._table = loaded
        self._forget()

    def reload(self) -> None:
        """Read the database again. Functions that are already compiled keep their choice."""
        self.use(None)

    @contextmanager
    def paused(self, reason: str) -> Iterator[None]:
        """Within this, every call on any thread is counted and left to MLX."""
        with self.lock:
            self._pauses.append(Table(absent=reason))
        try:
            self._forget()
            yield
        finally:
            with self.lock:
                self._pauses.pop()
            self._forget()

    def _forget(self) -> None:
        self.forget_routes()
        for listener in self.listeners:
            listener()

    def forget_routes(self) -> None:
        """Decide every call afresh, and count each range under the next size that is seen."""
        with self.lock:
            for routes in self.routes.copy().values():
                routes.clear()
            self._range_tallies.clear()

    def plan(self, problem: Problem) -> Call | None:
        """Give the winner's bare plan, for a graph that no transform will see."""
        with self.lock:
            known = self.active_table()
            plan = known.plan(problem)
        if not (plan and known.backend and mx.default_device().type == known.backend.target):
            return None
        return transforms.flat(problem, plan)

    def tally(self, counted: Problem | str) -> Tally:
        """Where calls are counted. All sizes of one range count under the first that was seen."""
        if isinstance(counted, str):
            return self._tallies.setdefault(counted, Tally())
        key = _key_of(counted)
        if key not in self._range_tallies and len(self._range_tallies) >= _MOST_PROBLEMS:
            return self.tally(_TOO_MANY)
        return self._range_tallies.get(key) or self._range_tallies.setdefault(
            key, self._tallies.setdefault(counted.as_recorded, Tally())
        )

    def counts(self) -> Counts:
        """A copy of the counts so far."""
        return {key: replace(t) for key, t in self._tallies.copy().items()}

    def meter(self) -> Callable[[], Counts]:
        """A function that gives the calls made from now until it is called."""
        start = self.counts()

        def read() -> Counts:
            since = {}
            for counted, now in self.counts().items():
                before = start.get(counted, Tally())
                if now != before:
                    since[counted] = Tally(*map(sub, astuple(now), astuple(before)))
            return since

        return read

    def stats(self) -> dict[str, Any]:
        """Calls since the process began: "tuned", "fallback", and the latter by shape or reason.

        A compiled function's calls are counted when it is traced, not each time it runs.
        "replayed" counts the model steps that ran as a replay.
        """
        seen = self.counts()
        untuned = Counter({str(key): t.fallback for key, t in seen.items() if t.fallback})
        return {
            "tuned": sum(t.tuned for t in seen.values()),
            "fallback": untuned.total(),
            "untuned": dict(untuned.most_common()),
            REPLAYED: self.steps[REPLAYED],
        }
