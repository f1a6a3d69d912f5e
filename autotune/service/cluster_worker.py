"""Runs the turns of `tune --scheduler` on a Dask worker."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

from autotune.measure import harness
from autotune.measure.session import Session
from autotune.search import tuner
from autotune.search.outcome import Outcome
from autotune.search.schedule import Turn

# After this long without a turn, the child processes end and give the GPU's memory back.
_IDLE_SECONDS = 20.0
# On Linux those children die with the thread that started them, so one thread starts them all.
_thread = ThreadPoolExecutor(1, "mlx-autotune")
_idle: threading.Timer | None = None


def identifier() -> Callable[[str | None], Any]:
    """Make a function that gives a worker's back end, or its release if that is not the one wanted.

    Dask sends a nested function whole, so it runs on a worker of any release.
    """

    def identify(wanted: str | None) -> Any:
        import hashlib
        from pathlib import Path

        import autotune
        from autotune import backends, locations

        digest, package = hashlib.sha256(), Path(locations.__file__).parent
        for folder, pattern in ((package, "*.py"), (locations.KERNELS, "[!.]*.*")):
            for path in sorted(folder.rglob(pattern)):
                digest.update(path.relative_to(folder).as_posix().encode() + path.read_bytes())
        release = f"{autotune.__version__} (source {digest.hexdigest()[:8]})"
        return backends.current() if release == wanted else release

    return identify


def run_turn(turn: Turn) -> Outcome:
    global _idle
    if _idle:
        _idle.cancel()
    try:
        return _thread.submit(lambda: tuner.run_turn(_session(), turn)).result()
    finally:
        _idle = threading.Timer(_IDLE_SECONDS, _thread.submit, [_session().__exit__])
        _idle.daemon = True
        _idle.start()


@cache
def _session() -> Session:
    return Session(harness.for_backend())
