"""Runs calls in a child process, where a crash or a hang costs only that call."""

import contextlib
import ctypes
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any, Concatenate, Generic, NamedTuple, ParamSpec, Self, TypeVar

from autotune.backends import metal
from autotune.backends.backend import CompileError
from autotune.errors import AutotuneError
from autotune.ops.accuracy import WrongResult
from autotune.results import Status

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Served = TypeVar("Served")

_START_SECONDS, _GRACE_SECONDS, _POLL_SECONDS = 300, 5, 0.25
_LONGEST_DETAIL = 400
_PR_SET_PDEATHSIG = 1
# After any other failure the device may be unusable: one bad address ruins a CUDA context.
_HARMLESS = (Status.COMPILE, Status.UNDER_FLOOR)
_KINDS = {WrongResult: Status.WRONG, CompileError: Status.COMPILE, MemoryError: Status.MEMORY}
# MLX reports these as plain RuntimeErrors.
_SIGNS = {
    Status.MEMORY: ("out of memory", "malloc", "bad_alloc", "unable to allocate"),
    Status.COMPILE: ("unable to build metal library", "unable to load kernel", "failed to compile"),
}


class Failure(Exception):
    """A call that did not succeed. A `transient` one is the machine's fault, not its own."""

    def __init__(self, status: Status, detail: str, transient: bool = False) -> None:
        printable = "".join(c if c.isprintable() else " " for c in detail[:_LONGEST_DETAIL])
        super().__init__(status, printable, transient)
        self.status, self.detail, self.transient = status, printable, transient

    def __str__(self) -> str:
        return f"{self.status}: {self.detail}"


class _Progress(NamedTuple):
    text: str


class ChildProcess(Generic[Served]):
    """Keeps an object in a child process, which starts on demand and again after a failure.

    Args:
        make: Builds the object in the child, given a function that sets `progress` here.
        variables: Environment variables for the child.

    Attributes:
        chores: The caller's own work, which is done while the child serves the next call.
        check: Is called a few times a second during a call, and raises to give it up.
    """

    def __init__(
        self, make: Callable[[Callable[..., None]], Served], variables: Mapping[str, str]
    ) -> None:
        self._make, self._variables = make, variables
        self._running: tuple[subprocess.Popen[bytes], Connection, IO[bytes]] | None = None
        self._ready = False
        self.chores: list[Callable[[], object]] = []
        self.check: Callable[[], object] = lambda: None
        self.progress = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @property
    def running(self) -> bool:
        return self._running is not None

    def start(self) -> None:
        """Launch the child without waiting for it. On Linux it dies with the calling thread."""
        if self._running:
            return
        ours, theirs = socket.socketpair()
        log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by stop)
        # A fresh interpreter: multiprocessing would run the user's script again, and a fork
        # cannot use the GPU. Its own session keeps Ctrl-C for the parent to handle.
        code = f"from {__name__} import main; main()"
        path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", code, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **self._variables, "PYTHONPATH": path},
                start_new_session=True,
            )
        self._running, self._ready = (process, connection := Connection(ours.detach()), log), False
        # A child that has died already is found out when its answer is awaited.
        with contextlib.suppress(OSError):
            connection.send(self._make)

    def wait_until_ready(self) -> None:
        self.start()
        if not self._ready:
            if isinstance(reply := self._exchange(None, _START_SECONDS), Failure):
                self.stop()
                raise AutotuneError(f"the tuning process did not start ({reply})")
            self._ready = True

    def call(
        self,
        seconds: float,
        method: Callable[Concatenate[Served, Arguments], Result],
        /,
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        """Run `method` on the child's object. Raises `Failure` if it fails or takes too long."""
        self.wait_until_ready()
        reply = self._exchange((method, arguments, keywords, seconds), seconds)
        if isinstance(reply, Failure):
            if reply.transient or reply.status not in _HARMLESS:
                self.stop()
            raise reply
        result: Result = reply
        return result

    def kill(self) -> None:
        """End the child, and any compiler that it started. Any thread may call this."""
        if running := self._running:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(running[0].pid, signal.SIGKILL)

    def stop(self) -> None:
        self.kill()
        if self._running:
            (process, connection, log), self._running, self.progress = self._running, None, ""
            process.wait()
            connection.close()
            log.close()

    def _exchange(self, request: object, seconds: float) -> Any:
        assert self._running is not None
        process, connection, log = self._running
        try:
            if request:
                # A child that has died is found out below.
                with contextlib.suppress(OSError):
                    connection.send(request)
                while self.chores:
                    self.chores.pop()()
            deadline = time.monotonic() + seconds
            while True:
                self.check()
                left = deadline - time.monotonic()
                try:
                    if connection.poll(min(max(left, 0), _POLL_SECONDS)):
                        if not isinstance(reply := connection.recv(), _Progress):
                            return reply
                        self.progress = reply.text
                    elif left <= 0:
                        return Failure(Status.TIMEOUT, f"it ran for more than {seconds:.0f} s")
                except (EOFError, OSError):
                    return _crash(process.wait(), log)
        except BaseException:
            # Its answer would be taken for that of the next request.
            self.stop()
            raise


def _crash(code: int, log: IO[bytes]) -> Failure:
    """Describe a child's death by its exit code and its last output."""
    if code == -signal.SIGKILL:
        return Failure(Status.MEMORY, "it was killed, which usually means that memory ran out")
    log.seek(max(0, log.seek(0, os.SEEK_END) - _LONGEST_DETAIL // 2))
    last_words = " ".join(log.read().decode(errors="replace").split())
    cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
    # MLX aborts when a command buffer fails where no call is waiting for it.
    transient = metal.is_machine_fault(last_words)
    return Failure(Status.CRASH, f"{cause} {last_words}".strip(), transient)


def main() -> None:
    """Serve the parent's calls. This is the child's entry point."""
    descriptor, parent = map(int, sys.argv[1:3])
    _exit_with(parent)
    connection = Connection(descriptor)
    served = connection.recv()(lambda text, *_: connection.send(_Progress(text)))
    connection.send(None)
    while True:
        try:
            method, arguments, keywords, seconds = connection.recv()
        except EOFError:
            os._exit(0)
        # The alarm ends a call that hangs inside MLX, where no Python thread can run.
        signal.alarm(math.ceil(seconds) + _GRACE_SECONDS if seconds < math.inf else 0)
        try:
            reply = method(served, *arguments, **keywords)
        except Exception as error:  # Whatever a candidate raises is the result of its trial.
            reply = error if isinstance(error, Failure) else _failure(error)
        signal.alarm(0)
        connection.send(reply)


def _failure(error: Exception) -> Failure:
    text = str(error).strip() or type(error).__name__
    by_kind = (status for kind, status in _KINDS.items() if isinstance(error, kind))
    by_sign = (status for status, signs in _SIGNS.items() if any(s in text.lower() for s in signs))
    status = next(by_kind, None) or next(by_sign, Status.ERROR)
    return Failure(status, metal.error_lines(text), metal.is_machine_fault(text))


def _exit_with(parent: int) -> None:
    """Exit when the parent does, even if it is killed."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
