import pytest

from autotune.store.database import open_store
from tests.store.samples import TRIALS, WINNERS


@pytest.fixture(params=["sqlite", "postgresql"])
def location(request, db):
    return db if request.param == "sqlite" else request.getfixturevalue("postgres_url")


@pytest.fixture
def store(location):
    with open_store(location) as opened:
        yield opened


@pytest.fixture
def filled(db):
    """A SQLite store, at `db`, that holds the samples."""
    with open_store(db) as opened:
        opened.merge(WINNERS, TRIALS)
        yield opened
