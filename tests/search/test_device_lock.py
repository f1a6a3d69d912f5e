"""The lock that keeps two tuners from timing on one device."""

import tempfile
import threading

import pytest

from autotune import AutotuneError
from autotune.measure import device_lock
from autotune.measure.session import Session
from tests.search.faults import Script, harness


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def test_a_lock_file_that_cannot_be_written_is_one_line():
    session = Session(harness(Script({})))
    session.lock.path.mkdir()
    with (
        pytest.raises(AutotuneError, match=r"^cannot use the lock file .*TMPDIR"),
        session.device(),
    ):
        pass


def test_a_wait_is_announced_again_and_again_even_with_no_progress_bar(monkeypatch, caplog):
    monkeypatch.setattr(device_lock, "_REMINDER_SECONDS", 0.01)
    holder, waiter = Session(harness(Script({}))), Session(harness(Script({})))

    def wait():
        with waiter.device():
            pass

    thread = threading.Thread(target=wait)
    with holder.device():
        thread.start()
        while thread.is_alive() and len(caplog.messages) < 2:
            thread.join(0.01)
    thread.join()
    assert all("waiting for another tuner" in message for message in caplog.messages)
    assert len(caplog.messages) >= 2
