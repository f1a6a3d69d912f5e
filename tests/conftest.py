import mlx.core as mx
import pytest

from autotune.dispatch import dispatcher


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the slow, exhaustive tests")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("--all"):
            item.add_marker(pytest.mark.skip(reason="slow: pass --all"))
        if item.get_closest_marker("gpu") and not mx.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU and MLX's CUDA build"))


@pytest.fixture(autouse=True)
def db(tmp_path, monkeypatch):
    """Every test has a database of its own, which does not exist yet."""
    path = tmp_path / "tuning.db"
    monkeypatch.setenv("MLX_AUTOTUNE_DB", str(path))
    monkeypatch.delenv("MLX_AUTOTUNE_DISABLE", raising=False)
    dispatcher.reload()
    return path
