"""Installed away from the checkout, the package tunes and dispatches."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from urllib.parse import quote

import pytest

from autotune import __version__
from autotune.store import exchange

ROOT = Path(__file__).parents[1]
DISPATCH = """
import autotune, importlib.util, mlx.core as mx
from autotune.backends import sources
from autotune.families import registry
x, w = mx.ones((1, 256), mx.float16), mx.quantize(mx.ones((256, 256), mx.float16))
assert autotune.tuned_quantized_matmul(x, *w)[0, 0] == 256
assert "site-packages" in autotune.__file__
assert not any(map(importlib.util.find_spec, ["kernels", "db", "tests"]))
assert all(sources.read(name) for f in registry.for_backend("cuda").values() for name in f.sources)
assert all(sources.read(name) for f in registry.for_backend("metal").values() for name in f.sources)
print(autotune.stats()["tuned"])
"""


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    # pip would spend most of its time on bytecode for modules that are never imported.
    environment["PIP_COMPILE"] = "0"
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def clone(tmp_path):
    """A repository of the working tree as it stands, without what git ignores."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    folder = tmp_path / "a clone"
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init", "-q"], ["add", "-A"], [*author, "commit", "-qm", "All"]):
        run("git", *arguments, cwd=folder)
    return folder


def wheel(clone, folder):
    run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, clone, cwd=folder)
    [path] = folder.glob("*.whl")
    return path


def test_the_wheel_holds_one_package_with_its_kernels_and_migrations(clone, tmp_path):
    names = zipfile.ZipFile(wheel(clone, tmp_path)).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"autotune"}
    assert {"autotune/py.typed", f"mlx_autotune-{__version__}.dist-info/METADATA"} <= set(names)
    for folder in ("kernels", "db"):
        files = (path for path in (clone / folder).rglob("*") if path.is_file())
        assert {f"autotune/_data/{path.relative_to(clone)}" for path in files} <= set(names)


@pytest.mark.slow
def test_an_installed_copy_tunes_and_dispatches(clone, tmp_path, monkeypatch):
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    tools = tmp_path / "env" / "bin"
    # The dependencies, which take most of the time, are installed once.
    urls = wheel(clone, tmp_path).as_uri(), f"git+file://localhost{quote(str(clone))}"
    for index, url in enumerate(urls):
        monkeypatch.setenv("MLX_AUTOTUNE_DB", str(tmp_path / f"{index}.db"))
        run(tools / "pip", "install", "-q", f"mlx-autotune[cpu] @ {url}", cwd=tmp_path)
        check_that_it_tunes_and_dispatches(tools, tmp_path)
        run(tools / "pip", "uninstall", "-qy", "mlx-autotune", cwd=tmp_path)


def check_that_it_tunes_and_dispatches(tools, tmp_path):
    tune = ["tune", "1x256x256", "--bits", "4", "--dtype", "float16", "--json"]
    [entry] = json.loads(run(tools / "mlx-autotune", *tune, cwd=tmp_path))
    # Which candidate wins depends on the machine; what won must be what dispatches.
    expected = entry["kernel"] not in ("stock", None)
    assert int(run(tools / "python", "-c", DISPATCH, cwd=tmp_path)) == expected


@pytest.mark.slow
def test_the_scripts_set_up_a_fresh_clone(clone, tmp_path):
    table = run(clone / "scripts" / "tune", "1x64x64", "--dtype", "float32", cwd=tmp_path)
    assert "1x64x64" in table
    run(clone / "scripts" / "export", cwd=tmp_path)
    assert json.loads((tmp_path / "tuning.json").read_text())["version"] == exchange.VERSION
