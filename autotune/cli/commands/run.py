"""Runs a program with MLX patched, and with `--tune` then tunes what it lacked."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NoReturn

from typer import Argument, Exit, Option

from autotune import locations
from autotune.cli import options
from autotune.errors import AutotuneError
from autotune.locations import is_url
from autotune.patching import buffer_limits, recording, under_run
from autotune.search.effort import DEFAULT_BUDGET, Effort
from autotune.store.documents import read_recording

# What a terminal sends to all its foreground processes, and what else is passed on to a child.
_TYPED = (signal.SIGINT, signal.SIGQUIT)
_SENT = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
# Whoever sends one of these wants the whole command to end, so no tuning follows.
_ENDING = {signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}


def run(
    command: Annotated[
        list[str], Argument(metavar="COMMAND", help="After --: the program and its arguments.")
    ],
    record: Annotated[
        str | None, Option(metavar="FILE", help="Save shapes and counts for tune --workload.")
    ] = None,
    tune: Annotated[
        bool, Option("--tune", help="When the program has ended, tune what it lacked.")
    ] = False,
    budget: Annotated[
        float | None,
        Option(metavar="SECONDS", help=f"With --tune: its time. Default: {DEFAULT_BUDGET:g}."),
    ] = None,
    fuse: options.Fuse = False,
    service: Annotated[
        str | None,
        Option(metavar="URL", help="Send untuned shapes to a service, and use what it finds."),
    ] = None,
) -> None:
    """Run a Python program with its products routed through the winners, and count them."""
    program, effort = _find(command[0]), Effort(DEFAULT_BUDGET if budget is None else budget)
    if budget is not None and not tune:
        raise AutotuneError("--budget is the time for --tune, which was not given")
    database = os.environ.get("MLX_AUTOTUNE_DB")
    if database and not is_url(database):
        # The program may change its folder.
        os.environ["MLX_AUTOTUNE_DB"] = str(locations.expand(database).absolute())
    files = []
    if service is not None:
        from autotune.service import follower

        files.append(follower.start(service))
    if record is not None:
        files.append(recording.begin(locations.expand(record)))
    settings = under_run.Settings(tuple(map(str, files)), fuse, service is not None, tune)
    # A Python finds its environment from its own name, which it looks up on the PATH.
    words = [command[0] if shutil.which(command[0]) else program, *command[1:]]
    try:
        if tune:
            _exit_as(_run_and_tune(program, words, settings, effort))
        # Python ignores these two, and an ignored signal stays ignored across an exec.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.execve(
            program, words, under_run.environment(settings) | buffer_limits.for_command(words)
        )
    except OSError as error:
        raise AutotuneError(f"cannot run {command[0]}: {error.strerror}") from None


def _run_and_tune(
    program: str, words: list[str], settings: under_run.Settings, effort: Effort
) -> int:
    """Run the program as a child, tune the problems that it ran, and give its return code."""
    with tempfile.TemporaryDirectory(prefix="mlx-autotune-") as folder:
        file = recording.begin(Path(folder) / "calls.json")
        settings = replace(settings, recordings=(*settings.recordings, str(file)))
        env = under_run.environment(settings) | buffer_limits.for_command(words)
        status, received = _wait_for(words, executable=program, env=env, close_fds=False)
        if read_recording(file) and not received & _ENDING:
            tune = ["-m", "autotune", "tune", f"--workload={file}", f"--budget={effort.budget}"]
            # Standard input and output stay the program's alone, and so does the exit status.
            with suppress(OSError):
                _wait_for([sys.executable, "-P", *tune], stdin=subprocess.DEVNULL, stdout=2)
    return status


def _wait_for(words: list[str], **options: Any) -> tuple[int, set[int]]:
    """Run a child that gets our signals. Give its return code, and the signals that we got."""
    received: set[int] = set()
    child: subprocess.Popen[bytes] | None = None

    def pass_on(number: int, frame: object) -> None:
        received.add(number)
        if child and not (number in _TYPED and _is_in_the_foreground()):
            child.send_signal(number)

    for number in (*_TYPED, *_SENT):
        # One that is ignored, as under nohup, stays ignored in the child too.
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, pass_on)
    child = subprocess.Popen(words, **options)
    for early in received.copy():
        child.send_signal(early)
    return child.wait(), received


def _is_in_the_foreground() -> bool:
    try:
        with Path("/dev/tty").open("rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _exit_as(status: int) -> NoReturn:
    """End as a child did: with its exit status, or by the signal that killed it."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    raise Exit(status if status >= 0 else 128 - status)


def _find(name: str) -> str:
    """Find a program on the PATH or, if its environment is not active, beside our Python."""
    found = shutil.which(name) or shutil.which(name, path=Path(sys.executable).parent)
    if found is None:
        hint = f"; did you mean `-- python {name}`?" if name.endswith(".py") else ""
        raise AutotuneError(f"cannot run {name!r}: there is no such program{hint}")
    return found
