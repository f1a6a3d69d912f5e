"""Runs the mlx-autotune command as a user would."""

import gc
import io
import json
import os
import subprocess
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import pytest


def sharing_kernels(folder):
    """Prepare a folder to be TMPDIR, where MLX would otherwise compile all its kernels again."""
    compiled, link = Path(tempfile.gettempdir(), "mlx"), Path(folder, "mlx")
    compiled.mkdir(exist_ok=True)
    if not link.exists():
        link.symlink_to(compiled)
    return str(folder)


def command(*arguments, status=0):
    result = subprocess.run(
        [sys.executable, "-m", "autotune", *map(str, arguments)], capture_output=True, text=True
    )
    assert result.returncode == status, result.stderr
    return result


def data(*arguments):
    return json.loads(command(*arguments, "--json").stdout)


def data_here(*arguments):
    return json.loads(here(*arguments, "--json").stdout)


def here(*arguments, status=0):
    """The same in this process, which saves a second. It is for commands that start no other."""
    from autotune.cli import main

    streams = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["mlx-autotune", *map(str, arguments)]),
        mock.patch.dict(os.environ),
        redirect_stdout(streams[0]),
        redirect_stderr(streams[1]),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    # `tune` freezes the heap of a process that is about to end. Here that would slow later tests.
    gc.unfreeze()
    result = subprocess.CompletedProcess(
        arguments, ended.value.code, *(s.getvalue() for s in streams)
    )
    assert result.returncode == status, result.stderr
    return result
