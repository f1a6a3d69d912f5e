"""Takes in results from elsewhere. None dispatches until it has been verified on this device."""

from dataclasses import dataclass, replace

from autotune.errors import AutotuneError
from autotune.families import staleness
from autotune.measure import inputs
from autotune.measure.child_process import Failure
from autotune.measure.measurer import Measurer
from autotune.measure.session import Session
from autotune.results import STOCK, Entry, State
from autotune.search import revalidation
from autotune.store.database import Store
from autotune.store.imports import Export
from autotune.store.merging import MergeReport, supersedes

_VERIFY_SECONDS = 1800.0


@dataclass(frozen=True, slots=True)
class Adoption:
    """`refused` has a line for each entry of this device that failed its check."""

    merged: MergeReport
    confirmed: int
    waiting: int
    refused: tuple[str, ...]

    def __str__(self) -> str:
        return (
            f"{self.merged}; {self.confirmed} confirmed for this device, "
            f"{self.waiting} unconfirmed or stale until `revalidate` runs on their device"
        )


def adopt(session: Session, store: Store, export: Export) -> Adoption:
    """Verify this device's entries, then merge everything in one transaction."""
    device = session.backend.device
    existing = {winner.problem.key: winner for winner in _with_stale_marked(session, store)}
    winners, refused = [], []
    for index, winner in enumerate(export.winners):
        session.done = index / len(export.winners)
        claimed = winner if winner.state is State.STALE else _as(winner, State.CONFIRMED)
        present = existing.get(winner.problem.key)
        if winner.device != device:
            winners.append(
                _as(winner, State.UNCONFIRMED) if claimed.state != State.STALE else winner
            )
        elif staleness.why_stale(claimed, session.backend):
            winners.append(_as(winner, State.STALE))
        elif present and not supersedes(claimed, present):
            # The merge will keep the present entry; were that to vanish, this one is unchecked.
            winners.append(_as(winner, State.UNCONFIRMED))
        elif cause := _fault(session, winner):
            refused.append(f"{winner.problem}: {winner.config.family} is not used: {cause}")
            winners.append(_as(winner, State.UNCONFIRMED))
        else:
            winners.append(claimed)
    for winner in winners:
        present = existing.get(winner.problem.key) if winner.state is State.CONFIRMED else None
        # The store cannot tell that an entry has gone stale here, and would prefer it if newer.
        if present and present.state is State.STALE:
            store.put_entry(present)
    merged = store.merge(winners, export.trials)
    trusted = {w.problem.key for w in store.entries(device) if w.state is State.CONFIRMED}
    confirmed = sum(w.device == device and w.problem.key in trusted for w in winners)
    return Adoption(merged, confirmed, len(winners) - confirmed, tuple(refused))


def _with_stale_marked(session: Session, store: Store) -> list[Entry]:
    """This device's entries, in the state that each has here."""
    entries = store.entries(session.backend.device)
    return [_as(winner, staleness.state_of(winner, session.backend)) for winner in entries]


def _as(winner: Entry, state: State) -> Entry:
    return winner if winner.state is state else replace(winner, state=state)


def _fault(session: Session, winner: Entry) -> str | None:
    if winner.config == STOCK:
        return None
    if cause := revalidation.objection(session, winner.problem, winner.config):
        return cause
    session.say(f"{winner.problem}: verifying {winner.config.family}")
    try:
        inputs.check_fits(winner.problem, session.backend)
        session.wait_for_stock(winner.problem)
        with session.device():
            session.worker.call(_VERIFY_SECONDS, Measurer.verify, winner.problem, winner.config)
    except (AutotuneError, Failure) as error:
        return str(error)
    return None
