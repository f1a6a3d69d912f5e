"""Keeps one process's share of a recording, to which a program's other processes add too."""

import fcntl
import json
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from autotune.dispatch import dispatcher
from autotune.dispatch.state import Tally
from autotune.ops import registry as operations
from autotune.ops.problem import Problem
from autotune.store.documents import write_recording

# No program is kept from ending for longer than this by another's lock.
_LONGEST_WAIT = 10.0


def problems(counts: dict[Problem | str, Tally]) -> Counter[Problem]:
    """The calls of each problem, tuned or not."""
    return Counter({p: t.tuned + t.fallback for p, t in counts.items() if isinstance(p, Problem)})


class Recorder:
    """Counts from its making. After a fork, a child needs one of its own."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self._read = dispatcher.meter()
        self._saved: Counter[Problem] = Counter()
        self._saving = threading.Lock()

    def save(self, even_if_empty: bool = False) -> None:
        """Replace what this process has added to the file so far with its calls until now."""
        # A signal's handler may get here while its own thread is saving.
        if not self._saving.acquire(timeout=_LONGEST_WAIT):
            return
        try:
            calls = problems(self._read())
            if calls != self._saved or even_if_empty:
                with _locked(self.file):
                    write_recording(self.file, _present(self.file) - self._saved + calls)
                self._saved = calls
        finally:
            self._saving.release()


def _present(file: Path) -> Counter[Problem]:
    present: Counter[Problem] = Counter()
    if file.is_file():
        with suppress(OSError, ValueError, LookupError, TypeError):
            for entry in json.loads(file.read_bytes())["problems"]:
                with suppress(operations.UnknownOperation):
                    present[operations.from_record(entry)] += entry["calls"]
    return present


@contextmanager
def _locked(file: Path) -> Iterator[None]:
    """The file is replaced at each writing, so the lock is on its folder, where that allows one."""
    try:
        folder = os.open(file.resolve().parent, os.O_RDONLY)
    except OSError:
        yield
        return
    try:
        deadline = time.monotonic() + _LONGEST_WAIT
        while not _try_lock(folder) and time.monotonic() < deadline:
            time.sleep(0.005)
        yield
    finally:
        # Closing is not enough: a process that was forked meanwhile shares the lock.
        with suppress(OSError):
            fcntl.flock(folder, fcntl.LOCK_UN)
        os.close(folder)


def _try_lock(folder: int) -> bool:
    try:
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True
