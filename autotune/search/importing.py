"""Takes in results from elsewhere. None dispatches until it has been verified on this device."""

from dataclasses import dataclass, replace
from pathlib import Path

from autotune.backends.backend import Backend
from autotune.errors import AutotuneError
from autotune.families import registry, staleness
from autotune.measure import harness, inputs
from autotune.measure.child_process import Failure
from autotune.measure.device_lock import HolderStoppedError
from autotune.measure.measurer import Measurer
from autotune.measure.session import Progress, Session, silent
from autotune.results import STOCK, Entry, State
from autotune.search.hints import is_hint
from autotune.store.database import Store, open_store
from autotune.store.exchange import Export
from autotune.store.merging import MergeReport, supersedes

_VERIFY_SECONDS = 1800.0


@dataclass(frozen=True, slots=True)
class Adoption:
    """What became of a file's entries.

    Attributes:
        waiting: Those that do not dispatch here, whichever device they are of.
        refused: A line for each entry of this device that failed its check.
        hints: How many of `waiting` are winners of similar chips.
        elsewhere: How many of `waiting` are of other devices, those included.
    """

    merged: MergeReport
    confirmed: int
    waiting: int
    refused: tuple[str, ...]
    hints: int = 0
    elsewhere: int = 0

    def __str__(self) -> str:
        others = (
            (self.waiting - self.elsewhere, "unconfirmed or stale until `revalidate` runs here"),
            (self.hints, "from similar chips, which `tune` will try first as hints"),
            (self.elsewhere - self.hints, "kept for other devices"),
        )
        clauses = [f"{count} {text}" for count, text in others if count]
        return f"{self.merged}; " + ", ".join(
            [f"{self.confirmed} confirmed for this device", *clauses]
        )


def adopt(session: Session, store: Store, export: Export) -> Adoption:
    """Verify the entries of this device and environment, then merge all in one transaction."""
    backend = session.backend
    own = {entry.key: entry for entry in _own_entries(store, backend)}
    adopted, refused = [], []
    for index, entry in enumerate(export.winners):
        session.done = index / len(export.winners)
        present = own.get(entry.key)
        present = present and _as(present, staleness.state_of(present, backend))
        claimed, state = _as(entry, State.CONFIRMED), State.UNCONFIRMED
        if entry.state is State.STALE:
            state = State.STALE
        elif not _is_own(entry, backend):
            # It is judged where its device and environment are, which may share this store.
            pass
        elif staleness.why_stale(claimed, backend):
            state = State.STALE
        elif not supersedes(claimed, present):
            # The merge will keep the present entry; were that to vanish, this one is unchecked.
            pass
        elif cause := _fault(session, entry):
            refused.append(f"{entry.problem}: {entry.config.family} is not used: {cause}")
        else:
            state = State.CONFIRMED
            # The store cannot tell that a kernel's source has changed, and would prefer the newer.
            if present and present.state is State.STALE:
                store.put_entry(present)
        adopted.append(_as(entry, state))
    merged = store.merge(adopted, export.trials, export.verdicts)
    trusted = {e.key for e in _own_entries(store, backend) if e.state is State.CONFIRMED}
    confirmed = len(trusted & {entry.key for entry in adopted})
    waiting = sum(entry.key not in trusted for entry in adopted)
    hints = sum(is_hint(entry, backend.device) for entry in adopted)
    elsewhere = sum(entry.device != backend.device for entry in adopted)
    return Adoption(merged, confirmed, waiting, tuple(refused), hints, elsewhere)


def adopt_into(location: Path | None, export: Export, progress: Progress = silent) -> Adoption:
    """Open a store and a session for `adopt`. The store is by default the user's."""
    with open_store(location) as store, Session(harness.for_backend(), progress) as session:
        return adopt(session, store, export)


def _is_own(entry: Entry, backend: Backend) -> bool:
    return (entry.device, entry.environment) == (backend.device, backend.environment)


def _own_entries(store: Store, backend: Backend) -> list[Entry]:
    return [entry for entry in store.all_entries(backend.device) if _is_own(entry, backend)]


def _as(entry: Entry, state: State) -> Entry:
    return entry if entry.state is state else replace(entry, state=state)


def _fault(session: Session, entry: Entry) -> str | None:
    if entry.config == STOCK:
        return None
    if cause := registry.why_illegal(entry.config, entry.problem, session.backend):
        return cause
    session.say(f"{entry.problem}: verifying {entry.config.family}")
    try:
        inputs.check_fits(entry.problem, session.backend)
        session.wait_for_stock(entry.problem)
        with session.device():
            session.call(_VERIFY_SECONDS, Measurer.verify, entry.problem, entry.config)
    except HolderStoppedError:
        raise
    except (AutotuneError, Failure) as error:
        return str(error)
    return None
