"""Confirms stored entries again after an upgrade or an import, with no new search."""

from collections.abc import Iterator, Sequence
from math import inf

from autotune.backends.backend import Backend
from autotune.errors import AutotuneError
from autotune.families import registry
from autotune.families.staleness import trusted
from autotune.measure import inputs
from autotune.measure.child_process import Failure
from autotune.measure.device_lock import HolderStoppedError
from autotune.measure.session import OutOfTime, Session
from autotune.results import STOCK, Config, Entry
from autotune.search import hints, order
from autotune.search.confirming import Judge
from autotune.search.effort import GRACE_SECONDS
from autotune.search.outcome import Outcome, Reason
from autotune.search.tuner import Interlude
from autotune.store.database import Store


def due(store: Store, backend: Backend, everything: bool = False) -> list[Entry]:
    """List the device's stale and unconfirmed entries, or all of them, in the order of tuning."""
    stored = store.entries(backend.device, backend.environment)
    found = {e.problem: e for e in stored if everything or not trusted(e, backend)}
    # This puts a fused problem after its parts, whose winners it is raced against.
    return [found[p] for p in order.ordered(dict.fromkeys(found, 1)) if p in found]


def revalidate(
    session: Session,
    store: Store,
    entries: Sequence[Entry],
    end: float = inf,
    interludes: Sequence[Interlude] = (),
) -> Iterator[Outcome]:
    """Verify and time each entry again, until the session's clock reaches `end`.

    Each interlude runs once the entries of its tier are done.
    """
    backend, pauses = session.backend, list(interludes)
    tiers = list(order.tiers([entry.problem for entry in entries]).values())
    # The verdicts do not say which problems a replay runs, so any of its size may be one.
    verdicts = store.verdicts(backend.device, backend.environment)
    replays = any(verdict.way.replays for verdict in verdicts)
    for index in range(len(entries) + 1):
        while pauses and all(tier > pauses[0].after for tier in tiers[index:]):
            session.release()
            with session.device():
                pauses.pop(0).run(end - session.clock())
        if index < len(entries):
            session.done = index / len(entries)
            yield _confirm(session, store, entries[index], replays, end - session.clock())


def _confirm(session: Session, store: Store, entry: Entry, replays: bool, left: float) -> Outcome:
    """Race one entry within `left` seconds, and store the result."""
    backend, problem = session.backend, entry.problem
    if left <= 0:
        return Outcome(problem, Reason.UNREACHED)
    parts = [store.entry(backend.device, part, backend.environment) for part in problem.parts]
    replayed = replays and entry.config != STOCK and order.tier(problem) < order.Tier.PROMPT
    judge = Judge(session, problem, parts, replayed=replayed)
    try:
        inputs.check_fits(problem, backend)
        finalists = _finalists(store, entry, backend)
        with session.device(left + GRACE_SECONDS):
            outcome = judge.decide(finalists, *session.prepare(problem), left / 4)
    except OutOfTime as late:
        outcome = Outcome(problem, Reason.HURRIED, *late.args)
    except HolderStoppedError:
        raise
    except (AutotuneError, Failure) as error:
        return Outcome.failure(problem, f"left as it was: {error}")
    outcome = judge.close(outcome, trusted(entry, backend))
    outcome.save(store)
    return outcome


def _finalists(store: Store, entry: Entry, backend: Backend) -> list[Config]:
    """List the entry's kernel, or for "stock is best" the candidate that came closest."""
    if entry.config != STOCK:
        if cause := registry.why_illegal(entry.config, entry.problem, backend):
            raise AutotuneError(f"{cause}; tune it again")
        return [entry.config]
    timed = [trial for trial in store.trials(entry.device, entry.problem) if trial.time_us]
    timed.sort(key=lambda trial: hints.share_of_stock(trial) or inf)
    return [t.config for t in timed if not registry.why_illegal(t.config, t.problem, backend)][:1]
