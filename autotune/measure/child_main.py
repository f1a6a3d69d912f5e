"""The child process: serves a `Measurer` over a socket, and never outlives its parent."""

import contextlib
import ctypes
import math
import os
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection

import mlx.core as mx

from autotune.backends import metal
from autotune.backends.backend import CompileError
from autotune.measure import calibration
from autotune.measure.child_process import Failure
from autotune.measure.measurer import Measurer, UnderFloor
from autotune.ops.accuracy import WrongResult
from autotune.results import Status

_PR_SET_PDEATHSIG = 1
_GRACE_SECONDS = 5
# MLX reports these as plain RuntimeErrors.
_SIGNS = {
    Status.MEMORY: ("out of memory", "malloc", "bad_alloc", "unable to allocate"),
    Status.COMPILE: ("unable to build metal library", "unable to load kernel", "failed to compile"),
}
_KINDS = {
    WrongResult: Status.WRONG,
    UnderFloor: Status.UNDER_FLOOR,
    CompileError: Status.COMPILE,
    MemoryError: Status.MEMORY,
}


def main() -> None:
    descriptor, parent = map(int, sys.argv[1:3])
    _follow(parent)
    connection = Connection(descriptor)
    harness, wake = connection.recv()
    if harness.backend.target == mx.cpu:
        mx.set_default_device(mx.cpu)
    if harness.backend.simulated:
        # A simulator needs its inputs' values, which a trace does not have.
        mx.disable_compile()
    measurer = Measurer(harness)
    if wake:
        # Whatever goes wrong here does so again in the first request, which reports it.
        with contextlib.suppress(Exception):
            calibration.wake(harness.backend)
    connection.send(None)
    while True:
        try:
            method, arguments, keywords, seconds = connection.recv()
        except EOFError:
            os._exit(0)
        # The alarm ends a call that hangs inside MLX, where no Python thread can run.
        signal.alarm(math.ceil(seconds) + _GRACE_SECONDS)
        try:
            reply = method(measurer, *arguments, **keywords)
        except Exception as error:  # Whatever a candidate raises is the result of its trial.
            reply = _failure(error)
        signal.alarm(0)
        connection.send(reply)


def _failure(error: Exception) -> Failure:
    text = str(error).strip() or type(error).__name__
    by_kind = (status for kind, status in _KINDS.items() if isinstance(error, kind))
    by_sign = (status for status, signs in _SIGNS.items() if any(s in text.lower() for s in signs))
    status = next(by_kind, None) or next(by_sign, Status.ERROR)
    return Failure(status, metal.error_lines(text), metal.is_machine_fault(text))


def _follow(parent: int) -> None:
    """Exit when the parent does, even if it is killed."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
