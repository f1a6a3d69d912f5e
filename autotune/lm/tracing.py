"""Makes a model's step a pure function of arrays, and compiles it."""

import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import count
from typing import Any

import mlx.core as mx

from autotune import stock
from autotune.compiler import gc_pause
from autotune.dispatch import thread_exit
from autotune.dispatch.probes import is_placeholder, is_traced, scalar
from autotune.lm import capacity
from autotune.lm.attending import Attend, Attending, attending
from autotune.lm.caches import Layout
from autotune.lm.refusal import TRANSFORMED, Refusal, Unpaged, first_line
from autotune.lm.standins import StandIns
from autotune.lm.watch import Watch

Arrays = Callable[..., list[mx.array]]

# Tracing puts hooks in MLX for a moment.
lock = threading.RLock()
_serials = count()


@dataclass(slots=True)
class Step:
    """A model's own Python on stand-ins: `Caches.inputs` in, logits and `commit`'s arrays out.

    Attributes:
        forward: The `__call__` of the model's class.
        plain, lacks_winner: Those of the last run's `Attending`.
        may_count: Whether that run could have learnt its buffers' capacity.
    """

    model: weakref.ref[Any]
    forward: Callable[..., Any]
    watch: Watch
    layout: Layout
    needs_winner: bool = False
    plain: bool = False
    lacks_winner: bool = False
    may_count: bool = False

    def __call__(self, *arrays: mx.array) -> list[mx.array]:
        # Handles of its own, which the model may change in place.
        given = (array.__copy__() for array in arrays)
        tokens = next(given)
        with closing(StandIns(self.layout, tokens.shape[1], given)) as caches:
            run = Attending(caches, self.needs_winner)
            with capacity.noting_reads({group.capacity for group in caches.groups}) as reads:
                logits = self.logits(tokens, caches, run.attend)
            outputs = caches.outputs()
            if not run.fills_pages:
                raise Unpaged
            self.plain, self.lacks_winner = run.is_plain, run.lacks_winner
            self.may_count = bool(reads) or not self.plain
        return [logits, *outputs]

    def logits(self, tokens: mx.array, caches: StandIns, attend: Attend) -> mx.array:
        with self.watch.frozen(model := self.model()), attending(attend):
            logits = self.forward(model, tokens, cache=caches.entries)
        if not isinstance(logits, mx.array):
            raise Refusal("it returns more than its logits")
        return logits

    def whole(self, lowered: Arrays) -> Arrays:
        """`lowered`, which raises rather than give the placeholders of a page with no winner."""

        def checked(*arrays: mx.array) -> list[mx.array]:
            outputs = lowered(*arrays)
            if self.lacks_winner:
                raise Unpaged
            return outputs

        return checked


def compiled(function: Arrays) -> Arrays:
    """`function`, replayed. It raises a `Refusal` inside a transform, and if it will not trace.

    MLX traces it again for another thread or stream. For the arrays of an outer transform, MLX runs
    `body` inline and not on placeholders, so that check costs an ordinary step nothing.
    """

    def body(marker: mx.array, serial: int, *arrays: mx.array) -> list[mx.array]:
        thread_exit.note()
        if not is_placeholder(marker):
            raise Refusal(TRANSFORMED, lasting=False)
        with lock, gc_pause.paused():
            return function(*arrays)

    # Each thread caches traces by the function's address, which a later function may reuse.
    replay, serial = stock.compile(body), next(_serials)

    def call(*arrays: mx.array) -> list[mx.array]:
        try:
            return replay(scalar(), serial, *arrays)
        except Refusal:
            raise
        except Exception as error:  # A model's code may raise anything at a stand-in.
            raise untraceable(error) from None

    return call


def untraceable(error: Exception) -> Refusal:
    if "eval" in str(error) and "transformations" in str(error):
        return Refusal("its code needs the value of an array, such as its cache's offset")
    return Refusal(f"it could not be traced ({first_line(error)})")


def require_untransformed(arrays: Sequence[mx.array]) -> None:
    if is_traced(*arrays):
        raise Refusal(TRANSFORMED, lasting=False)
