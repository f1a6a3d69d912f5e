"""Starts the process that follows a program for `run --service`. Its work is in `following`."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from autotune.service.client import Client
from autotune.store.recording import write_recording


def start(url: str) -> Path:
    """Follow this process, even across an exec. Returns the file for its recording."""
    checked = Client(url).url
    recording = Path(tempfile.mkdtemp(prefix="mlx-autotune-"), "recording.json")
    write_recording(recording, {})
    code = "from autotune.service.following import main; main()"
    command = [sys.executable, "-P", "-c", code, checked, str(os.getpid()), str(recording)]
    # The shell exits at once, so the program has no child that it did not start and may wait for.
    subprocess.run(
        ["/bin/sh", "-c", '"$@" &', "sh", *command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        check=True,
    )
    return recording
