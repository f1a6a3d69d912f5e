"""Decides whether a stored entry may still be used here."""

from autotune.backends.backend import Backend
from autotune.errors import AutotuneError
from autotune.families import digest, registry
from autotune.results import STOCK, Entry, State


def why_stale(entry: Entry, backend: Backend) -> str | None:
    """Say what has changed since an entry of this device was confirmed, or return None."""
    if change := backend.environment.change_since(entry.environment):
        return change
    if entry.config != STOCK:
        try:
            family = registry.resolve(entry.config, backend.name)
        except AutotuneError as error:
            return str(error)
        if digest.of(family, entry.problem, entry.config, backend) != entry.source:
            also = " or its rival" if entry.problem.rival else ""
            return f"the source of {family.name}{also} changed"
    return "it was stored as stale" if entry.state is State.STALE else None


def state_of(entry: Entry, backend: Backend) -> State:
    """Return an entry's state as seen here. Another device's entries cannot be judged."""
    waiting = entry.state is State.UNCONFIRMED and entry.environment == backend.environment
    ours = entry.device == backend.device and not waiting
    return State.STALE if ours and why_stale(entry, backend) else entry.state


def trusted(entry: Entry | None, backend: Backend) -> Entry | None:
    """Return the entry if dispatch would use it, or else None."""
    return entry if entry and state_of(entry, backend) is State.CONFIRMED else None
