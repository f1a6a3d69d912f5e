"""Makes sure that SIGTERM still ends a multiprocessing worker once it has a handler in Python.

A signal that arrives just before the worker blocks is noted but not acted on, and its pool would
wait for ever. So a thread listens for the signal, and sends it again until the handler has run.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable

_AGAIN_SECONDS = 0.25


class Wakeup:
    """One for each process. It does nothing in a process that multiprocessing did not start."""

    def __init__(self, handler: Callable[..., None]) -> None:
        self._handler = handler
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
            util.register_after_fork(self, Wakeup._listen)

    def _listen(self) -> None:
        if self._pipe is not None or signal.getsignal(signal.SIGTERM) is not self._handler:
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
            if signal.SIGTERM in numbers and signal.getsignal(signal.SIGTERM) is self._handler:
                time.sleep(_AGAIN_SECONDS)
                main = threading.main_thread().ident
                if main and signal.getsignal(signal.SIGTERM) is self._handler:
                    signal.pthread_kill(main, signal.SIGTERM)
