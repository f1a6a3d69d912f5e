"""Fuses the feed-forward blocks of a long prompt, whose layers otherwise run their own code.

A block is a part of a layer that takes only arrays, such as an MLP or a mixture of experts. One
capture serves all blocks with the same classes, settings and shapes of weights, so it is cheap.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from functools import partial, wraps
from inspect import unwrap
from typing import Any, TypeVar

import mlx.core as mx

from autotune.compiler import check, executor
from autotune.compiler.graph import LAUNCH
from autotune.compiler.passes import fusing, layouts
from autotune.compiler.passes.fusing import Fused
from autotune.dispatch import probes
from autotune.errors import Fallback
from autotune.lm import digests
from autotune.lm.guards import Guards
from autotune.lm.reads import Reads
from autotune.lm.shadow import Shadow
from autotune.lm.step import Call, Step, capture_step
from autotune.patching.patcher import Function, patcher

T = TypeVar("T")

# Fusing saves a pass over a block's widest array, which repays a capture only if that is large.
LEAST_ROWS = 1025
# A graph serves one size. The chunks of a long prompt share theirs, and its tail does not.
_RECENT = 8
_MOST_CAPTURES = 64


@dataclass(frozen=True, slots=True)
class _Program:
    """A block's graph for one form of its arguments.

    Attributes:
        hollow: A copy of the block whose weights take no memory.
        guards: Check the code and globals that it ran. Each real block is compared by its outline.
        run: Takes a call's arrays and the block's. It is None unless a fusion has a winner.
        lacking: If `run` is None, the fusions with no winner, which a recording must list.
    """

    hollow: Any
    guards: Guards
    run: Callable[[Sequence[mx.array], Sequence[mx.array]], Any] | None = None
    lacking: Fused | None = None


class Blocks:
    """The captures of one model's blocks. They hold none of its weights."""

    def __init__(self) -> None:
        self._sizes: deque[tuple[int, ...]] = deque(maxlen=_RECENT)
        self._programs: dict[object, _Program] = {}
        self._captures = 0
        self._lock = threading.RLock()

    def fusing(self, model: Any, size: tuple[int, ...], work: Callable[[], T]) -> T:
        """Run a prompt of these sequences and tokens. Its blocks are fused if that size recurs."""
        if size[0] * size[1] < LEAST_ROWS:
            return work()
        recurs = size in self._sizes
        self._sizes.append(size)
        if not recurs:
            return work()
        context = copy_context()
        context.run(_blocks.set, self)
        hooks = {(kind, "__call__"): _hook for kind in _kinds(model)}
        return patcher.call(partial(context.run, work), blocks=hooks)

    def call(self, own: Function, block: Any, arrays: tuple[mx.array, ...]) -> Any:
        """Give the result of `own(block, *arrays)`."""
        shadow, call = Shadow(block), Call(partial(_without_cache, own), arrays, {}, None, (1, 1))
        weights = [slot.array for slot in shadow.slots]
        if not probes.is_traced(*arrays, *weights) and (ready := self._find(own, call, shadow)):
            if ready.run:
                with suppress(Fallback):
                    return ready.run(arrays, weights)
            elif ready.lacking:
                ready.lacking.count()
        return own(block, *arrays)

    def _find(self, own: Function, call: Call, shadow: Shadow) -> _Program | None:
        # A block's class may pass the call on to its base class, which is another function.
        key = unwrap(own), shadow.outline(), call.form(), mx.default_device().type
        with self._lock:
            if (found := self._programs.get(key)) and found.guards.hold():
                return found
            if self._captures == _MOST_CAPTURES:
                return None
            self._captures += 1
            self._programs[key] = found = _captured(call, shadow)
            return found


_blocks: ContextVar[Blocks | None] = ContextVar("blocks", default=None)


def _kinds(model: Any) -> set[type]:
    """Find the classes of the layers' parts that have parts of their own."""
    from mlx.nn import Module

    def parts(module: Any) -> list[Any]:
        held = module.values() if isinstance(module, Module) else ()
        return [each for each in held if isinstance(each, Module)]

    found = (part for layer in getattr(model, "layers", ()) for part in parts(layer))
    return {type(part) for part in found if callable(part) and parts(part)}


def _hook(own: Function) -> Function:
    @wraps(own)
    def hook(block: Any, *arguments: Any, **keywords: Any) -> Any:
        blocks = None if keywords or probes.capturing.get() else _blocks.get()
        if blocks and {*map(type, arguments)} == {mx.array}:
            return blocks.call(own, block, arguments)
        return own(block, *arguments, **keywords)

    return hook


def _without_cache(own: Function, block: Any, *arrays: mx.array, cache: None) -> Any:
    return own(block, *arrays)


def _captured(call: Call, real: Shadow) -> _Program:
    hollow = real.copy([mx.zeros(slot.array.shape, slot.array.dtype) for slot in real.slots])
    shadow, reads = Shadow(hollow), Reads()
    try:
        step = capture_step(call, shadow, reads, None)
        guards = Guards(hollow, shadow, reads, ())
        if guards.unguarded or step.stored or shadow.outline() != real.outline():
            return _Program(hollow, guards)
        order = {id(slot): at for at, slot in enumerate(shadow.slots)}
        places = [order[id(slot)] for slot in step.slots]
        fused = _fused(step, call.arrays(), [real.slots[at].array for at in places])
    except Exception:  # A rule may meet a graph that it was not written for.
        return _Program(hollow, Guards(hollow, shadow, reads, ()))
    if not _fuses(fused):
        return _Program(hollow, guards, lacking=fused.lacking())
    compiled = executor.compiled(fused.graph)

    def run(arrays: Sequence[mx.array], weights: Sequence[mx.array]) -> Any:
        outputs = compiled(*arrays, *(weights[at] for at in places))
        fused.count()
        return step.returned(iter(outputs))

    return _Program(hollow, guards, run)


def _fused(step: Step, given: list[mx.array], weights: list[mx.array]) -> Fused:
    """Put in the winners. Nothing is evaluated unless one of them is a fusion."""
    graph, rules = layouts.mark(step.graph, [*given, *weights]), fusing.general_rules()
    if not _fuses(fused := fusing.fuse(graph, rules)):
        return fused
    record = check.Record(digests.of_step(graph, weights))
    return check.fuse(graph, rules, lambda: [*given, *weights], record)


def _fuses(fused: Fused) -> bool:
    return any(len(node.arguments.fusion.replaces) > 1 for node in fused.graph.of_kind(LAUNCH))
