"""Finds out how MLX is tracing the current call, for which it has no interface."""

import io
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, TypeVar

import mlx.core as mx

from autotune import stock
from autotune.dispatch import thread_exit

T = TypeVar("T")

# As it was before any patching.
grad = mx.grad
# Whether the compiler is capturing this call. It wants MLX's own operations, and adds the winners.
capturing = ContextVar("capturing", default=False)


@cache
def scalar() -> mx.array:
    """An evaluated scalar. The first array starts the device, and with it fixes MLX's settings."""
    return mx.array(0)


def is_placeholder(marker: mx.array) -> bool:
    """Whether `mx.compile` has put a placeholder in the place of this evaluated scalar."""
    try:
        marker.item()
    except (ValueError, RuntimeError):
        return True
    return False


def _inline(marker: mx.array, *arrays: mx.array) -> tuple[mx.array, ...]:
    thread_exit.note()
    return () if is_placeholder(marker) else (marker,)


# A compiled function is run inline if any argument belongs to an outer transform.
_ran_inline = stock.compile(_inline, shapeless=True)


def is_traced(*arrays: mx.array) -> bool:
    """Whether a compile, grad or vmap may be watching any of these arrays."""
    return bool(_ran_inline(scalar(), *arrays))


def is_evaluated(array: mx.array) -> bool:
    try:
        mx.get_array_buffer_size(array)
    except ValueError:
        return False
    return True


def graph_text(array: mx.array) -> str:
    """The operations that are still to be run for this array, in the dot language."""
    text = io.StringIO()
    mx.export_to_dot(text, array)
    return text.getvalue()


def is_shapeless() -> bool:
    """Only a shapeless trace broadcasts two arrays whose shapes are equal."""
    return "Broadcast" in graph_text(mx.add(scalar(), scalar()))


def untraced(work: Callable[[], T]) -> T:
    """The result of `work`, done on a new thread if this one is in a shapeless trace.

    Such a trace changes the graph of every operation within it, in nested traces too.
    """
    return on_a_new_thread(work) if is_shapeless() else work()


def on_a_new_thread(work: Callable[[], T]) -> T:
    done: Future[T] = Future()

    def run() -> None:
        try:
            done.set_result(work())
        except BaseException as error:
            done.set_exception(error)

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    return done.result()


@cache
def probes_work() -> bool:
    """Whether this MLX behaves as the probes assume. If not, no winner can be used safely."""
    try:
        # Any trace of the caller's would hide the kind of those that are made here.
        return on_a_new_thread(_try_probes)
    except Exception:  # A later MLX may fail in any way.
        return False


def _try_probes() -> bool:
    def seen(shapeless: bool = False, outer: Callable[..., Any] = lambda f: f) -> tuple[bool, ...]:
        found: list[bool] = []

        def body(marker: mx.array, x: mx.array) -> mx.array:
            thread_exit.note()
            found.extend((is_placeholder(marker), is_shapeless()))
            return x

        outer(partial(stock.compile(body, shapeless=shapeless), scalar()))(mx.array(1.0))
        return tuple(found)

    inline, traced, shapeless = seen(outer=grad), seen(), seen(shapeless=True)
    # With compiling disabled, everything runs inline.
    kinds = ((True, False), (True, True)), (inline, inline)
    return inline == (False, False) and (traced, shapeless) in kinds
