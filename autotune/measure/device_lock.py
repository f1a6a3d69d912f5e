"""Keeps tuners off each other's device, since each would spoil the other's timings."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import filelock
import psutil

from autotune.backends.device import Device
from autotune.errors import AutotuneError

_POLL_SECONDS, _REMINDER_SECONDS, _STOPPED_SECONDS = 0.25, 30.0, 60.0


class HolderStoppedError(AutotuneError):
    """A stopped process holds the device. If it resumed, both tuners' timings would be wrong."""


class DeviceLock:
    """Locks one file for each physical device, whichever user or database the tuner has."""

    def __init__(self, device: Device) -> None:
        card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        named = f"{device}{card if device.backend == 'cuda' else ''}"
        name = hashlib.sha256(named.encode()).hexdigest()[:16]
        self.path = Path(tempfile.gettempdir(), f"mlx-autotune-{name}.lock")
        self._lock = filelock.FileLock(self.path, mode=0o666, on_acquired=_write_pid)

    @contextmanager
    def held(self, announce: Callable[[str], None]) -> Iterator[None]:
        """Hold the lock, which a thread may nest. A wait is announced every half minute."""
        stopped = 0.0
        for polls in count():
            try:
                self._lock.acquire(_POLL_SECONDS if polls else 0)
                break
            except filelock.Timeout:
                # Polls are counted, not seconds: this process may have been stopped along with it.
                stopped = stopped + _POLL_SECONDS if (holder := self._stopped_holder()) else 0
            except OSError as error:
                raise AutotuneError(
                    f"cannot use the lock file {self.path}: {error.strerror}; "
                    "remove it, or set TMPDIR to another folder"
                ) from None
            if stopped > _STOPPED_SECONDS:
                raise HolderStoppedError(
                    f"process {holder} holds the device, and has been stopped for "
                    f"{_STOPPED_SECONDS:g} s; resume it or end it"
                )
            if (waited := polls * _POLL_SECONDS) % _REMINDER_SECONDS < _POLL_SECONDS:
                so_far = f", for {waited:.0f} s now" if waited else ""
                announce(f"waiting for another tuner to leave the device{so_far}")
        try:
            yield
        finally:
            self._lock.release()

    def _stopped_holder(self) -> int | None:
        """Find the holder's process ID, if that process is stopped, as by Ctrl-Z."""
        with suppress(OSError, ValueError, psutil.Error):
            holder = psutil.Process(int(self.path.read_bytes()))
            if holder.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                return int(holder.pid)
        return None


def _write_pid(file: int) -> None:
    with suppress(OSError):
        os.pwrite(file, str(os.getpid()).ljust(64).encode(), 0)
