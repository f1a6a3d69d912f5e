"""What MLX is doing with the current call. It has no interface for that, so these are probes."""

import io
from functools import cache

import mlx.core as mx

from autotune import stock
from autotune.dispatch import thread_exit

MARKER = mx.array(0)
# As they were before any patching.
grad, vjp = mx.grad, mx.vjp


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
    return bool(_ran_inline(MARKER, *arrays))


def graph_text(array: mx.array) -> str:
    """The operations that are still to be run for this array, in the dot language."""
    text = io.StringIO()
    mx.export_to_dot(text, array)
    return text.getvalue()


def is_shapeless() -> bool:
    """Only a shapeless trace broadcasts two arrays whose shapes are equal."""
    return "Broadcast" in graph_text(mx.add(MARKER, MARKER))


@cache
def probes_work() -> bool:
    """Whether this MLX behaves as the probes assume. If not, no winner can be used safely."""
    seen: dict[str, bool] = {}

    def inner(marker: mx.array, x: mx.array) -> mx.array:
        seen["inline"] = not is_placeholder(marker)
        return x

    def outer(x: mx.array) -> mx.array:
        thread_exit.note()
        seen["shapeless"] = is_shapeless()
        return x

    try:
        x = mx.array(1.0)
        stock.compile(outer, shapeless=True)(x)
        grad(lambda x: stock.compile(inner)(MARKER, x))(x)
    except Exception:  # A later MLX may fail in any way.
        return False
    # With MLX_DISABLE_COMPILE there is no trace at all, and so no shapeless one.
    return seen.get("inline", False) and (seen.get("shapeless", False) or is_traced(x))
