"""Reads this device's entries from the local database, and judges which of them may run."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import mlx.core as mx

from autotune import backends, locations, stock
from autotune.backends.backend import Backend, CompileError
from autotune.dispatch import background, first_use, probes
from autotune.errors import warn
from autotune.families import registry, staleness
from autotune.families.family import Plan
from autotune.locations import is_url
from autotune.ops.problem import Problem
from autotune.results import STOCK, Entry, State, Verdict
from autotune.store import snapshot

_STALE, _BROKEN = "stale", "broken"
# What a call of a winner costs the host beyond MLX's own call, in microseconds.
DISPATCH_US = 3.0
# CUDA's entries are timed by the GPU's clock, which does not see the host issue a launch.
_ISSUE_US = {"cuda": 12.0}


@dataclass(frozen=True, slots=True)
class Choice:
    """What would run a problem, and why.

    Attributes:
        winner: Its stored entry, used or not.
        tuned: Whether that is a kernel that may run here, as it does in a compiled step.
        eager: Whether a program's own calls take it too, though each pays for dispatch.
    """

    reason: str
    winner: Entry | None = None
    tuned: bool = False
    eager: bool = False


@dataclass(frozen=True)
class Table:
    """The stored entries, by `Problem.key`. Each takes a millisecond to judge, at its first use.

    Attributes:
        absent: The reason that is given for a problem with no entry.
        disabled: Whether MLX_AUTOTUNE_DISABLE is set, or MLX is too old.
    """

    backend: Backend | None = None
    entries: Mapping[str, Entry] = field(default_factory=dict)
    verdicts: tuple[Verdict, ...] = ()
    absent: str = "this shape has not been tuned on this device"
    disabled: bool = False
    _choices: dict[str, Choice] = field(default_factory=dict, compare=False, repr=False)
    _plans: dict[str, Plan] = field(default_factory=dict, compare=False, repr=False)
    # What is yet to be warned of. Each warning is given once.
    _warnings: set[str] = field(default_factory=set, compare=False, repr=False)

    def choose(self, problem: Problem) -> Choice:
        entry = self.entries.get(problem.key)
        if entry is None:
            return Choice(self.absent)
        return self._choice(problem.key)

    @property
    def choices(self) -> dict[str, Choice]:
        """Every entry, judged now."""
        return {key: self._choice(key) for key in self.entries}

    def candidates(self) -> Iterator[Problem]:
        """The problems that may have a winner, as far as one can tell without judging."""
        entries = self.entries.values()
        return (e.problem for e in entries if e.state is State.CONFIRMED and e.config != STOCK)

    def has_winners(self, among: Iterable[Problem] | None = None) -> bool:
        problems = self.candidates() if among is None else among
        return any(p.key in self.entries and self._choice(p.key).tuned for p in problems)

    def serves_calls(self, problems: Iterable[Problem]) -> bool:
        """Whether a program's own call of any of these problems would take a winner."""
        return any(self.choose(problem).eager for problem in problems)

    def agrees_with(self, earlier: "Table") -> bool:
        """Whether all that was decided from an earlier table still holds."""
        judged = earlier._choices.copy()
        return self == earlier and all(self._choice(key) == judged[key] for key in judged)

    def plan(self, problem: Problem) -> Plan | None:
        """The winner's plan. One that no longer builds or runs is given up, with a warning."""
        choice, key = self.choose(problem), problem.key
        if not (choice.tuned and choice.winner and self.backend):
            return None
        if key not in self._plans:
            entry = choice.winner
            family = registry.resolve(entry.config, self.backend.name)
            try:
                plan = family.plan(problem.compiled, entry.config.params, self.backend)
                first_use.prove(entry, plan, self.backend)
            except background.Compiling:
                return None
            except (CompileError, first_use.Unproven) as error:
                reason = f"its kernel, {family.name}, does not work on this system ({error})"
                self._choices[key] = Choice(reason, entry)
                self._warn_once(_BROKEN, f"{problem} is left to stock MLX: {reason}")
                return None
            self._plans[key] = plan
        return self._plans[key]

    def _choice(self, key: str) -> Choice:
        if key not in self._choices:
            entry, backend = self.entries[key], self.backend
            assert backend is not None
            if stale := probes.untraced(partial(_why_stale, entry, backend)):
                self._warn_stale(stale)
                self._choices[key] = Choice(f"its entry is stale: {stale}; run `revalidate`", entry)
            else:
                self._choices[key] = _judge(entry, backend)
        return self._choices[key]

    def _warn_stale(self, cause: str) -> None:
        advice = "run `mlx-autotune revalidate`"
        self._warn_once(_STALE, f"stale entries are not used ({cause}); {advice}")

    def _warn_once(self, topic: str, message: str) -> None:
        if topic in self._warnings:
            self._warnings.discard(topic)
            warn(message)


