import ctypes
from pathlib import Path

import mlx.core as mx
import pytest

import autotune
from autotune.dispatch import dispatcher
from autotune.replay import caches

_NO_FUSE, _ENABLED = 2, 3


def _set_compile_mode(mode):
    for path in (Path(mx.__file__).parent / "lib").glob("libmlx.*"):
        ctypes.CDLL(str(path))._ZN3mlx4core16set_compile_modeENS0_11CompileModeE(mode)


@pytest.fixture(autouse=True)
def pristine(db, monkeypatch):
    """MLX traces and replays as ever, but joins no elementwise operations.

    On the CPU it runs a C++ compiler for each such chain, which takes seconds. Tests that start a
    process, and those that ask for `joining`, go through that too.
    """
    dispatcher.use(db)
    # The choice of a way is then the same on every machine.
    monkeypatch.setattr(caches, "on_gpu", lambda: False)
    _set_compile_mode(_NO_FUSE)
    yield
    _set_compile_mode(_ENABLED)
    autotune.unpatch()
    dispatcher.use(db.with_name("absent.db"))


@pytest.fixture
def joining(pristine):
    _set_compile_mode(_ENABLED)
