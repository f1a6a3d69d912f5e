import pytest

import autotune
from autotune.runtime import dispatch


@pytest.fixture(autouse=True)
def pristine(db):
    """Each test starts with its own empty database, and leaves MLX as it found it."""
    dispatch.use(db)
    yield
    autotune.unpatch()
    dispatch.use(db.with_name("absent.db"))
