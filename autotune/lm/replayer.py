"""One model's traces: making, checking, bounding and running them."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from operator import is_
from typing import Any, NamedTuple

import mlx.core as mx

from autotune import compiler as fusion
from autotune.compiler import gc_pause
from autotune.compiler.rebuilding import Section
from autotune.dispatch import dispatcher
from autotune.lm import capacity, check, pacing, provenance, tracing
from autotune.lm.adapters import Move, adapters
from autotune.lm.caches import DISAGREE, Caches, containers, on_gpu
from autotune.lm.refusal import Refusal, Unpaged, first_line
from autotune.lm.watch import CHANGES_ITSELF, Watch
from autotune.ops.append.problem import Append
from autotune.patching import hooks
from autotune.results import Strategy

MOST_TRACES = 32
# A trace costs some ten steps. After the first few, one is earned by this many steps.
_FREE_TRACES, _STEPS_PER_TRACE, _STEPS_PER_WATCH = 24, 64, 8
# One step may differ by chance, as when rounding routes a token to another expert.
_CHECKS = 3


@dataclass(slots=True)
class Allowance:
    """Keeps tracing a small share of the time, however often shapes or weights change."""

    steps: int = _FREE_TRACES * _STEPS_PER_TRACE

    def earn(self) -> None:
        self.steps = min(self.steps + 1, _FREE_TRACES * _STEPS_PER_TRACE)

    def spend(self, steps: int) -> None:
        if self.steps < steps:
            raise Refusal("its shapes or weights change too often for tracing to pay")
        self.steps -= steps


class Terms(NamedTuple):
    """On which one step is replayed.

    Attributes:
        way: How the model's own code is run for a check.
        longest_masked: A trace with more slots is refused unless its attention has a winner.
    """

    way: Strategy
    may_trace: bool
    longest_masked: float


def own_step(
    way: Strategy, forward: Callable[..., Any], model: Any, tokens: mx.array, cache: Sequence[Any]
) -> Any:
    if way is Strategy.TUNED:
        return forward(model, tokens, cache=cache)
    with hooks.suspended():
        return forward(model, tokens, cache=cache)


@dataclass(slots=True)
class _Shape:
    """What the traces of one size of step share, whatever the capacity of their buffers.

    Attributes:
        checked: Whether a trace passed its check, and the others need none.
        may_count: Whether each trace must be shown not to depend on its buffers' capacity.
        positions: A batch's offsets and paddings, as the last replay left them.
    """

    granule: int
    memo: dict[str, Any] = field(default_factory=dict)
    checked: bool = False
    may_count: bool = False
    failures: int = 0
    refusal: str | None = None
    positions: list[mx.array] = field(default_factory=list)


@dataclass(slots=True)
class _Trace:
    """One step, at one capacity of its buffers.

    Attributes:
        sections: `run` in another form, which is made from `rebuilt` when it is first wanted.
        unpoisoned: The groups that had no spare slot in any check, which might hide a look at one.
    """

    step: tracing.Step
    run: tracing.Arrays | None = None
    rebuilt: Section | None = None
    sections: tracing.Arrays | None = None
    checked: bool = False
    unpoisoned: set[int] = field(default_factory=set)
    refusal: str | None = None


class Replayer:
    """Valid while `watch` holds. It does not keep the model alive."""

    @gc_pause.paused()
    def __init__(self, model: Any, forward: Callable[..., Any], allowance: Allowance) -> None:
        allowance.spend(_STEPS_PER_WATCH)
        self.watch = Watch(model, [*adapters(), *containers()])
        self._forward, self._allowance = forward, allowance
        self._shapes: dict[object, _Shape] = {}
        # Least recently used first.
        self.traces: dict[object, _Trace] = {}
        self._refusal: str | None = None
        winners = dispatcher.current_table().candidates()
        self._appends = any(problem.operation == Append.operation for problem in winners)
        tracing.require_untransformed(self.watch.arrays)
        try:
            provenance.inspect([model, *self.watch.modules], self.watch.spaces)
        except Refusal as refusal:
            self._refusal = refusal.reason

    def step(
        self,
        model: Any,
        tokens: mx.array,
        cache: Sequence[Any],
        terms: Terms,
    ) -> tuple[mx.array, str | None]:
        """The logits, and why they are the model's own if a check has just failed.

        A `Refusal` leaves the caches as they were.
        """
        if self._refusal:
            raise Refusal(self._refusal)
        caches = Caches(cache, self._appends)
        if caches.paged:
            with suppress(Unpaged):
                return self._step(model, tokens, cache, caches, terms)
            caches = Caches(cache)
        return self._step(model, tokens, cache, caches, terms)

    def _step(
        self,
        model: Any,
        tokens: mx.array,
        cache: Sequence[Any],
        caches: Caches,
        terms: Terms,
    ) -> tuple[mx.array, str | None]:
        size, paged = (tokens.shape, tokens.dtype, caches.layout, on_gpu()), caches.paged
        if (shape := self._shapes.get(size)) is None:
            shape = _keep(self._shapes, size, _Shape(caches.granule(self.watch.weight_bytes)))
        if shape.refusal:
            raise Unpaged if paged else Refusal(shape.refusal)
        moves = caches.moves(tokens.shape[1], shape.granule)
        capacities = [move.capacity for move in moves]
        needs_winner = max(capacities, default=0) > terms.longest_masked
        trace = self.traces.pop(key := (size, needs_winner, *capacities), None)
        if trace is None:
            if not terms.may_trace:
                raise Refusal("it was the first step of its size", lasting=False)
            self._allowance.spend(_STEPS_PER_TRACE)
            step = tracing.Step(weakref.ref(model), self._forward, self.watch, caches.layout)
            step.needs_winner = needs_winner
            trace = _Trace(step, checked=shape.checked)
            trace.unpoisoned = set() if shape.checked else set(range(len(moves)))
        _keep(self.traces, key, trace)
        if trace.refusal:
            raise Unpaged if paged else Refusal(trace.refusal)
        if trace.unpoisoned and not trace.unpoisoned <= _full(moves):
            trace.checked = False
        if _positions(caches) and not _same(_positions(caches), shape.positions):
            _require_agreement(caches)
        try:
            inputs = caches.inputs(tokens, moves, 0 if trace.checked else check.POISON)
            early = pacing.starts_early(tokens.shape[1])
            sections = _sections(trace, caches) if early else None
            if sections:
                pacing.wait_for_flush(caches, self.watch.weight_bytes)
            run = sections or trace.run
            outputs = run(*inputs) if run else self._trace(trace, shape, inputs)
            copied = 0 if trace.checked else sum(array.nbytes for array in inputs)
            del inputs
            if not trace.checked:
                found = self._evaluated(caches, moves, tokens, outputs, copied)
        except Refusal as refusal:
            trace.refusal = refusal.reason if refusal.lasting else None
            raise Unpaged if paged and refusal.lasting else refusal from None
        if not trace.checked:
            with self.watch.settling(model):
                wanted = own_step(terms.way, self._forward, model, tokens, cache)
            if not self.watch.holds(model):
                return wanted, CHANGES_ITSELF
            return _judge(trace, shape, caches, moves, found, wanted)
        arrays = iter(outputs)
        logits = next(arrays)
        caches.commit(moves, tokens.shape[1], arrays)
        if not sections:
            pacing.after_commit(caches, early, self.watch.weight_bytes)
        shape.positions = _positions(caches)
        return logits, None

    def _evaluated(
        self,
        caches: Caches,
        moves: list[Move],
        tokens: mx.array,
        outputs: list[mx.array],
        copied: int,
    ) -> list[mx.array]:
        logits = outputs.pop(0)
        rows = check.written(caches, moves, tokens.shape[1], outputs)
        try:
            check.evaluate([*rows, logits], copied, self.watch.weight_bytes)
        except (RuntimeError, ValueError) as error:
            raise Refusal(f"its replay failed ({first_line(error)})") from None
        return [logits, *rows]

    def _trace(self, trace: _Trace, shape: _Shape, inputs: list[mx.array]) -> list[mx.array]:
        tracing.require_untransformed(inputs)
        with tracing.lock:
            try:
                # A weight that is still lazy would be computed again in every replay.
                mx.eval(self.watch.arrays)
                run = tracing.compiled(
                    trace.step.whole(fusion.lowered(trace.step, inputs, shape.memo))
                )
            except Refusal:
                raise
            except Exception as error:  # A model's code may raise anything at a stand-in.
                raise tracing.untraceable(error) from None
            outputs = run(*inputs)
            shape.may_count |= (step := trace.step).may_count
            if shape.may_count:
                with gc_pause.paused():
                    capacity.require_independent(step.logits, step.layout, inputs, shape.memo)
        trace.run, trace.rebuilt = run, shape.memo.pop(fusion.REBUILT, None)
        return outputs


def _sections(trace: _Trace, caches: Caches) -> tracing.Arrays | None:
    if not (trace.checked and trace.rebuilt):
        return None
    trace.sections = trace.sections or pacing.in_sections(trace.rebuilt, caches)
    return trace.sections


def _full(moves: list[Move]) -> set[int]:
    return {index for index, move in enumerate(moves) if move.length == move.capacity}


def _keep(kept: dict[object, Any], key: object, value: Any) -> Any:
    kept[key] = value
    if len(kept) > MOST_TRACES:
        del kept[next(iter(kept))]
    return value


def _positions(caches: Caches) -> list[mx.array]:
    return [a for group in caches.groups if group.adapter.batched for a in group.positions()]


def _same(these: list[mx.array], those: list[mx.array]) -> bool:
    return len(these) == len(those) and all(map(is_, these, those))


def _require_agreement(caches: Caches) -> None:
    """A replay reads one layer's offsets for all. This waits for the device, once for a batch."""
    tracing.require_untransformed(positions := _positions(caches))
    mx.eval(positions)
    for group in caches.groups:
        if group.adapter.batched:
            values = [array.tolist() for array in group.positions()]
            if values != values[:2] * len(group.caches):
                raise Refusal(DISAGREE)


def _judge(
    trace: _Trace,
    shape: _Shape,
    caches: Caches,
    moves: list[Move],
    found: list[mx.array],
    logits: mx.array,
) -> tuple[mx.array, str | None]:
    """The model's own code has taken the step, so the caches are right whatever is found."""
    difference: str | None = "in its offsets"
    if check.counters_agree(caches, moves):
        difference = check.difference(found, [logits, *check.held(caches, moves, logits.shape[1])])
    if difference is None:
        trace.checked, shape.checked, shape.failures = True, trace.step.plain, 0
        trace.unpoisoned &= set() if shape.checked else _full(moves)
        return found[0], None
    reason = f"its replay differed from its own code {difference}"
    shape.failures += 1
    shape.refusal = reason if shape.failures >= _CHECKS else None
    return logits, reason
