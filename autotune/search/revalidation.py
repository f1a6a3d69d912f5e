"""Confirms stored entries again after an upgrade or an import, with no new search."""

from collections.abc import Iterator

from autotune.errors import AutotuneError
from autotune.families import legality, registry, staleness
from autotune.problem import STOCK, Config, Problem
from autotune.results import State, Winner
from autotune.search import deciding, stage
from autotune.search.deciding import Outcome
from autotune.search.lab import Lab
from autotune.search.worker import Failure
from autotune.store.database import Store

_RACE_SECONDS = 5.0


def revalidate(lab: Lab, store: Store, everything: bool = False) -> Iterator[Outcome]:
    """Verify and time this device's stale and unconfirmed entries, or all of them."""
    due = [
        winner
        for winner in store.winners(lab.backend.device)
        if everything or staleness.state_of(winner, lab.backend) is not State.CONFIRMED
    ]
    # A fused entry is raced against the winners of its parts, so those go first.
    for index, winner in enumerate(sorted(due, key=lambda w: w.problem.op == "linear")):
        lab.done, problem = index / len(due), winner.problem
        try:
            stage.check_fits(problem, lab.backend)
            finalists = _finalists(lab, store, winner)
            with lab.device():
                outcome = deciding.decide(lab, store, problem, finalists, _RACE_SECONDS)
        except (AutotuneError, Failure) as error:
            outcome = Outcome(problem, None, f"left as it was: {error}", failed=True)
        yield outcome


def objection(lab: Lab, problem: Problem, config: Config) -> str | None:
    """Why a config from a database or a file cannot be run here, or None."""
    try:
        family = registry.resolve(config, lab.backend.name)
    except AutotuneError as error:
        return str(error)
    return legality.objection(family, problem, config.params, lab.backend)


def _finalists(lab: Lab, store: Store, winner: Winner) -> list[Config]:
    """The entry's kernel, or for "stock is best" the candidate that came closest."""
    if winner.config != STOCK:
        if cause := objection(lab, winner.problem, winner.config):
            raise AutotuneError(f"{cause}; tune it again")
        return [winner.config]
    timed = [t for t in store.trials(winner.device, winner.problem) if t.time_us]
    configs = [trial.config for trial in sorted(timed, key=lambda t: t.time_us or 0)]
    return [config for config in configs if not objection(lab, winner.problem, config)][:1]
