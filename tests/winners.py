"""Puts winners in a database without a search, so that dispatch can be tested by itself."""

from autotune import backends
from autotune.dispatch import dispatcher
from autotune.families import digest, registry
from autotune.results import STOCK, Config, Entry, State
from autotune.search import hints
from autotune.store.database import open_store


def made_up(problem, family="stock", backend=None, **params):
    """A confirmed winner with invented timings."""
    backend, config = backend or backends.current(), Config.of(family, params)
    source = ""
    if config != STOCK:
        source = digest.of(registry.resolve(config, backend.name), problem, config, backend)
    timings = {"stock_us": 20.0, "tuned_us": 10.0, "speedup": 2.0, "low": 1.9, "high": 2.1}
    return Entry(
        backend.device, backend.environment, problem, config, source, State.CONFIRMED, **timings
    )


def ship(monkeypatch, *entries):
    """Put these in place of the results that ship with the package."""
    monkeypatch.setattr(hints, "shipped_winners", lambda backend: entries)
    for name in ("_shipped_for", "_nearest_shipped"):
        monkeypatch.setattr(hints, name, getattr(hints, name).__wrapped__)


def store(db, *winners, backend=None):
    """Store the winners, and dispatch from this database."""
    with open_store(db) as opened:
        for winner in winners:
            opened.put_entry(winner)
    dispatcher.use(db, backend)


def force(db, problem, family="stock", backend=None, **params):
    store(db, made_up(problem, family, backend, **params), backend=backend)
