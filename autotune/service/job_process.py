"""The child process that searches for a job, so that the service stays quick and can stop it."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection

from autotune.errors import AutotuneError
from autotune.measure import harness
from autotune.measure.session import Session
from autotune.search import tuner
from autotune.search.outcome import Outcome
from autotune.search.schedule import Turn

_POLL_SECONDS = 0.25
_EXIT_SECONDS, _SIGNAL_SECONDS = 3, 1


class JobProcess:
    """Starts when first needed. It never sees the database, so it can be killed at any time."""

    def __init__(self) -> None:
        self._child: tuple[multiprocessing.process.BaseProcess, Connection] | None = None
        self.progress = ""

    def run_turn(self, turn: Turn, check: Callable[[], None]) -> Outcome:
        """The turn's outcome. `check` is called all the while, and raises to give up."""
        process, connection = self._child = self._child or _start()
        try:
            connection.send(turn)
            while True:
                check()
                if connection.poll(_POLL_SECONDS):
                    if isinstance(reply := connection.recv(), Outcome):
                        return reply
                    self.progress = reply
        except (EOFError, OSError):
            self.stop()
            # A signal for the whole service may reach its child first, and is no fault of the job.
            time.sleep(_SIGNAL_SECONDS)
            check()
            cause = f"the job's process ended with status {process.exitcode}"
            return Outcome.failure(turn.problem, cause)

    def stop(self) -> None:
        if self._child:
            (process, connection), self._child = self._child, None
            process.terminate()
            process.join(_EXIT_SECONDS)
            process.kill()
            process.join()
            connection.close()
        self.progress = ""


def _start() -> tuple[multiprocessing.process.BaseProcess, Connection]:
    # A fork cannot use the GPU.
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    # Ctrl-C is for the service to handle. The child inherits this thread's mask, which starting
    # the tracker would clear.
    resource_tracker.ensure_running()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    with theirs:
        process = context.Process(target=_serve, args=(theirs,), daemon=True)
        process.start()
    return process, ours


def _serve(connection: Connection) -> None:
    # Leaving the session ends its own children.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    threading.Thread(target=_die_with_parent, daemon=True).start()
    with Session(harness.for_backend(), lambda text, done: connection.send(text)) as session:
        while True:
            turn = connection.recv()
            try:
                connection.send(tuner.run_turn(session, turn))
            except AutotuneError as error:
                connection.send(Outcome.failure(turn.problem, str(error)))


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
