"""The state of dispatch: a ready route for each kind of call, and counts of the calls."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import mlx.core as mx

from autotune.backends.backend import Backend, CompileError
from autotune.dispatch import lookup, table, transforms
from autotune.dispatch.table import Table
from autotune.families import registry
from autotune.families.family import Plan
from autotune.ops.matmul.operands import Operands
from autotune.ops.problem import Problem

# Each tuned route holds a trace with its own copy of the kernel, some tens of kilobytes.
_MOST_ROUTES = 2048


@dataclass(slots=True)
class Tally:
    tuned: int = 0
    fallback: int = 0


@dataclass(frozen=True, slots=True)
class Route:
    """What to do with every call of one signature. With no `run`, that is to fall back."""

    tally: Tally
    run: transforms.Call | None = None
    target: mx.DeviceType | None = None
    # Whether the call poses a problem, tuned or not.
    readable: bool = True

    def call(self, stream: Any, *arrays: mx.array) -> Sequence[mx.array] | None:
        """The tuned outputs, or None when the caller should make the MLX call."""
        if self.run is not None:
            if stream is None:
                if outputs := self.run(*arrays):
                    self.tally.tuned += 1
                    return outputs
            elif device_type(stream) is self.target:
                with mx.stream(stream):
                    return self.call(None, *arrays)
        self.tally.fallback += 1
        return None


routes: dict[object, Route] = {}
# By problem, or by the reason why a call poses none.
_tallies: dict[Problem | str, Tally] = {}
_lock = threading.RLock()
_table: Table | None = None
_pauses: list[Table] = []
# Each is called when the routes that were handed out no longer hold.
listeners: list[Callable[[], None]] = []


def tally(subject: Problem | str) -> Tally:
    return _tallies.setdefault(subject, Tally())


UNREADABLE = Route(tally("an operand is not an MLX array"))


def current_table() -> Table:
    global _table
    with _lock:
        if _table is None:
            _table = table.load()
        return _table


def use(location: str | Path | None, backend: Backend | None = None) -> None:
    """Dispatch from this database from now on, on this back end."""
    global _table
    loaded = table.load(location, backend)
    with _lock:
        changed, _table = loaded != _table, loaded
    if changed:
        _forget()


@contextmanager
def paused(reason: str) -> Iterator[None]:
    """Within this, every call on any thread is counted and left to MLX."""
    _pauses.append(Table(absent=reason))
    try:
        _forget()
        yield
    finally:
        with _lock:
            _pauses.pop()
        _forget()


def _forget() -> None:
    with _lock:
        routes.clear()
    for listener in listeners:
        listener()


def reload() -> None:
    """Read the database again. Functions that are already compiled keep their choice."""
    use(None)


def learn(key: object, reader: lookup.Reader, *arguments: Any) -> Route:
    """Make and keep the route for a signature that has not been seen."""
    with _lock:
        known = _pauses[-1] if _pauses else current_table()
        found = lookup.attempt(reader, known, *arguments)
        counts = tally(found.problem or found.choice.reason)
        route = Route(counts, readable=found.problem is not None)
        if found.choice.tuned and known.backend:
            route = Route(counts, _launcher(found, known.backend), known.backend.target)
        if len(routes) >= _MOST_ROUTES:
            routes.clear()
        routes[key] = route
        return route


def learn_short(key: object, others: Sequence[Any], *read: Any) -> Route:
    """`learn`, for a key that leaves out the shapes and dtypes of `others` to save time.

    The guard refuses a call whose others do not fit. Such a call must not decide the key's route.
    """
    full = (key, lookup.signature(a if isinstance(a, mx.array) else None for a in others))
    with _lock:
        route = routes.get(full) or learn(full, *read)
        if route.readable:
            routes[key] = route
        return route


def counts() -> dict[Problem | str, Tally]:
    """A copy of the counts so far, by problem or by the reason why a call poses none."""
    return {key: Tally(t.tuned, t.fallback) for key, t in _tallies.copy().items()}


def stats() -> dict[str, Any]:
    """Calls since the process began: "tuned", "fallback", and the latter by shape or reason.

    A compiled function's calls are counted when it is traced, not each time it runs.
    """
    seen = counts()
    untuned = Counter({str(key): t.fallback for key, t in seen.items() if t.fallback})
    return {
        "tuned": sum(t.tuned for t in seen.values()),
        "fallback": untuned.total(),
        "untuned": dict(untuned.most_common()),
    }


def device_type(stream: Any) -> mx.DeviceType | None:
    """The kind of device of anything that MLX takes as a stream."""
    device = getattr(stream, "device", stream)
    if isinstance(device, mx.Device):
        return device.type
    return device if isinstance(device, mx.DeviceType) else None


def _launcher(found: lookup.Reading, backend: Backend) -> transforms.Call | None:
    problem, winner = found.problem, found.choice.winner
    assert problem is not None and winner is not None
    family = registry.resolve(winner.config, backend.name)
    try:
        plan: Plan = family.plan(problem.compiled, winner.config.params, backend)
    except CompileError as error:
        table.warn(f"{family.name} cannot be built ({error}); using stock MLX")
        return None
    if not found.flip:
        return transforms.compiled(problem, plan, backend.target)

    def flipped(operands: Operands) -> list[mx.array]:
        # Transposing a transposed view gives the stored matrix back, with no copy.
        weight = operands.weights[0]
        stored = weight._replace(values=mx.swapaxes(weight.values, -1, -2))
        return plan(operands._replace(weights=(stored,)))

    return transforms.compiled(
        replace(problem, layout=problem.layout[0] + "n"), flipped, backend.target
    )
