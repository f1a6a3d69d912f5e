"""Whether a process that is not our child is still there."""

import os
from contextlib import suppress
from pathlib import Path


def is_running(pid: int) -> bool:
    with suppress(OSError, IndexError):
        # One that has ended keeps its number until its parent collects it.
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] != b"Z"
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True
