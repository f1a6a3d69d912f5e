"""Compiles CUDA kernels and loads the driver on other threads, so that a step need not wait."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import cache
from importlib import import_module
from operator import call
from pathlib import Path
from typing import Any, TypeVar

from autotune.backends import nvrtc
from autotune.errors import Fallback

T = TypeVar("T")

COMPILING = "its kernels were still being compiled"
_THREADS = 4

_started: dict[Path, Future[bytes]] = {}
_deferred = ContextVar("deferred", default=False)


class Compiling(Fallback):
    """A kernel that is needed is not ready yet."""

    def __init__(self) -> None:
        super().__init__(COMPILING, lasting=False)


def without_waiting(work: Callable[[], T]) -> T:
    """Run `work`, in which a plan raises `Compiling` where it would have compiled a kernel."""

    return _with(_defer, work)


def waiting(work: Callable[[], T]) -> T:
    """Run `work`, which compiles what it needs itself, as suits a kernel of a few lines."""
    return _with(None, work)


def _with(defer: Any, work: Callable[[], T]) -> T:
    context = copy_context()
    context.run(nvrtc.deferring.set, defer)
    return context.run(work)


def compile_all(works: Sequence[Callable[[], bytes]]) -> None:
    """Compile several kernels at once. Within `without_waiting`, only start to."""
    if not nvrtc.deferring.get():
        list(_pool().map(call, works))
        return
    for work in works:
        with suppress(Compiling):
            work()
    require_every_plan()


@cache
def load_driver() -> None:
    """Start to import the bindings that a CUDA graph needs. They take a fifth of a first step."""
    _pool().submit(import_module, "cuda.bindings.driver")


def is_busy() -> bool:
    return not all(each.done() for each in list(_started.values()))


def require_every_plan() -> None:
    """Raise `Compiling` if this call of `without_waiting` has left out a plan."""
    if _deferred.get():
        raise Compiling


def _defer(path: Path, compile_it: Callable[[], bytes]) -> None:
    # If that has ended and left no file, the caller compiles it, and meets any error itself.
    if path not in _started:
        _started[path] = _pool().submit(compile_it)
    elif _started[path].done():
        return
    _deferred.set(True)
    raise Compiling


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_THREADS, "autotune-nvrtc")
