"""What the scripts choose and run, on a made-up Mac where nothing is really installed."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parent.parent / "scripts"
# It runs the scripts' real check under a mocked `platform`. Its venv holds copies of itself.
PYTHON = """
case "$1 $2" in
  -c*) exec {real} -S -c "import platform
platform.system, platform.machine = lambda: 'Darwin', lambda: '{machine}'
$2" ;;
  "-m venv")
    [ "$3" != --clear ] || rm -rf "$4"
    mkdir -p "${{@: -1}}/bin"
    for name in python pip mlx-autotune; do cp "$0" "${{@: -1}}/bin/$name"; done ;;
  "-m pip") [ {machine} = arm64 ] ;;
  *) echo "$1 on {machine}" ;;
esac
"""


class Mac:
    def __init__(self, folder):
        self.root, self.bin = folder / "clone", folder / "bin"
        shutil.copytree(SCRIPTS, self.root / "scripts")
        (self.root / "pyproject.toml").touch()
        self.bin.mkdir()
        for tool in ("bash", "cat", "cksum", "cp", "cut", "dirname", "mkdir", "rm", "touch", "tr"):
            (self.bin / tool).symlink_to(shutil.which(tool))
        for name, answer in (("uname", "Darwin"), ("sysctl", "1"), ("sw_vers", "14.6.1")):
            self.command(name, f"echo {answer}")

    def command(self, name, text):
        (self.bin / name).write_text(f"#!/usr/bin/env bash\n{text}\n")
        (self.bin / name).chmod(0o755)

    def python(self, name, machine):
        self.command(name, PYTHON.format(real=shlex.quote(sys.executable), machine=machine))

    def run(self, *command):
        return subprocess.run(
            command, env={"PATH": str(self.bin)}, capture_output=True, text=True, check=False
        )

    def tune(self):
        return self.run(self.root / "scripts/tune")


@pytest.fixture
def mac(tmp_path):
    return Mac(tmp_path)


def test_an_x86_python_is_refused_before_anything_is_made(mac):
    mac.python("python3", "x86_64")
    result = mac.tune()
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "an arm64 Python" in result.stderr
    assert not (mac.root / ".venv").exists()


def test_an_x86_python_is_passed_over_and_its_venv_replaced(mac):
    mac.python("python3", "x86_64")
    mac.run(mac.bin / "python3", "-m", "venv", mac.root / ".venv")
    assert (mac.root / ".venv/bin/pip").exists()
    mac.python("python3.12", "arm64")
    assert mac.tune().stdout == "tune on arm64\n"


@pytest.mark.parametrize(
    ("command", "text", "need"),
    [
        ("sysctl", "exit 1", "a Mac with Apple silicon"),
        ("sw_vers", "echo 13.7", "macOS 14 or later"),
    ],
)
def test_a_mac_that_mlx_does_not_run_on_is_told_so(mac, command, text, need):
    mac.python("python3", "arm64")
    mac.command(command, text)
    result = mac.tune()
    assert (result.returncode, result.stderr) == (1, f"mlx-autotune needs {need}\n")


@pytest.mark.parametrize(
    ("arguments", "linted", "parallel"),
    [
        ([], True, True),
        (["--all"], True, True),
        (["-m", "metal"], False, True),
        (["tests/test_cli.py", "-k", "version"], False, False),
    ],
)
def test_only_a_whole_run_lints_first(mac, arguments, linted, parallel):
    mac.python("python3", "arm64")
    for tool in ("ruff", "mypy", "lint-imports", "pytest"):
        mac.command(tool, f'echo {tool} "$@"')
    *linters, last = mac.run(mac.root / "scripts/test", *arguments).stdout.splitlines()
    assert {line.split()[0] for line in linters} == (
        {"ruff", "mypy", "lint-imports"} if linted else set()
    )
    assert last.startswith("pytest") and last.endswith(" ".join(arguments))
    assert ("--numprocesses" in last) == parallel
