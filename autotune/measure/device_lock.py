"""Keeps tuners off each other's device: each would spoil the other's timings.

The holder keeps rewriting the file, which tells a busy tuner from one that has been stopped.
"""

import fcntl
import hashlib
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from autotune.backends.device import Device
from autotune.errors import AutotuneError

_POLL_SECONDS, _BEAT_SECONDS, _REMINDER_SECONDS = 0.05, 1.0, 30
_STOPPED_SECONDS = 60


class HolderStoppedError(AutotuneError):
    """The device cannot be had: if its holder resumed, both tuners' timings would be wrong."""


class DeviceLock:
    """One file for each physical device, whichever user or database the tuner has."""

    def __init__(self, device: Device) -> None:
        card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        named = f"{device}{card if device.backend == 'cuda' else ''}"
        name = hashlib.sha256(named.encode()).hexdigest()[:16]
        self.path = Path(tempfile.gettempdir(), f"mlx-autotune-{name}.lock")
        self._holder: int | None = None

    @contextmanager
    def held(self, announce: Callable[[str], None]) -> Iterator[None]:
        """A wait is announced when it begins, and again every half minute. A thread may nest it."""
        with ExitStack() as stack:
            if self._holder != threading.get_ident():
                try:
                    file = _open(self.path)
                    stack.callback(os.close, file)
                    _wait(file, announce)
                except OSError as error:
                    raise AutotuneError(
                        f"cannot use the lock file {self.path}: {error.strerror}; "
                        "remove it, or set TMPDIR to another folder"
                    ) from None
                # A forked child shares the descriptor, so closing it would not be enough.
                stack.callback(fcntl.flock, file, fcntl.LOCK_UN)
                stack.enter_context(_beating(file))
                stack.callback(setattr, self, "_holder", None)
                self._holder = threading.get_ident()
            yield


def _open(path: Path) -> int:
    """In a shared folder, Linux refuses O_CREAT for another user's file, even if it exists."""
    flags = os.O_RDWR | os.O_NOFOLLOW
    try:
        file = os.open(path, flags | os.O_CREAT | os.O_EXCL)
    except FileExistsError:
        return os.open(path, flags)
    with suppress(OSError):
        os.fchmod(file, 0o666)
    return file


def _wait(file: int, announce: Callable[[str], None]) -> None:
    began, reminders, last, unchanged = time.monotonic(), 0, b"", 0
    while True:
        with suppress(BlockingIOError):
            return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        beat = os.pread(file, 64, 0).strip()
        # Polls are counted, not seconds, since this process may have been stopped along with it.
        last, unchanged = beat, unchanged + 1 if beat == last else 0
        # The first release leaves the file empty.
        if beat and unchanged * _POLL_SECONDS > _STOPPED_SECONDS:
            raise HolderStoppedError(
                f"process {beat.split()[0].decode(errors='replace')} holds the device, and has "
                f"been stopped for {_STOPPED_SECONDS} s; resume it or end it"
            )
        if time.monotonic() - began >= (waited := reminders * _REMINDER_SECONDS):
            so_far = f", for {waited} s now" if waited else ""
            announce(f"waiting for another tuner to leave the device{so_far}")
            reminders += 1
        time.sleep(_POLL_SECONDS)


@contextmanager
def _beating(file: int) -> Iterator[None]:
    done, beats = threading.Event(), count()

    def beat() -> None:
        with suppress(OSError):
            os.pwrite(file, f"{os.getpid()} {next(beats)}".ljust(64).encode(), 0)

    def keep_beating() -> None:
        while not done.wait(_BEAT_SECONDS):
            beat()

    beat()
    thread = threading.Thread(target=keep_beating, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        with suppress(OSError):
            os.ftruncate(file, 0)
