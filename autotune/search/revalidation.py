"""Confirms stored entries again after an upgrade or an import, with no new search."""

from collections.abc import Iterator

from autotune.errors import AutotuneError
from autotune.families import legality, registry, staleness
from autotune.measure import inputs
from autotune.measure.child_process import Failure
from autotune.measure.session import Session
from autotune.ops.problem import Problem
from autotune.results import STOCK, Config, Entry, State
from autotune.search import confirming
from autotune.search.confirming import Outcome
from autotune.store.database import Store

_RACE_SECONDS = 5.0


def revalidate(session: Session, store: Store, everything: bool = False) -> Iterator[Outcome]:
    """Verify and time this device's stale and unconfirmed entries, or all of them."""
    due = [
        winner
        for winner in store.entries(session.backend.device)
        if everything or staleness.state_of(winner, session.backend) is not State.CONFIRMED
    ]
    # A fused entry is raced against the winners of its parts, so those go first.
    for index, winner in enumerate(sorted(due, key=lambda w: bool(w.problem.parts))):
        session.done, problem = index / len(due), winner.problem
        try:
            inputs.check_fits(problem, session.backend)
            finalists = _finalists(session, store, winner)
            with session.device():
                outcome = confirming.decide(session, store, problem, finalists, _RACE_SECONDS)
        except (AutotuneError, Failure) as error:
            outcome = Outcome(problem, None, f"left as it was: {error}", failed=True)
        yield outcome


def objection(session: Session, problem: Problem, config: Config) -> str | None:
    """Why a config from a database or a file cannot be run here, or None."""
    try:
        family = registry.resolve(config, session.backend.name)
    except AutotuneError as error:
        return str(error)
    return legality.objection(family, problem, config.params, session.backend)


def _finalists(session: Session, store: Store, winner: Entry) -> list[Config]:
    """The entry's kernel, or for "stock is best" the candidate that came closest."""
    if winner.config != STOCK:
        if cause := objection(session, winner.problem, winner.config):
            raise AutotuneError(f"{cause}; tune it again")
        return [winner.config]
    timed = [t for t in store.trials(winner.device, winner.problem) if t.time_us]
    configs = [trial.config for trial in sorted(timed, key=lambda t: t.time_us or 0)]
    return [config for config in configs if not objection(session, winner.problem, config)][:1]
