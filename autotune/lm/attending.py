"""Attention over the stand-ins' whole buffers, by a winner that reads the length on the device.

With a page it is a fusion that appends, which `fusion.append` finds. Without either, it is
the model's own call, with the array mask that the stand-in gave it.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

import mlx.core as mx

from autotune import stock
from autotune.compiler import graph
from autotune.compiler.intercept import APPEND, PAGE, announce
from autotune.dispatch.attention import bare_plan
from autotune.lm.refusal import Refusal, Unpaged
from autotune.lm.standins import StandIn, StandIns, window_within
from autotune.ops.append import operands as append
from autotune.ops.attention import calls
from autotune.ops.attention.operands import Operands

# It answers a model's call of attention, or gives None to leave it to MLX.
Attend = Callable[[Operands], mx.array | None]
_Function = Callable[..., mx.array]

NO_WINNER = "its attention has no winner at this length, and a replay would be slower without one"


@dataclass(slots=True)
class Attending:
    """One run of a model on stand-ins.

    Attributes:
        needs_winner: Refuse the step unless its attention has a winner.
        calls: The count of its calls of attention.
        plain: For each call that took one layer's buffers with their own mask, that layer.
        appended: The layers whose rows a winner has added to their page.
        lacks_winner: Whether a call over a page was given a placeholder, for want of a winner.
    """

    caches: StandIns
    needs_winner: bool
    calls: int = 0
    plain: list[int] = field(default_factory=list)
    appended: set[int] = field(default_factory=set)
    lacks_winner: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether every layer was attended to under its own mask, and nothing else was."""
        return len(self.plain) == self.calls and len(set(self.plain)) == len(self.caches.layers)

    @property
    def fills_pages(self) -> bool:
        layers = sum(len(group.layers) for group in self.caches.groups if group.paged)
        return len(self.appended) == layers

    def attend(self, call: Operands) -> mx.array | None:
        self.calls += 1
        layer = self._holder([*call.keys, *call.values])
        if layer is None:
            if any(group.paged for group in self.caches.groups):
                raise Unpaged
            if self.needs_winner and isinstance(call.mask, mx.array):
                raise Refusal(NO_WINNER)
            return None
        if call.window or not isinstance(call.mask, mx.array):
            raise Refusal("its attention does not use the mask of its cache")
        group = layer.shared
        window = next((size for size, mask in group.masks.items() if mask is call.mask), None)
        if group.paged:
            if (
                window is None
                or call.keys[0] is not layer.keys
                or call.values[0] is not layer.values
            ):
                raise Unpaged
            self.plain.append(id(layer))
            return self._append(call._replace(window=window), layer)
        if window is None:
            call = call._replace(bounds=group.bounds)
        else:
            window = window_within(window, group.capacity)
            call = call._replace(bounds=group.bounds, causal=True, window=window, mask=None)
            self.plain.append(id(layer))
        if plan := bare_plan(call):
            return plan(call)[0]
        if self.needs_winner:
            raise Refusal(NO_WINNER)
        return None

    def _append(self, call: Operands, layer: StandIn) -> mx.array:
        """Two calls for fusion to answer. Their own results are placeholders."""
        (batch, heads, rows, _), size = call.queries.shape, layer.values.shape[3]

        def attended() -> mx.array:
            return mx.depends(
                mx.zeros((batch, rows, heads * size), call.queries.dtype), call.queries
            )

        def page() -> mx.array:
            self.lacks_winner = not graph.reading.get()
            return mx.depends(layer.page, output)

        arrays = call.queries, *layer.added, layer.keys, layer.values, layer.page
        bounds, how = layer.shared.page_bounds, {"scale": call.scale, "window": call.window}
        given = append.Operands(*arrays, bounds, call.sinks)._asdict() | how
        output = announce(APPEND, attended, given)
        layer.new_page = announce(PAGE, page, {"output": output})
        self.appended.add(id(layer))
        return output.reshape(batch, rows, heads, size).transpose(0, 2, 1, 3)

    def _holder(self, arrays: list[mx.array]) -> StandIn | None:
        wanted = set(map(id, arrays))
        # Most likely it is the layer that was written last.
        layers = reversed(self.caches.layers)
        return next((c for c in layers if c.written and wanted <= set(map(id, c.buffers()))), None)


_current: ContextVar[Attend | None] = ContextVar("attending", default=None)


@contextmanager
def attending(attend: Attend) -> Iterator[None]:
    """The caller holds the tracing lock. Other threads' calls pass through the hooks unchanged."""
    from mlx_lm.models import base

    dense = mx.fast, "scaled_dot_product_attention"
    packed = base, "quantized_scaled_dot_product_attention"
    own = {place: getattr(*place) for place in (dense, packed)}
    hooks = {
        dense: _hook(own[dense], calls.operands_of, stock.attention),
        packed: _hook(own[packed], calls.quantized_operands_of, inspect.unwrap(own[packed])),
    }
    token = _current.set(attend)
    for place, hook in hooks.items():
        setattr(*place, hook)
    try:
        yield
    finally:
        _current.reset(token)
        for place, hook in hooks.items():
            if getattr(*place) is hook:
                setattr(*place, own[place])


def _hook(own: _Function, read: Callable[..., Operands], plain: _Function) -> _Function:
    @wraps(own)
    def hook(*arguments: Any, **keywords: Any) -> mx.array:
        if (attend := _current.get()) is None:
            return own(*arguments, **keywords)
        found = attend(read(*arguments, **keywords))
        return plain(*arguments, **keywords) if found is None else found

    return hook
