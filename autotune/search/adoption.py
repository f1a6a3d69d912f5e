"""Takes in results from elsewhere. None dispatches until it has been verified on this device."""

from dataclasses import dataclass, replace

from autotune.errors import AutotuneError
from autotune.families import staleness
from autotune.problem import STOCK
from autotune.results import State, Winner
from autotune.search import revalidation, stage
from autotune.search.lab import Lab
from autotune.search.workbench import Workbench
from autotune.search.worker import Failure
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


def adopt(lab: Lab, store: Store, export: Export) -> Adoption:
    """Verify this device's entries, then merge everything in one transaction."""
    device = lab.backend.device
    existing = {winner.problem.key: winner for winner in _with_stale_marked(lab, store)}
    winners, refused = [], []
    for index, winner in enumerate(export.winners):
        lab.done = index / len(export.winners)
        claimed = winner if winner.state is State.STALE else _as(winner, State.CONFIRMED)
        present = existing.get(winner.problem.key)
        if winner.device != device:
            winners.append(
                _as(winner, State.UNCONFIRMED) if claimed.state != State.STALE else winner
            )
        elif staleness.why_stale(claimed, lab.backend):
            winners.append(_as(winner, State.STALE))
        elif present and not supersedes(claimed, present):
            # The merge will keep the present entry; were that to vanish, this one is unchecked.
            winners.append(_as(winner, State.UNCONFIRMED))
        elif cause := _fault(lab, winner):
            refused.append(f"{winner.problem}: {winner.config.family} is not used: {cause}")
            winners.append(_as(winner, State.UNCONFIRMED))
        else:
            winners.append(claimed)
    for winner in winners:
        present = existing.get(winner.problem.key) if winner.state is State.CONFIRMED else None
        # The store cannot tell that an entry has gone stale here, and would prefer it if newer.
        if present and present.state is State.STALE:
            store.put_winner(present)
    merged = store.merge(winners, export.trials)
    trusted = {w.problem.key for w in store.winners(device) if w.state is State.CONFIRMED}
    confirmed = sum(w.device == device and w.problem.key in trusted for w in winners)
    return Adoption(merged, confirmed, len(winners) - confirmed, tuple(refused))


def _with_stale_marked(lab: Lab, store: Store) -> list[Winner]:
    """This device's entries, in the state that each has here."""
    entries = store.winners(lab.backend.device)
    return [_as(winner, staleness.state_of(winner, lab.backend)) for winner in entries]


def _as(winner: Winner, state: State) -> Winner:
    return winner if winner.state is state else replace(winner, state=state)


def _fault(lab: Lab, winner: Winner) -> str | None:
    if winner.config == STOCK:
        return None
    if cause := revalidation.objection(lab, winner.problem, winner.config):
        return cause
    lab.say(f"{winner.problem}: verifying {winner.config.family}")
    try:
        stage.check_fits(winner.problem, lab.backend)
        lab.wait_for_stock(winner.problem)
        with lab.device():
            lab.worker.call(_VERIFY_SECONDS, Workbench.verify, winner.problem, winner.config)
    except (AutotuneError, Failure) as error:
        return str(error)
    return None
