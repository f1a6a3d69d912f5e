"""Takes in results from elsewhere. None dispatches until it has been verified on this device."""

from dataclasses import dataclass, replace

from autotune.errors import AutotuneError
from autotune.families import staleness
from autotune.measure import inputs
from autotune.measure.child_process import Failure
from autotune.measure.device_lock import HolderStoppedError
from autotune.measure.measurer import Measurer
from autotune.measure.session import Session
from autotune.results import STOCK, Entry, State
from autotune.search import history, revalidation
from autotune.store.database import Store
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
    """Verify this device's entries, then merge everything in one transaction."""
    device = session.backend.device
    existing = {entry.problem.key: entry for entry in _with_stale_marked(session, store)}
    adopted, refused = [], []
    for index, entry in enumerate(export.winners):
        session.done = index / len(export.winners)
        claimed = entry if entry.state is State.STALE else _as(entry, State.CONFIRMED)
        present = existing.get(entry.problem.key)
        if entry.device != device:
            adopted.append(_as(entry, State.UNCONFIRMED) if claimed.state != State.STALE else entry)
        elif staleness.why_stale(claimed, session.backend):
            adopted.append(_as(entry, State.STALE))
        elif present and not supersedes(claimed, present):
            # The merge will keep the present entry; were that to vanish, this one is unchecked.
            adopted.append(_as(entry, State.UNCONFIRMED))
        elif cause := _fault(session, entry):
            refused.append(f"{entry.problem}: {entry.config.family} is not used: {cause}")
            adopted.append(_as(entry, State.UNCONFIRMED))
        else:
            adopted.append(claimed)
    for entry in adopted:
        present = existing.get(entry.problem.key) if entry.state is State.CONFIRMED else None
        # The store cannot tell that an entry has gone stale here, and would prefer it if newer.
        if present and present.state is State.STALE:
            store.put_entry(present)
    merged = store.merge(adopted, export.trials, export.verdicts)
    trusted = {e.problem.key for e in store.entries(device) if e.state is State.CONFIRMED}
    confirmed = sum(e.device == device and e.problem.key in trusted for e in adopted)
    hints = sum(history.is_hint(entry, device) for entry in adopted)
    elsewhere = sum(entry.device != device for entry in adopted)
    return Adoption(merged, confirmed, len(adopted) - confirmed, tuple(refused), hints, elsewhere)


def _with_stale_marked(session: Session, store: Store) -> list[Entry]:
    """This device's entries, in the state that each has here."""
    entries = store.entries(session.backend.device)
    return [_as(entry, staleness.state_of(entry, session.backend)) for entry in entries]


def _as(entry: Entry, state: State) -> Entry:
    return entry if entry.state is state else replace(entry, state=state)


def _fault(session: Session, entry: Entry) -> str | None:
    if entry.config == STOCK:
        return None
    if cause := revalidation.why_illegal(session, entry.problem, entry.config):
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