def local_file(location: str | Path | None = None) -> Path:
    """The file that dispatch reads. A shared store is never read; `pull` copies from it."""
    named = str(location or locations.database())
    return locations.default_database() if is_url(named) else Path(named).expanduser()


def load(location: str | Path | None = None, backend: Backend | None = None) -> Table:
    """The table for dispatch. Whatever is wrong with the file, this only warns."""
    if os.environ.get("MLX_AUTOTUNE_DISABLE", "").lower() not in ("", "0", "false", "no"):
        return Table(absent="MLX_AUTOTUNE_DISABLE is set", disabled=True)
    if stock.TOO_OLD:
        warn(f"{stock.TOO_OLD}; using stock MLX")
        return Table(absent=stock.TOO_OLD, disabled=True)
    try:
        path = local_file(location)
        if not path.exists():
            return Table(absent=f"nothing has been tuned: there is no database at {path}")
        backend = backend or backends.current()
        entries = snapshot.read_entries(path, backend.device, backend.environment)
        verdicts = snapshot.read_verdicts(path, backend.device, backend.environment)
    except (ValueError, OSError, RuntimeError) as error:
        warn(f"{error}; using stock MLX")
        return Table(absent=f"no winner could be read: {error}")
    by_key = {entry.problem.key: entry for entry in entries}
    current = tuple(v for v in verdicts if not backend.environment.change_since(v.environment))
    loaded = Table(backend, by_key, current, _warnings={_STALE, _BROKEN})
    # A change of software costs nothing to see, so it is told at once.
    confirmed = (entry for entry in entries if entry.state is State.CONFIRMED)
    changes = (backend.environment.change_since(entry.environment) for entry in confirmed)
    if cause := next(filter(None, changes), None):
        loaded._warn_stale(cause)
    return loaded


def of(entries: Iterable[Entry], backend: Backend) -> Table:
    return Table(backend, {entry.problem.key: entry for entry in entries})


def _why_stale(entry: Entry, backend: Backend) -> str | None:
    # A plan's graph, and so its digest, depends on the default device.
    with mx.stream(mx.Device(backend.target)):
        return None if entry.state is State.UNCONFIRMED else staleness.why_stale(entry, backend)


def _judge(winner: Entry, backend: Backend) -> Choice:
    if winner.state is State.UNCONFIRMED:
        return Choice("its entry came from elsewhere; `revalidate` confirms it here", winner)
    if winner.config == STOCK:
        rival = "its unfused form" if winner.problem.parts else "stock MLX"
        return Choice(f"it was tuned, and no candidate beat {rival}", winner)
    if cause := registry.why_illegal(winner.config, winner.problem, backend):
        return Choice(f"its stored kernel is not legal here: {cause}", winner)
    if not probes.probes_work():
        return Choice(f"MLX {mx.__version__} traces calls in a way that is not known here", winner)
    gain = f"{winner.speedup:.2f}x (95% interval {winner.low:.2f} to {winner.high:.2f})"
    reason = f"it beat stock MLX here by {gain} at {winner.problem.size_text}"
    if not pays_for_dispatch(winner, backend.name):
        cause = "only replayed steps use it, as a call would cost the host more than it saves"
        return Choice(f"{reason}; {cause}", winner, tuned=True)
    return Choice(reason, winner, tuned=True, eager=True)


def pays_for_dispatch(winner: Entry, backend: str) -> bool:
    """Whether a winner still beats stock when the host has to dispatch and issue each call."""
    return max(winner.tuned_us, _ISSUE_US.get(backend, 0.0)) + DISPATCH_US < winner.stock_us
