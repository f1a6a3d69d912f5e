"""Runs the mlx-autotune command."""

import errno
import io
import os
import sys
import warnings

from autotune import startup
from autotune.errors import AutotuneError

_INTERRUPTED, _BAD_INPUT = 130, 2


def main() -> None:
    """Run a command. Whatever the user can mend is reported in one line."""
    from autotune.cli.app import app

    if sys.stdout is None:
        sys.stdout = open(os.devnull, "w")  # noqa: PTH123, SIM115 (it lasts as long as we do)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Names come from other people's files, and the locale may lack their letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        startup.finish()
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status = app(sys.argv[1:] or ["--help"], "mlx-autotune", standalone_mode=False)
        sys.stdout.flush()
    except AutotuneError as error:
        status = _report(str(error))
    except KeyboardInterrupt:
        status = _INTERRUPTED
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough.
        _discard_output()
        status = 0
    except OSError as error:
        _discard_output()
        place = (
            f"{error.filename}: " if error.filename else "cannot write the output: " * _full(error)
        )
        status = _report(f"{place}{error.strerror or error}")
    except Exception as error:
        # Typer's usage errors come from Click, or from its own copy of it, by its version.
        if not hasattr(error, "format_message"):
            raise
        status = _report(f"{error.format_message()} ({_advice(error)})")
    sys.exit(status if isinstance(status, int) else 0)


def _show_warning(message: Warning | str, *place: object, **more: object) -> None:
    """Print a warning without its file and line of source, which mean nothing to a user."""
    _report(str(message).removeprefix("mlx-autotune: "))


def _full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _discard_output() -> None:
    """Write what can be written. Python would try the rest again at exit, with a traceback."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _advice(usage_error: Exception) -> str:
    command = getattr(getattr(usage_error, "ctx", None), "info_name", None)
    if command == "run" and hasattr(usage_error, "option_name"):
        return "if it is the program's, write `run -- COMMAND`"
    return "see --help"


def _report(message: str) -> int:
    print(f"mlx-autotune: {' '.join(message.splitlines())}", file=sys.stderr)
    return _BAD_INPUT
