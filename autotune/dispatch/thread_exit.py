"""Keeps a thread that has used `mx.compile` from aborting the process at its exit.

MLX frees a thread's compile cache after Python regards the thread as joined, and takes the GIL to
do so. If the interpreter has begun to shut down by then, the process aborts.
"""

import atexit
import threading
import time
from collections import deque
from pathlib import Path

_TASKS = Path("/proc/self/task")
# Where the system does not list threads, this is ample for one to take the GIL and give it back.
_BLIND_WAIT = 0.1
_LONGEST_WAIT = 2.0

# Only the latest threads can still be ending.
_compiling: deque[int] = deque(maxlen=1024)


def note() -> None:
    """Call this from a function that `mx.compile` traces."""
    thread = threading.current_thread()
    if thread is not threading.main_thread() and threading.get_native_id() not in _compiling:
        _compiling.append(threading.get_native_id())


@atexit.register
def _wait() -> None:
    """Python has joined every thread but the daemons by now, and sleeping lets go of the GIL."""
    ended = set(_compiling.copy()) - {thread.native_id for thread in threading.enumerate()}
    if ended and not _TASKS.is_dir():
        time.sleep(_BLIND_WAIT)
    deadline = time.monotonic() + _LONGEST_WAIT
    while any((_TASKS / str(task)).exists() for task in ended) and time.monotonic() < deadline:
        time.sleep(0.001)
