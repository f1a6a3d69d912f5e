import ctypes
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import pytest

import autotune
from autotune import backends
from autotune.dispatch import dispatcher
from autotune.families import registry
from autotune.lm import caches, groups
from autotune.ops.append.operation import stock_call
from autotune.ops.append.problem import Append
from tests.compiler import steps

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


@pytest.fixture
def paged(pristine, db, monkeypatch):
    """Every step that can append to a page does, by stock's own arithmetic. Pages are short."""
    family = replace(steps.STOCK_LIKE[0], name="as_stock_append", operation="append")
    monkeypatch.setitem(registry.for_backend(backends.current().name), family.name, family)
    steps.force(db, [Append(1, 1, 8, 8)])
    plan, asked = dispatcher.plan, []

    def appending(problem):
        found = plan(problem)
        if not isinstance(problem, Append):
            return found
        asked.append(problem)
        return stock_call(problem)

    monkeypatch.setattr(dispatcher, "plan", appending)
    monkeypatch.setattr(groups, "PAGE_ROWS", 16)
    return asked


@pytest.fixture(params=["in place", "paged"])
def either_write(request):
    if request.param == "paged":
        request.getfixturevalue("paged")
