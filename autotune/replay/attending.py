"""Attention over the stand-ins' whole buffers, by a winner that reads the length on the device.

Without a winner it is the model's own call, with the array mask that the stand-in gave it.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from typing import Any

import mlx.core as mx

from autotune import stock
from autotune.dispatch.attention import bare_plan
from autotune.ops.attention import calls
from autotune.ops.attention.operands import Operands
from autotune.replay.refusal import Refusal
from autotune.replay.standins import Shared, StandIns

Attend = Callable[..., mx.array]

NO_WINNER = "its attention has no winner at this length, and a replay would be slower without one"


@dataclass(slots=True)
class Attending:
    """One run of a model on stand-ins.

    Attributes:
        needs_winner: Refuse the step unless its attention has a winner.
        plain_calls: Those that took one layer's buffers, with the mask that goes with them.
    """

    caches: StandIns
    needs_winner: bool
    plain_calls: int = 0

    @property
    def is_plain(self) -> bool:
        """Whether the model did nothing with its buffers that could depend on their capacity."""
        return self.plain_calls >= sum(len(group.layers) for group in self.caches.groups)

    def attend(self, call: Operands) -> mx.array | None:
        group = self._holder([*call.keys, *call.values])
        if group is None:
            if self.needs_winner and isinstance(call.mask, mx.array):
                raise Refusal(NO_WINNER)
            return None
        if call.window or not isinstance(call.mask, mx.array):
            raise Refusal("its attention does not use the mask of its cache")
        window = next((size for size, mask in group.masks.items() if mask is call.mask), None)
        if window is None:
            call = call._replace(bounds=group.bounds)
        else:
            call = call._replace(bounds=group.bounds, causal=True, window=window, mask=None)
            self.plain_calls += 1
        if plan := bare_plan(call):
            return plan(call)[0]
        if self.needs_winner:
            raise Refusal(NO_WINNER)
        return None

    def _holder(self, arrays: list[mx.array]) -> Shared | None:
        wanted = set(map(id, arrays))
        for group in self.caches.groups:
            if any(c.written and wanted <= set(map(id, c.buffers())) for c in group.layers):
                return group
        return None


_current: ContextVar[Attending | None] = ContextVar("attending", default=None)


@contextmanager
def attending(run: Attending) -> Iterator[None]:
    """The caller holds the tracing lock. Other threads' calls pass through the hooks unchanged."""
    from mlx_lm.models import base

    dense = mx.fast, "scaled_dot_product_attention"
    packed = base, "quantized_scaled_dot_product_attention"
    own = {place: getattr(*place) for place in (dense, packed)}
    hooks = {
        dense: _hook(own[dense], calls.operands_of, stock.attention),
        packed: _hook(own[packed], calls.quantized_operands_of, inspect.unwrap(own[packed])),
    }
    token = _current.set(run)
    for place, hook in hooks.items():
        setattr(*place, hook)
    try:
        yield
    finally:
        _current.reset(token)
        for place, hook in hooks.items():
            if getattr(*place) is hook:
                setattr(*place, own[place])


def _hook(own: Attend, read: Callable[..., Operands], plain: Attend) -> Attend:
    @wraps(own)
    def hook(*arguments: Any, **keywords: Any) -> mx.array:
        if (run := _current.get()) is None:
            return own(*arguments, **keywords)
        found = run.attend(read(*arguments, **keywords))
        return plain(*arguments, **keywords) if found is None else found

    return hook
