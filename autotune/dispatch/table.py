"""This device's winners, read once from the local database."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from autotune import backends, locations
from autotune.backends.backend import Backend
from autotune.errors import AutotuneError
from autotune.families import legality, registry, staleness
from autotune.ops.problem import Problem
from autotune.results import STOCK, Entry, State
from autotune.store import snapshot
from autotune.store.location import is_url


@dataclass(frozen=True, slots=True)
class Choice:
    """What would run a problem, and why. `winner` is its stored entry, used or not."""

    reason: str
    winner: Entry | None = None
    tuned: bool = False


@dataclass(frozen=True)
class Table:
    """A choice for each stored `Problem.key`, and the reason given for every other problem."""

    backend: Backend | None = None
    choices: Mapping[str, Choice] = field(default_factory=dict)
    absent: str = "this shape has not been tuned on this device"

    def choose(self, problem: Problem) -> Choice:
        return self.choices.get(problem.key) or Choice(self.absent)


def local_file(location: str | Path | None = None) -> Path:
    """The file that dispatch reads. A shared store is never read; `pull` copies from it."""
    named = str(location or locations.database())
    return locations.default_database() if is_url(named) else Path(named).expanduser()


def load(location: str | Path | None = None, backend: Backend | None = None) -> Table:
    """The table for dispatch. Whatever is wrong with the file, this only warns."""
    if os.environ.get("MLX_AUTOTUNE_DISABLE", "").lower() not in ("", "0", "false", "no"):
        return Table(absent="MLX_AUTOTUNE_DISABLE is set")
    try:
        path = local_file(location)
        if not path.exists():
            return Table(absent=f"nothing has been tuned: there is no database at {path}")
        backend = backend or backends.current()
        winners = snapshot.read_entries(path, backend.device)
    except (ValueError, OSError, RuntimeError) as error:
        warn(f"{error}; using stock MLX")
        return Table(absent=f"no winner could be read: {error}")
    stale = [w for w in winners if staleness.state_of(w, backend) is State.STALE]
    if stale:
        cause = staleness.why_stale(stale[0], backend)
        warn(f"{len(stale)} stale entries are not used ({cause}); run `mlx-autotune revalidate`")
    return of(winners, backend)


def of(winners: list[Entry], backend: Backend) -> Table:
    return Table(backend, {winner.problem.key: _judge(winner, backend) for winner in winners})


def warn(message: str) -> None:
    warnings.warn(f"mlx-autotune: {message}", RuntimeWarning, stacklevel=2)


def _judge(winner: Entry, backend: Backend) -> Choice:
    if winner.state is State.UNCONFIRMED:
        return Choice("its entry came from elsewhere; `revalidate` confirms it here", winner)
    if cause := staleness.why_stale(winner, backend):
        return Choice(f"its entry is stale: {cause}; run `revalidate`", winner)
    if winner.config == STOCK:
        rival = "its unfused form" if winner.problem.parts else "stock MLX"
        return Choice(f"it was tuned, and no candidate beat {rival}", winner)
    try:
        family = registry.resolve(winner.config, backend.name)
        cause = legality.objection(family, winner.problem, winner.config.params, backend)
    except AutotuneError as error:
        cause = str(error)
    if cause:
        return Choice(f"its stored kernel is not legal here: {cause}", winner)
    gain = f"{winner.speedup:.2f}x (95% interval {winner.low:.2f} to {winner.high:.2f})"
    return Choice(f"it beat stock MLX here by {gain} at {winner.problem.size_text}", winner, True)
