"""Whatever is wrong around the command, the user reads one line and no traceback."""

import os
import pwd
import subprocess
import sys
from pathlib import Path

import pytest

from autotune.backends.device import Device
from autotune.store.database import open_store
from tests.command import here
from tests.store.samples import winner

COMMAND = [sys.executable, "-m", "autotune"]
INTERRUPTING = """
import os, signal, sys

class Finder:
    def find_spec(self, name, path=None, target=None):
        if name == {!r}:
            os.kill(os.getpid(), signal.SIGINT)

sys.meta_path.insert(0, Finder())
"""


@pytest.mark.parametrize("module", ["mlx.core", "typer", "sqlalchemy"])
def test_ctrl_c_during_an_import(tmp_path, module):
    (tmp_path / "sitecustomize.py").write_text(INTERRUPTING.format(module))
    path = os.pathsep.join([str(tmp_path), *sys.path])
    result = subprocess.run(
        [*COMMAND, "show"], capture_output=True, text=True, env=os.environ | {"PYTHONPATH": path}
    )
    assert result.returncode == 130 and len(result.stderr.splitlines()) <= 1


def test_a_program_that_imports_the_package_keeps_its_ctrl_c():
    code = "import signal as s; h = s.getsignal(2); import autotune; assert s.getsignal(2) is h"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("arguments", [["explain", "4x8x8"], ["tune", "--dry-run"]])
def test_a_full_standard_output(arguments):
    with Path("/dev/full").open("w") as full:
        result = subprocess.run(
            [*COMMAND, *arguments], stdout=full, stderr=subprocess.PIPE, text=True
        )
    [line] = result.stderr.splitlines()
    assert result.returncode == 2 and "cannot write the output: No space left" in line


@pytest.mark.parametrize(
    "arguments",
    [["show"], ["tune", "4x8x8"], ["show", "--db", "~/t.db"], ["tune", "--model", "~/model"]],
)
def test_no_home_folder(monkeypatch, tmp_path, arguments):
    def unknown(uid):
        raise KeyError(uid)

    for variable in ("HOME", "XDG_DATA_HOME", "MLX_AUTOTUNE_DB"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", unknown)
    monkeypatch.chdir(tmp_path)
    [line] = here(*arguments, status=2).stderr.splitlines()
    assert "home folder" in line and not list(tmp_path.iterdir())


@pytest.mark.parametrize(("name", "file"), [("export", "out.json"), ("report", "out.html")])
def test_a_mistyped_database_replaces_nothing(tmp_path, name, file):
    (tmp_path / file).write_text("earlier work")
    result = here(name, tmp_path / file, "--db", tmp_path / "slip.db", status=2)
    assert "no database at" in result.stderr and (tmp_path / file).read_text() == "earlier work"


def test_a_name_that_the_locale_cannot_spell(db):
    with open_store(db) as store:
        store.merge([winner(device=Device("cpu", "Ren\u00e9e's CPU", "x86_64", 2))])
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    result = subprocess.run([*COMMAND, "show"], capture_output=True, env=os.environ | ascii_only)
    assert result.returncode == 0 and b"e's CPU" in result.stdout and b"speed-up" in result.stdout
