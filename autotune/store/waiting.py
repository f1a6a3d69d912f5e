"""Waits for a database in short steps, so that Ctrl-C is heard and a long wait is announced."""

import logging
import time
from collections.abc import Iterator

# A reader waits only while a commit is written; a writer may wait for whole imports.
READ_SECONDS = 30.0
WRITE_SECONDS = 300.0
# A server's silence in one query. The slowest, a sorted read of every trial, takes seconds.
ANSWER_SECONDS = 120.0
RECONNECT_SECONDS = 60.0
LOCKED = "another process has kept it locked"
_QUIET_SECONDS = 3.0


def attempts(seconds: float, what: str, pause: float = 0.02) -> Iterator[bool]:
    """Yield once for each attempt within `seconds`: False, and True for the last."""
    began, announced = time.monotonic(), False
    while (waited := time.monotonic() - began) < seconds:
        if waited > _QUIET_SECONDS and not announced:
            announced = True
            message = f"mlx-autotune: waiting up to {seconds:.0f} s for {what}"
            logging.getLogger(__name__).warning(message)
        yield False
        time.sleep(pause)
    yield True
