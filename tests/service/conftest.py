import pytest

from tests.command import sharing_kernels
from tests.service.running import serving


@pytest.fixture(autouse=True)
def _apart(tmp_path, monkeypatch):
    """No test touches the user's files, or shares the device's lock with another."""
    for name in ("HOME", "XDG_DATA_HOME", "MLX_AUTOTUNE_CACHE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("TMPDIR", sharing_kernels(tmp_path))
    monkeypatch.delenv("MLX_AUTOTUNE_TOKEN", raising=False)


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("service")
    with serving(folder / "service.db", folder) as running:
        yield running


@pytest.fixture
def service(shared):
    """A service with no token and no open job. Earlier tests' winners may be in it."""
    yield shared
    for job in shared.http.get("/jobs").json():
        if job["state"] in ("queued", "running"):
            shared.http.delete(f"/jobs/{job['id']}")
