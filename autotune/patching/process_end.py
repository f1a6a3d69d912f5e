"""Runs a last piece of work however a process ends: by returning, `os._exit` or SIGTERM.

A multiprocessing worker leaves by `os._exit`, and `with Pool()` ends its workers with SIGTERM.
"""

import atexit
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from types import FrameType
from typing import NoReturn

_AGAIN_SECONDS = 0.25

# By process, since a signal may end a fork before any hook could drop what it inherited.
_pending: dict[int, list[Callable[[], None]]] = {}
# A signal that arrives while the work is being done waits here.
_deferred: list[int] = []


def call_at_end(work: Callable[[], None]) -> None:
    """Have `work` done once, in this process alone. A fork must ask for its own."""
    _pending.setdefault(os.getpid(), []).append(work)
    _watch()


def is_orderly() -> bool:
    """Tell whether Python itself is ending the process, and so will flush the program's output."""
    return not threading.main_thread().is_alive()


def _finish() -> None:
    pending = _pending.get(os.getpid(), [])
    while pending:
        work = pending[0]
        with suppress(Exception):  # Whatever is wrong with us, the program ends as it meant to.
            work()
        with suppress(ValueError):  # Another thread may be ending the process too.
            pending.remove(work)
    if _deferred:
        signal.raise_signal(_deferred.pop())


@cache
def _watch() -> None:
    atexit.register(_finish)
    leave = os._exit

    @wraps(leave)
    def _exit(status: int) -> NoReturn:
        try:
            _finish()
        finally:
            leave(status)

    os._exit = _exit
    # A program's own handler decides how it ends. Only the main thread may set one.
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        with suppress(ValueError):
            signal.signal(signal.SIGTERM, _terminated)
            _Wakeup()


def _terminated(number: int, frame: FrameType | None) -> None:
    # A program's handler may call the one that it replaced, where it would not call the default.
    if signal.getsignal(number) is _terminated:
        # A second signal ends the process at once.
        signal.signal(number, signal.SIG_DFL)
        _deferred.append(number)
        if all(caller.f_code is not _finish.__code__ for caller, _ in traceback.walk_stack(frame)):
            _finish()


class _Wakeup:
    """Makes sure that SIGTERM still ends a multiprocessing worker, now that it has a handler.

    A signal that arrives just before the worker blocks is noted but not acted on, and its pool
    would wait for ever. So a thread listens for it, and sends it again until the handler has run.
    """

    def __init__(self) -> None:
        self._pipe: int | None = None
        os.register_at_fork(after_in_child=self._forked)
        process = sys.modules.get("multiprocessing.process")
        if "--multiprocessing-fork" in sys.orig_argv or (process and process.parent_process()):
            self._listen()
        else:
            self._forked()

    def _forked(self) -> None:
        # The parent must not hear of its child's signals.
        if self._pipe is not None and (present := signal.set_wakeup_fd(-1)) != self._pipe:
            signal.set_wakeup_fd(present)
        self._pipe = None
        if util := sys.modules.get("multiprocessing.util"):
            util.register_after_fork(self, _Wakeup._listen)

    def _listen(self) -> None:
        if self._pipe is not None or signal.getsignal(signal.SIGTERM) is not _terminated:
            return
        heard, told = os.pipe()
        os.set_blocking(told, False)
        if (theirs := signal.set_wakeup_fd(told, warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(theirs)
        else:
            self._pipe = told
            threading.Thread(target=self._repeat, args=[heard], daemon=True).start()

    def _repeat(self, heard: int) -> None:
        while numbers := os.read(heard, 256):
            if signal.SIGTERM in numbers and signal.getsignal(signal.SIGTERM) is _terminated:
                time.sleep(_AGAIN_SECONDS)
                main = threading.main_thread().ident
                if main and signal.getsignal(signal.SIGTERM) is _terminated:
                    signal.pthread_kill(main, signal.SIGTERM)
