"""The parent's handle on a child process. A crash or a hang there becomes a `Failure` here."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any, Concatenate, ParamSpec, Self, TypeVar

from autotune.backends import metal
from autotune.errors import AutotuneError
from autotune.measure.harness import Harness
from autotune.measure.measurer import Measurer
from autotune.results import Status

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_START_SECONDS = 300
_LONGEST_DETAIL = 400
# After any other failure the device may be unusable: one bad address ruins a CUDA context.
_HARMLESS = (Status.COMPILE, Status.UNDER_FLOOR)


class Failure(Exception):
    """A request that did not succeed. A `transient` one is the machine's fault, not its own."""

    def __init__(self, status: Status, detail: str, transient: bool = False) -> None:
        printable = "".join(c if c.isprintable() else " " for c in detail[:_LONGEST_DETAIL])
        super().__init__(status, printable, transient)
        self.status, self.detail, self.transient = status, printable, transient

    def __str__(self) -> str:
        return f"{self.status}: {self.detail}"


class ChildProcess:
    """Starts its child when first needed, and again after each failure that may have harmed it.

    Attributes:
        chores: The caller's own work, which is done while the child serves the next request.
    """

    def __init__(self, harness: Harness) -> None:
        self._harness = harness
        self._running: tuple[subprocess.Popen[bytes], Connection, IO[bytes]] | None = None
        self._ready = False
        self.chores: list[Callable[[], object]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @property
    def running(self) -> bool:
        return self._running is not None

    def start(self, wake: bool = False) -> None:
        """Launch the child without waiting for it. On Linux it dies with the calling thread.

        With `wake`, it also opens the device, which otherwise its first request does.
        """
        if self._running:
            return
        ours, theirs = socket.socketpair()
        log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by stop)
        # A fresh interpreter: multiprocessing would run the user's script again, and a fork
        # cannot use the GPU. Its own session keeps Ctrl-C for the parent to handle.
        code = "from autotune.measure.child_main import main; main()"
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", code, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                env=self._environment(),
                start_new_session=True,
            )
        self._running, self._ready = (process, connection := Connection(ours.detach()), log), False
        # A child that has died already is found out when its answer is awaited.
        with contextlib.suppress(OSError):
            connection.send((self._harness, wake))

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
        method: Callable[Concatenate[Measurer, Arguments], Result],
        /,
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        """Run a method of the child's measurer, for at most `seconds`.

        Raises:
            Failure: If it raised, crashed or ran out of time.
        """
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
            (process, connection, log), self._running = self._running, None
            process.wait()
            connection.close()
            log.close()

    def _exchange(self, request: object, seconds: float) -> Any:
        assert self._running is not None
        process, connection, log = self._running
        if request:
            # A child that has died is found out below.
            with contextlib.suppress(OSError):
                connection.send(request)
            self._do_chores()
        try:
            if not connection.poll(seconds):
                return Failure(Status.TIMEOUT, f"it ran for more than {seconds:.0f} s")
            return connection.recv()
        except (EOFError, OSError):
            code = process.wait()
        log.seek(max(0, log.seek(0, os.SEEK_END) - _LONGEST_DETAIL // 2))
        last_words = " ".join(log.read().decode(errors="replace").split())
        if code == -signal.SIGKILL:
            return Failure(Status.MEMORY, "it was killed, which usually means that memory ran out")
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        # MLX aborts when a command buffer fails where no call is waiting for it.
        transient = metal.is_machine_fault(last_words)
        return Failure(Status.CRASH, f"{cause} {last_words}".strip(), transient)

    def _do_chores(self) -> None:
        try:
            while self.chores:
                self.chores.pop()()
        except BaseException:
            # Its answer would be taken for that of the next request.
            self.stop()
            raise

    def _environment(self) -> dict[str, str]:
        settings = {
            "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
            # A search builds many distinct graphs on purpose.
            "MLX_ENABLE_CACHE_THRASHING_CHECK": "0",
            # BLAS threads that spin after the reference would be timed along with the candidate.
            "OPENBLAS_THREAD_TIMEOUT": "4",
        }
        if tf32 := self._harness.backend.environment.tf32:
            settings["MLX_ENABLE_TF32"] = str(int(tf32 == "on"))
        return os.environ | settings
