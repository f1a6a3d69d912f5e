"""The rows of `selfcheck` that depend on stock's own GPU kernels. Each runs in a child process."""

import pytest

from autotune import backends
from autotune.families import registry
from autotune.measure.harness import Harness
from autotune.measure.session import Session
from autotune.search import selfcheck

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def own_device_lock(tmp_path, monkeypatch):
    """Nothing is timed here, so there is no need to wait for other tests."""
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


@pytest.mark.parametrize("name", ["dequantize", "upcast", "split_k", "cpu_stream"])
def test_a_rewrite_takes_misaligned_views(name):
    backend = backends.current()
    with Session(Harness(backend, (registry.for_backend(backend.name)[name],))) as session:
        checks = list(selfcheck.run(session))
    assert checks
    assert [check for check in checks if check.result != "ok"] == []


def test_the_replayed_step():
    with Session(Harness(backends.current(), ())) as session:
        check = selfcheck.replayed_step(session)
    assert check.result == "ok", check.detail
