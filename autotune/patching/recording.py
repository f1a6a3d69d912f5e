"""Records which problems a program runs, and how often, in a file that its processes share."""

import atexit
import fcntl
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from autotune.dispatch import dispatcher
from autotune.dispatch.state import Counts
from autotune.errors import AutotuneError
from autotune.ops.problem import Problem
from autotune.patching import hooks, process_end
from autotune.store.documents import read_recording, write_recording

# No program is kept from ending for longer than this by another's lock.
_LONGEST_WAIT = 10.0

# Those of the `record` calls that are open.
_recorders: list["Recorder"] = []


def problems(counts: Counts) -> Counter[Problem]:
    """Count the calls of each problem, tuned or not."""
    return Counter({p: t.tuned + t.fallback for p, t in counts.items() if isinstance(p, Problem)})


class Recorder:
    """Adds this process's calls to a file, from now on. A forked child needs one of its own."""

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
                    write_recording(self.file, read_recording(self.file) - self._saved + calls)
                self._saved = calls
        finally:
            self._saving.release()


@contextmanager
def _locked(file: Path) -> Iterator[None]:
    """Lock the file's folder, where that is allowed, since each writing replaces the file."""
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


def totals(counts: Counts) -> tuple[int, int]:
    """Count tuned and untuned calls. A fused one with no winner counts as the calls it became."""
    whole = (t for s, t in counts.items() if isinstance(s, str) or not s.parts)
    return sum(t.tuned for t in counts.values()), sum(t.fallback for t in whole)


def record(path: str | os.PathLike[str]) -> AbstractContextManager[object]:
    """Save the shape and call count of every product from now on, for `tune --workload`.

    Use it in a `with` statement, or call it once to record until the process ends. Meanwhile MLX
    is patched. No data is saved.
    """
    if not isinstance(path, str | os.PathLike):
        raise AutotuneError(f"record needs the path of a file, not {type(path).__name__}")
    recorder, stack = Recorder(begin(path)), ExitStack()
    _recorders.append(recorder)

    @stack.callback
    def save() -> None:
        atexit.unregister(stack.close)
        if recorder in _recorders:
            _recorders.remove(recorder)
            recorder.save(even_if_empty=True)

    stack.enter_context(hooks.counting())
    atexit.register(stack.close)
    return stack


def _carry_on_in_child() -> None:
    """Have a forked worker add its own calls to each recording that was open."""
    _recorders[:] = [Recorder(earlier.file) for earlier in _recorders if earlier.file.is_file()]
    for recorder in _recorders:
        process_end.call_at_end(recorder.save)


os.register_at_fork(after_in_child=_carry_on_in_child)


def begin(path: str | os.PathLike[str]) -> Path:
    """Start an empty recording, so that a bad path is reported before the work and not after."""
    file = Path(path).expanduser().absolute()
    if not (file.is_fifo() or file.is_char_device()):
        write_recording(file, {})
    return file
