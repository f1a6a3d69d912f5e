"""The `run` command."""

import os
import shutil
import signal
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from autotune import locations
from autotune.cli import options
from autotune.errors import AutotuneError
from autotune.locations import is_url
from autotune.patching import buffer_limits, recording, under_run


def run(
    command: Annotated[
        list[str], Argument(metavar="COMMAND", help="After --: the program and its arguments.")
    ],
    record: Annotated[
        str | None, Option(metavar="FILE", help="Save shapes and counts for tune --workload.")
    ] = None,
    fuse: options.Fuse = False,
    service: Annotated[
        str | None,
        Option(metavar="URL", help="Send untuned shapes to a service, and use what it finds."),
    ] = None,
) -> None:
    """Run a Python program with its products routed through the winners, and count them."""
    program = _find(command[0])
    database = os.environ.get("MLX_AUTOTUNE_DB")
    if database and not is_url(database):
        # The program may change its folder.
        os.environ["MLX_AUTOTUNE_DB"] = str(locations.expand(database).absolute())
    os.environ.update(buffer_limits.for_command(command))
    files = []
    if service is not None:
        from autotune.service import follower

        files.append(follower.start(service))
    if record is not None:
        files.append(recording.begin(locations.expand(record)))
    settings = under_run.Settings(tuple(map(str, files)), fuse, follow=service is not None)
    # Python ignores these two, and an ignored signal stays ignored across an exec.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    # A Python finds its environment from its own name, which it looks up on the PATH.
    called = command[0] if shutil.which(command[0]) else program
    try:
        os.execve(program, [called, *command[1:]], under_run.environment(settings))
    except OSError as error:
        raise AutotuneError(f"cannot run {command[0]}: {error.strerror}") from None


def _find(name: str) -> str:
    """The program on the PATH or, for an environment that is not active, beside our Python."""
    found = shutil.which(name) or shutil.which(name, path=Path(sys.executable).parent)
    if found is None:
        hint = f"; did you mean `-- python {name}`?" if name.endswith(".py") else ""
        raise AutotuneError(f"cannot run {name!r}: there is no such program{hint}")
    return found
