"""Whether a stored winner may still be used here."""

from autotune.backends.backend import Backend
from autotune.errors import AutotuneError
from autotune.families import registry
from autotune.problem import STOCK
from autotune.results import State, Winner


def why_stale(winner: Winner, backend: Backend) -> str | None:
    """What has changed since a winner of this device was confirmed, or None."""
    if change := backend.environment.change_since(winner.environment):
        return change
    if winner.config != STOCK:
        try:
            family = registry.resolve(winner.config, backend.name)
        except AutotuneError as error:
            return str(error)
        if registry.digest(family) != winner.source:
            return f"the source of {family.name} changed"
    return "it was stored as stale" if winner.state is State.STALE else None


def state_of(winner: Winner, backend: Backend) -> State:
    """The state as seen from this machine, which cannot judge another device's winners."""
    ours = winner.device == backend.device and winner.state is State.CONFIRMED
    return State.STALE if ours and why_stale(winner, backend) else winner.state
