import pytest

import autotune
from autotune.dispatch import dispatcher


@pytest.fixture(autouse=True)
def pristine(db):
    """Each test starts with its own empty database, and leaves MLX as it found it."""
    dispatcher.use(db)
    yield
    autotune.unpatch()
    dispatcher.use(db.with_name("absent.db"))
