"""The lock that keeps two tuners from timing on one device."""

import signal
import tempfile
import threading

import pytest

from autotune import AutotuneError, backends
from autotune.measure import device_lock
from autotune.measure.session import Session
from tests.search.faults import Script, harness
from tests.store.processes import finish, start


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


def test_a_busy_holder_is_waited_for_and_a_stopped_one_is_named(monkeypatch, tmp_path):
    code = """
        import tempfile
        from autotune import backends
        from autotune.measure import device_lock
        tempfile.tempdir = location
        lock = device_lock.DeviceLock(backends.current().device)
        with lock.held(print), lock.held(print):
            print(flush=True), sys.stdin.read()
    """
    monkeypatch.setattr(device_lock, "_STOPPED_SECONDS", 1)
    monkeypatch.setattr(device_lock, "_REMINDER_SECONDS", 2)
    lock, said = device_lock.DeviceLock(backends.current().device), []

    def stop_it_at_the_first_reminder(text):
        said.append(text)
        if len(said) == 2:
            holder.send_signal(signal.SIGSTOP)

    holder = start(code, tmp_path)
    try:
        holder.stdout.readline()
        with (
            pytest.raises(AutotuneError, match=f"^process {holder.pid} holds the device"),
            lock.held(stop_it_at_the_first_reminder),
        ):
            pass
    finally:
        holder.send_signal(signal.SIGCONT)
    finish(holder)
    assert len(said) >= 2
    with lock.held(pytest.fail):
        assert lock.path.stat().st_mode & 0o666 == 0o666
