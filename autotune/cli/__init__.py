"""The mlx-autotune command."""

import os
import sys

from autotune.errors import AutotuneError

_INTERRUPTED, _BAD_INPUT = 130, 2


def main() -> None:
    """Run a command. Whatever the user can mend is reported in one line."""
    from autotune.cli.app import app

    try:
        status = app(sys.argv[1:] or ["--help"], "mlx-autotune", standalone_mode=False)
        sys.stdout.flush()
    except AutotuneError as error:
        status = _report(str(error))
    except KeyboardInterrupt:
        status = _INTERRUPTED
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 0
    except Exception as error:
        # Typer's usage errors come from Click, or from its own copy of it, by its version.
        if not hasattr(error, "format_message"):
            raise
        status = _report(f"{error.format_message()} ({_advice(error)})")
    sys.exit(status if isinstance(status, int) else 0)


def _advice(usage_error: Exception) -> str:
    command = getattr(getattr(usage_error, "ctx", None), "info_name", None)
    if command == "run" and hasattr(usage_error, "option_name"):
        return "if it is the program's, write `run -- COMMAND`"
    return "see --help"


def _report(message: str) -> int:
    print(f"mlx-autotune: {' '.join(message.splitlines())}", file=sys.stderr)
    return _BAD_INPUT
