import os
import signal
import tempfile
from pathlib import Path

import mlx.core as mx
import platformdirs
import pytest

from autotune import backends
from autotune.dispatch import dispatcher, receipts
from tests import thinning
from tests.command import sharing_kernels
from tests.postgres import postgres_server, postgres_url  # noqa: F401


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the slow, exhaustive tests")


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and so would every program that a test starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("--all"):
            item.add_marker(pytest.mark.skip(reason="slow: pass --all"))
        if item.get_closest_marker("gpu") and not mx.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU and MLX's CUDA build"))
    named = config.args_source is pytest.Config.ArgsSource.ARGS
    if not (named or any(map(config.getoption, ("--all", "keyword", "markexpr")))):
        for item in thinning.left_out(i for i in items if not i.get_closest_marker("skip")):
            item.add_marker(pytest.mark.skip(reason="slow: pass --all, or name its file"))


@pytest.fixture(scope="session", autouse=True)
def _own_temporary_folder(tmp_path_factory):
    """The device's lock is in this folder, so on a CPU no worker waits for another's tuning.

    The caches that would move with it, or with a test's own HOME, stay where they are.
    """
    # pytest's own folder outlasts the run, so it is placed first.
    tmp_path_factory.getbasetemp()
    if backends.current().name != "cpu":
        yield
        return
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        pytest.MonkeyPatch.context() as patches,
    ):
        # PostgreSQL's own user must be able to enter it.
        Path(folder).chmod(0o755)
        patches.setenv("TMPDIR", sharing_kernels(folder))
        patches.setattr(tempfile, "tempdir", folder)
        fonts = platformdirs.user_cache_dir("matplotlib")
        patches.setenv("MPLCONFIGDIR", os.environ.get("MPLCONFIGDIR", fonts))
        yield


@pytest.fixture(autouse=True)
def db(tmp_path, monkeypatch):
    """Every test has a database of its own, which does not exist yet, and no receipts."""
    monkeypatch.setattr(receipts, "folder", lambda: tmp_path / "proved")
    monkeypatch.setattr(receipts, "_kept", set())
    path = tmp_path / "tuning.db"
    monkeypatch.setenv("MLX_AUTOTUNE_DB", str(path))
    monkeypatch.delenv("MLX_AUTOTUNE_DISABLE", raising=False)
    dispatcher.reload()
    return path
