"""Runs the mlx-autotune command as a user would."""

import json
import subprocess
import sys


def command(*arguments, status=0):
    result = subprocess.run(
        [sys.executable, "-m", "autotune", *map(str, arguments)], capture_output=True, text=True
    )
    assert result.returncode == status, result.stderr
    return result


def data(*arguments):
    return json.loads(command(*arguments, "--json").stdout)
