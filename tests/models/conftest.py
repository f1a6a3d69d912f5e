import pytest

import autotune
from autotune.bench.racer import Racer, RacerProcess, Timings
from autotune.dispatch import dispatcher
from tests.models.races import REPLAY_WINS


@pytest.fixture(autouse=True)
def pristine(db):
    """Each test starts with its own empty database, and leaves MLX as it found it."""
    dispatcher.use(db)
    yield
    autotune.unpatch()
    dispatcher.use(db.with_name("absent.db"))


@pytest.fixture
def scripted(monkeypatch):
    """Races take no time, and replay wins them. It gives the jobs that were raced."""
    raced = []

    def call(process, deadline, method, *arguments):
        if method is Racer.race:
            raced.append(arguments[0])
            return Timings(REPLAY_WINS, None)
        return []

    monkeypatch.setattr(RacerProcess, "call", call)
    return raced
