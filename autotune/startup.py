"""Ends the command cleanly on a Ctrl-C during its imports, before `main` could catch it."""

import os
import signal
import sys
import threading
from pathlib import Path


def _leave(number: int, frame: object) -> None:
    os.write(2, b"mlx-autotune: interrupted\n")
    os._exit(128 + number)


def _is_the_command() -> bool:
    program = sys.argv[0] if sys.argv else ""
    # Under `python -m`, the module's name stands just before the arguments.
    module = sys.orig_argv[-len(sys.argv)] if program == "-m" else ""
    return Path(program).name == "mlx-autotune" or module in ("autotune", "-mautotune")


def finish() -> None:
    """Let Ctrl-C raise KeyboardInterrupt again."""
    if signal.getsignal(signal.SIGINT) is _leave:
        signal.signal(signal.SIGINT, signal.default_int_handler)


# A program that merely imports the package keeps its own handler.
if (
    _is_the_command()
    and threading.current_thread() is threading.main_thread()
    and signal.getsignal(signal.SIGINT) is signal.default_int_handler
):
    signal.signal(signal.SIGINT, _leave)
