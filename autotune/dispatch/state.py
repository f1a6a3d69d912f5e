"""The state of dispatch: the table, a ready route for each kind of call, and counts."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mlx.core as mx

from autotune.backends.backend import Backend
from autotune.dispatch import table
from autotune.dispatch.route import Route, Tally
from autotune.dispatch.table import Table
from autotune.dispatch.transforms import Guarded
from autotune.errors import AutotuneError
from autotune.ops.operation import Call
from autotune.ops.problem import Problem

# What calls are counted under: their problem, or the reason why they pose none.
Subject = Problem | str
# Gives a call's problem, or a route of its own. It raises `AutotuneError` if the call poses none.
Reader = Callable[..., Problem | Route]
# Sets up a new route, whose problem it finds there, from the table.
Builder = Callable[[Route, Table], None]

REPLAYED = "replayed"
_MOST_ROUTES = 2048
_MOST_PROBLEMS = 16384
_TOO_MANY = f"their shapes came after the first {_MOST_PROBLEMS:,}, and are not listed"


def launch_winner(route: Route, known: Table) -> None:
    assert route.problem is not None
    if (plan := known.plan(route.problem)) and known.backend:
        route.launch(Guarded(route.problem, plan, known.backend.target))


class Dispatcher:
    """There is one in a process, `autotune.dispatch.dispatcher`.

    Attributes:
        routes: By whatever key a wrapper builds from a call. It is emptied, never replaced.
        listeners: Each is called when the routes that were handed out no longer hold.
        steps: Model steps, under `REPLAYED` or under the reason why they were not.
        counting: Whether every call is hooked, winner or not, for `run` or a recording.
        recording: Whether the counts go into a recording, and so must be exact.
        fusing: Whether `run --fuse` asks for every model to be replayed.
    """

    def __init__(self) -> None:
        self.routes: dict[object, Route] = {}
        self.listeners: list[Callable[[], None]] = []
        self.steps: Counter[str] = Counter()
        self.counting = self.recording = self.fusing = False
        self._by_range: dict[object, Route] = {}
        self._by_problem: dict[object, Route] = {}
        self._tallies: dict[Subject, Tally] = {}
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
            for known in (self.routes, self._by_range, self._by_problem, self._range_tallies):
                known.clear()

    def route(self, problem: Problem, build: Builder = launch_winner) -> Route:
        """The one route of the sizes in this problem's range that share its choice."""
        with self.lock:
            known = self.active_table()
            # Settings, such as attention's scale, share a kernel but not a call.
            key = (problem.key, problem.settings, build)
            if (route := self._by_problem.get(key)) is None:
                route = Route(self.tally(problem), problem)
                build(route, known)
                _keep(self._by_problem, key, route)
            return route

    def plan(self, problem: Problem) -> Call | None:
        """The winner's bare plan, for a trace that no transform will see. It counts as one call."""
        route = self.route(problem)
        if route.plan is None or mx.default_device().type != route.target:
            route.tally.fallback += 1
            return None
        route.tally.tuned += 1
        return route.plan

    def learn(self, key: object, read: Reader, *arguments: Any) -> Route:
        """Make the route for a call that has not been seen, and keep it in `routes`."""
        with self.lock:
            return _keep(self.routes, key, self._read(read, arguments))

    def learn_range(self, key: object, exact: object, read: Reader, *arguments: Any) -> Route:
        """`learn`, for a `key` that names a range of sizes and not the size, as `exact` does."""
        with self.lock:
            route = self.routes.get(exact) or self._read(read, arguments)
            return _keep(self.routes, key, route)

    def recall(self, key: object, ranged: object) -> Route | None:
        """The route that `learn_short` found for another size in the range, now under `key` too."""
        with self.lock:
            route = self._by_range.get(ranged)
            return route and _keep(self.routes, key, route)

    def learn_short(
        self, key: object, ranged: object, full: object, read: Reader, *arguments: Any
    ) -> Route:
        """`learn`, for a `key` that leaves out some shapes and dtypes to save time.

        The guard refuses a call that does not fit its key's route. A call that poses no problem
        must not decide that route, so it is kept under `full`, which leaves out only the size.

        Args:
            ranged: `key`, with the size's range in place of the size.
        """
        with self.lock:
            route = self._by_range.get(full) or self._read(read, arguments)
            if route.problem is None:
                return _keep(self._by_range, full, route)
            _keep(self._by_range, ranged, route)
            return _keep(self.routes, key, route)

    def _read(self, read: Reader, arguments: tuple[Any, ...]) -> Route:
        try:
            found = read(*arguments)
        except AutotuneError as error:
            return Route(self.tally(str(error)))
        return found if isinstance(found, Route) else self.route(found)

    def tally(self, subject: Subject) -> Tally:
        """Where calls are counted. All sizes of one range count under the first that was seen."""
        if isinstance(subject, str):
            return self._tallies.setdefault(subject, Tally())
        key = subject.key
        if key not in self._range_tallies and len(self._range_tallies) >= _MOST_PROBLEMS:
            return self.tally(_TOO_MANY)
        return self._range_tallies.get(key) or self._range_tallies.setdefault(
            key, self._tallies.setdefault(subject, Tally())
        )

    def counts(self) -> dict[Subject, Tally]:
        """A copy of the counts so far."""
        return {key: Tally(t.tuned, t.fallback) for key, t in self._tallies.copy().items()}

    def meter(self) -> Callable[[], dict[Subject, Tally]]:
        """A function that gives the calls made from now until it is called."""
        start = self.counts()

        def read() -> dict[Subject, Tally]:
            since = {}
            for subject, now in self.counts().items():
                before = start.get(subject, Tally())
                if now != before:
                    since[subject] = Tally(now.tuned - before.tuned, now.fallback - before.fallback)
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


def _keep(routes: dict[object, Route], key: object, route: Route) -> Route:
    if len(routes) >= _MOST_ROUTES:
        routes.clear()
    routes[key] = route
    return route
