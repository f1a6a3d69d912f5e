"""Runs a test's code in another process, where it can be killed or limited."""

import os
import signal
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

PRELUDE = """
import os, resource, signal, sys
from autotune.errors import AutotuneError
from autotune.store.database import open_store
from autotune.store.snapshot import read_entries
from tests.store.samples import *
location = sys.argv[1]
"""


def start(code, *arguments, prelude=PRELUDE):
    return subprocess.Popen(
        [sys.executable, "-c", prelude + textwrap.dedent(code), *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, status=0):
    out, err = process.communicate(timeout=240)
    assert process.returncode == status, err
    return out


@contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)
