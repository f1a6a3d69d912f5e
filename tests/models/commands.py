"""Runs the command as a user does."""

import json
import os
import subprocess
import sys
from pathlib import Path

COMMAND = [sys.executable, "-m", "autotune"]
ROOT = Path(__file__).parents[2]


def environment(*folders, **variables):
    """Variables under which the checkout is found from any folder, installed or not."""
    path = [*map(str, folders), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(path), **variables}


def cli(*arguments, env=None, **keywords):
    command, env = [*COMMAND, *map(str, arguments)], env or environment()
    return subprocess.run(command, capture_output=True, text=True, env=env, **keywords)


def data(*arguments):
    result = cli(*arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)
