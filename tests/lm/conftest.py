from dataclasses import replace

import pytest

import autotune
from autotune import backends
from autotune.dispatch import dispatcher
from autotune.families import registry
from autotune.lm import cache_passes, caches, loans
from autotune.ops.append.operation import stock_call
from autotune.ops.append.problem import Append
from tests.compiler import steps
from tests.compiler.joining import ENABLED, NO_FUSE, set_compile_mode


@pytest.fixture(autouse=True)
def pristine(db, monkeypatch):
    """MLX traces and replays as ever, but joins no elementwise operations.

    On the CPU it runs a C++ compiler for each such chain, which takes seconds. Tests that start a
    process, and those that ask for `joining`, go through that too.
    """
    dispatcher.use(db)
    # The choice of a strategy is then the same on every machine.
    monkeypatch.setattr(caches, "on_gpu", lambda: False)
    set_compile_mode(NO_FUSE)
    yield
    set_compile_mode(ENABLED)
    autotune.unpatch()
    dispatcher.use(db.with_name("absent.db"))


@pytest.fixture
def joining(pristine):
    set_compile_mode(ENABLED)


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
    for module in (loans, cache_passes):
        monkeypatch.setattr(module, "PAGE_ROWS", 16)
    return asked


@pytest.fixture(params=["in place", "paged"])
def either_write(request):
    if request.param == "paged":
        request.getfixturevalue("paged")
