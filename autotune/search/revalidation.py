"""Confirms stored entries again after an upgrade or an import, with no new search."""

from collections.abc import Iterator
from math import inf

from autotune.errors import AutotuneError
from autotune.families import legality, registry
from autotune.measure import inputs
from autotune.measure.child_process import Failure
from autotune.measure.device_lock import HolderStoppedError
from autotune.measure.session import Session
from autotune.ops.problem import Problem
from autotune.results import STOCK, Config, Entry, Strategy
from autotune.search import hints, order
from autotune.search.confirming import Judge
from autotune.search.outcome import Outcome
from autotune.search.schedule import trusted
from autotune.store.database import Store

_RACE_SECONDS = 5.0


def revalidate(session: Session, store: Store, everything: bool = False) -> Iterator[Outcome]:
    """Verify and time this device's stale and unconfirmed entries, or all of them."""
    backend = session.backend
    due = [
        e
        for e in store.entries(backend.device, backend.environment)
        if everything or not trusted(e, backend)
    ]
    # The verdicts do not say which problems a replay poses, so any of its size may be one.
    replays = any(verdict.way is Strategy.REPLAY for verdict in store.verdicts(backend.device))
    # A fused entry is raced against the winners of its parts, so those go first.
    for index, entry in enumerate(sorted(due, key=lambda entry: bool(entry.problem.parts))):
        session.done, problem = index / len(due), entry.problem
        parts = [store.entry(backend.device, part, backend.environment) for part in problem.parts]
        replayed = replays and entry.config != STOCK and order.tier(problem) < order.Tier.PROMPT
        judge = Judge(session, problem, parts, replayed=replayed)
        try:
            inputs.check_fits(problem, backend)
            finalists = _finalists(session, store, entry)
            with session.device():
                stock_us, limit = session.prepare(problem)
                outcome = judge.decide(finalists, stock_us, limit, _RACE_SECONDS)
        except HolderStoppedError:
            raise
        except (AutotuneError, Failure) as error:
            yield Outcome.failure(problem, f"left as it was: {error}")
            continue
        outcome = judge.close(outcome, trusted(entry, backend))
        outcome.save(store)
        yield outcome


def why_illegal(session: Session, problem: Problem, config: Config) -> str | None:
    """Say why a config from a database or a file cannot be run here, or None."""
    try:
        family = registry.resolve(config, session.backend.name)
    except AutotuneError as error:
        return str(error)
    return legality.why_illegal(family, problem, config.params, session.backend)


def _finalists(session: Session, store: Store, entry: Entry) -> list[Config]:
    """List the entry's kernel, or for "stock is best" the candidate that came closest."""
    if entry.config != STOCK:
        if cause := why_illegal(session, entry.problem, entry.config):
            raise AutotuneError(f"{cause}; tune it again")
        return [entry.config]
    timed = [trial for trial in store.trials(entry.device, entry.problem) if trial.time_us]
    timed.sort(key=lambda trial: hints.share_of_stock(trial) or inf)
    return [t.config for t in timed if not why_illegal(session, entry.problem, t.config)][:1]
