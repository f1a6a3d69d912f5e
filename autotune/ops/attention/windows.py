"""Remembers which array masks are causal or sliding windows, from mlx-lm's calls that made them."""

import inspect
import io
import linecache
import weakref
import zlib
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

import mlx.core as mx

from autotune.ops.attention.problem import MOST_KEYS, MOST_ROWS


class Window(NamedTuple):
    """A causal mask: no row sees a key after its own.

    Attributes:
        size: A row sees only keys fewer than this many positions back; 0 for no limit.
        padded: Whether the mask also hides padding.
    """

    size: int
    padded: bool


def _of_a_causal_mask(given: dict[str, Any]) -> Window:
    padded = given.get("left_padding") is not None or given.get("right_padding") is not None
    size = given.get("window_size")
    return Window(MOST_KEYS if size is None else size, padded)


def _of_a_rotating_batch(given: dict[str, Any]) -> Window:
    return Window(given.get("window_size") or given["self"].max_size, True)


# Where mlx-lm 0.32.2 keeps its makers of masks: each one's module, its class, and its name.
PLACES = (
    ("mlx_lm.models.base", "", "create_causal_mask"),
    ("mlx_lm.models.cache", "", "create_causal_mask"),
    ("mlx_lm.models.cache", "BatchRotatingKVCache", "make_mask"),
)
# By the checksum of a maker's source. Any other code may mean something else by its arguments.
_READERS = {0x7CF127A4: _of_a_causal_mask, 0xBD387F79: _of_a_rotating_batch}
# By each living mask's `id`: its window, and a second handle on the array that it was made with.
_made: dict[int, tuple[Window, mx.array]] = {}


def noting(own: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a maker of masks so that the windows of prompts' masks are known to `of`."""
    try:
        # `inspect.getsource` would first resolve the path of every module that is loaded.
        code = own.__code__
        lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]
        read = _READERS[zlib.crc32("".join(inspect.getblock(lines)).encode())]
    except (AttributeError, KeyError):
        return own
    bind = inspect.signature(own).bind

    @wraps(own)
    def hook(*arguments: Any, **keywords: Any) -> Any:
        mask = own(*arguments, **keywords)
        if mask.shape[-2] > MOST_ROWS:
            window = read(bind(*arguments, **keywords).arguments)
            if type(window.size) is int and window.size > 0:
                if window.size >= mask.shape[-1]:
                    window = window._replace(size=0)
                _made[id(mask)] = window, mask.__copy__()
                weakref.finalize(mask, _made.pop, id(mask))
        return mask

    return hook


def of(mask: mx.array, rows: int, keys: int) -> Window | None:
    """Give the window of a mask for these scores, if that is certain. Nothing is evaluated."""
    if (noted := _made.get(id(mask))) is None or mask.shape[-2:] != (rows, keys):
        return None
    # Changing a mask in place gives its handle another array. Only in a drawn graph does MLX show
    # whether two handles hold one array, which then gets just one of the two names.
    mx.export_to_dot(drawn := io.StringIO(), given=mask, kept=noted[1])
    text = drawn.getvalue()
    return noted[0] if ('"given"' in text) != ('"kept"' in text) else None
