"""Keeps tuners off each other's device: each would spoil the other's timings."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from autotune.backends.device import Device
from autotune.errors import AutotuneError

_REMINDER_SECONDS = 30


class DeviceLock:
    """One file for each physical device, whichever user or database the tuner has."""

    def __init__(self, device: Device) -> None:
        card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        named = f"{device}{card if device.backend == 'cuda' else ''}"
        name = hashlib.sha256(named.encode()).hexdigest()[:16]
        self.path = Path(tempfile.gettempdir(), f"mlx-autotune-{name}.lock")
        self._lock = FileLock(self.path, mode=0o666)

    @contextmanager
    def held(self, announce: Callable[[str], None]) -> Iterator[None]:
        """A wait is announced when it begins, and again every half minute."""
        waited = None
        while not self._acquire(0 if waited is None else _REMINDER_SECONDS):
            waited = 0 if waited is None else waited + _REMINDER_SECONDS
            so_far = f", for {waited} s now" if waited else ""
            announce(f"waiting for another tuner to leave the device{so_far}")
        try:
            yield
        finally:
            self._lock.release()

    def _acquire(self, seconds: float) -> bool:
        try:
            self._lock.acquire(timeout=seconds)
        except Timeout:
            return False
        except (OSError, NotImplementedError) as error:
            cause = getattr(error, "strerror", None) or "its file system has no locks"
            raise AutotuneError(
                f"cannot use the lock file {self.path}: {cause}; "
                "remove it, or set TMPDIR to another folder"
            ) from None
        return True
