"""Keeps one model's captured steps, and replays one whenever its guards hold."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import mlx.core as mx

from autotune.compiler import check, executor, gc_pause
from autotune.compiler.graph import Graph
from autotune.compiler.passes import layouts
from autotune.dispatch import dispatcher, probes
from autotune.errors import Fallback
from autotune.lm import program, rehearsal
from autotune.lm.adapters import Move
from autotune.lm.caches import Caches
from autotune.lm.guards import Guards
from autotune.lm.program import Program
from autotune.lm.reads import Reads
from autotune.lm.shadow import CHANGES_ITSELF, Shadow
from autotune.lm.step import Call, Step, capture_either_way

FIRST = "it was the first step of its size"
CHANGED = "the model had just changed"
NO_ATTENTION = "its attention has no winner at this length, and a replay would be slower without"
# A server has some 32 sizes of batch, each at a few capacities. A program holds no cache.
MOST_PROGRAMS = 256
# A capture costs some ten steps. After the first few, one is earned by this many steps.
_FREE_CAPTURES, _STEPS_PER_CAPTURE = 24, 64
# A second copy of the cache may take this share of the memory that the weights do.
_COPIED_SHARE = 0.04
# A cache may have these of its own, since they change only its spare room.
_HARMLESS = frozenset({"step"})


@dataclass(slots=True)
class Budget:
    """Keeps capturing a small share of the time, however often shapes or settings change.

    Attributes:
        batches: The hash of each form of batch that has been captured. A server meets a few dozen
            in its first minute and keeps coming back to them, so the first capture of each is free.
    """

    steps: int = _FREE_CAPTURES * _STEPS_PER_CAPTURE
    batches: set[int] = field(default_factory=set)

    def earn(self) -> None:
        self.steps = min(self.steps + 1, _FREE_CAPTURES * _STEPS_PER_CAPTURE)

    def spend(self, call: Call, form: object) -> None:
        if call.is_batch and hash(form) not in self.batches and len(self.batches) < MOST_PROGRAMS:
            self.batches.add(hash(form))
            return
        if self.steps < _STEPS_PER_CAPTURE:
            raise Fallback("its shapes or settings change too often for a capture to pay")
        self.steps -= _STEPS_PER_CAPTURE


class Limits(NamedTuple):
    """Limits that apply when replaying one step.

    Attributes:
        may_capture: Whether a step of a new size is worth a capture.
        longest_masked: A longer buffer is replayed only if its attention has a winner.
    """

    may_capture: bool
    longest_masked: float


@dataclass(eq=False)
class _Capture:
    """A step with its guards, or the reason why there is none while those hold.

    Attributes:
        resizable: Whether its graph serves buffers of any capacity.
    """

    guards: Guards
    step: Step | Fallback
    graph: Graph | None = None
    resizable: bool = False
    record: check.Record = field(default_factory=check.Record)

    @cached_property
    def outline(self) -> int | None:
        """A hash of the graph's operations, dtypes and edges, which leaves out its shapes."""
        if self.graph is None:
            return None
        nodes = [*self.graph.inputs, *self.graph.nodes]
        places = {node: index for index, node in enumerate(nodes)}
        return hash(tuple((n.kind, str(n.dtype), *map(places.get, n.inputs)) for n in nodes))


class Replayer:
    """The captures of one model, which it does not keep alive."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._weight_bytes = 0
        # By the form of a call: the slots by which its buffers grow, and its latest capture.
        self._growths: dict[object, int] = {}
        self._latest: dict[object, _Capture] = {}
        # By form and capacities, least recently used first.
        self.programs: dict[object, tuple[_Capture, Program | Fallback]] = {}

    def holds(self) -> bool:
        """Check every capture's guards, which also lets go of weights that have been replaced."""
        captures = {*self._latest.values(), *(captured for captured, _ in self.programs.values())}
        if not (holds := all(captured.guards.hold() for captured in captures)):
            self._growths, self._latest, self.programs = {}, {}, {}
        for key, (captured, ready) in self.programs.items():
            if isinstance(ready, Program) and not _is_current(captured, ready):
                self.programs[key] = captured, ready.unfixed()
        return holds

    def step(self, model: Any, call: Call, limits: Limits) -> Any:
        """Give the call's result. A `Fallback` leaves the caches holding what they did."""
        form, tokens = call.form(), call.size[1]
        caches = Caches(call.cache)
        try:
            form = (form, caches.layout, mx.default_device().type)
            if (growth := self._growths.get(form)) is None:
                growth = self._growth(model, form, caches, limits)
            moves = caches.moves(tokens, growth)
            key = (form, caches.loan.held, *[move.capacity for move in moves])
            found = self.programs.get(key)
            if found and not (found[0].guards.hold() and _is_current(*found)) and not self.holds():
                raise Fallback(CHANGED, lasting=False)
            if not (found := self.programs.pop(key, None)):
                found = gc_pause.during(
                    partial(self._prepare, model, call, caches, moves, form, limits)
                )
            _keep(self.programs, key, found)
            return self._run(call, caches, moves, *found, limits)
        finally:
            if caches.loan.held:
                caches.loan.give_back()

    def _growth(self, model: Any, form: object, caches: Caches, limits: Limits) -> int:
        if not limits.may_capture:
            raise Fallback(FIRST, lasting=False)
        if not self._growths:
            self._weight_bytes = Shadow(model).bytes
        return _keep(self._growths, form, caches.growth(self._weight_bytes))

    def _prepare(
        self,
        model: Any,
        call: Call,
        caches: Caches,
        moves: list[Move],
        form: object,
        limits: Limits,
    ) -> tuple[_Capture, Program | Fallback]:
        from autotune.lm import cache_passes

        if not limits.may_capture:
            raise Fallback(FIRST, lasting=False)
        like, tokens = caches.placeholders([move.capacity for move in moves]), call.size[1]
        captured = self._latest.get(form)
        if not (captured and captured.resizable and captured.guards.hold()):
            self._budget.spend(call, form)
            captured = _captured(model, call, caches, like)
            if call.is_batch:
                captured.record = self._record_of_batches(captured)
            _keep(self._latest, form, captured)
        if isinstance(captured.step, Fallback):
            return captured, captured.step
        assert captured.graph is not None
        given, weights = call.arrays(), captured.guards.weights
        _require_untransformed([*given, *weights])

        def arrays(paged: bool) -> Sequence[mx.array]:
            buffers, pages = caches.inputs(moves, tokens, paged, fresh=True)
            return [*given, *buffers, *weights, *pages]

        graph = cache_passes.resized(captured.graph, [*given, *like, *weights])
        fixed = {len(given) + len(like) + at: array for at, array in captured.guards.fixed.items()}
        try:
            ready = program.prepare(
                graph, caches.layout, tokens, arrays, captured.record, not caches.loan.held, fixed
            )
        except Fallback as fallback:
            return captured, fallback
        if not dispatcher.counting:
            ready.fused.count()
        return captured, ready

    def _record_of_batches(self, new: _Capture) -> check.Record:
        """Let batches that differ only in size share their checks, as they share their kernels.

        A check runs the operations that a launch replaced, whose kernels MLX may have to compile.
        """
        for old in self._latest.values():
            if new.outline and old.outline == new.outline and old.guards.hold():
                return old.record
        return new.record

    def _run(
        self,
        call: Call,
        caches: Caches,
        moves: list[Move],
        captured: _Capture,
        ready: Program | Fallback,
        limits: Limits,
    ) -> Any:
        if isinstance(ready, Fallback):
            raise Fallback(ready.reason, ready.lasting)
        if hooked := caches.extras and (caches.extras & captured.guards.names) - _HARMLESS:
            raise Fallback(
                f"one of its caches has its own {min(hooked)}, which a replay would skip"
            )
        if ready.masked and max(move.capacity for move in moves) > limits.longest_masked:
            raise Fallback(NO_ATTENTION)
        step, tokens = captured.step, call.size[1]
        assert isinstance(step, Step)
        buffers, pages = caches.inputs(moves, tokens, ready.paged)
        # While the step before still reads the buffers, MLX would write a page to copies of them.
        if caches.flushed_bytes > _COPIED_SHARE * self._weight_bytes:
            mx.synchronize()
        outputs = ready.run(*call.arrays(), *buffers, *captured.guards.varying, *pages)
        del buffers
        rest = iter(outputs)
        result = step.returned(rest)
        caches.commit(moves, tokens, rest, step.kept)
        if program.starts_early(tokens) and not ready.shares:
            # Only now can MLX write the buffers in place. Each of these starts some layers.
            each = max(len(outputs) // 8, 2 * program.LEAST_LAYERS)
            for array in outputs[each:-each:each]:
                mx.async_eval(array)
        if dispatcher.counting:
            ready.fused.count()
        return result


def _is_current(captured: _Capture, ready: Program | Fallback) -> bool:
    """Say whether the weights that a program holds as constants are still the model's."""
    return isinstance(ready, Fallback) or ready.fixed == len(captured.guards.fixed)


def _captured(model: Any, call: Call, caches: Caches, like: list[mx.array]) -> _Capture:
    from autotune.lm import cache_passes

    shadow, reads = Shadow(model), Reads()
    given = call.arrays()
    _require_untransformed([*given, *caches.state_arrays(), *(s.array for s in shadow.slots)])
    adapters = {group.adapter for group in caches.groups}
    kinds = caches.kinds()
    try:
        for adapter in adapters:
            rehearsal.try_adapter(adapter, reads)
        step, again = capture_either_way(call, shadow, reads, caches.layout, like)
        guards = Guards(model, shadow, reads, kinds, step.slots, exact=bool(step.stored))
        if guards.unguarded:
            raise guards.unguarded
        _require_settled(step, guards.weights)
        resizable = cache_passes.only_attends(step.graph) and not step.counted
        plain = resizable and cache_passes.only_rotates(step.graph)
        if not plain or rehearsal.tests_offsets(caches):
            rehearsal.rehearse(step, again, caches, given, call.size[1])
    except Fallback as fallback:
        # A new one, since a traceback would keep the model alive.
        return _Capture(
            Guards(model, shadow, reads, kinds), Fallback(fallback.reason, fallback.lasting)
        )
    return _Capture(
        guards,
        replace(step, slots=()),
        layouts.mark(step.graph, [*given, *like, *guards.weights]),
        resizable,
    )


def _require_settled(step: Step, weights: list[mx.array]) -> None:
    """Let a model store a weight anew at each step only if its value stays, as after a clip."""
    if step.stored:
        graph = Graph(step.graph.inputs[-len(weights) :], [n for pair in step.stored for n in pair])
        values = executor.build(graph, weights)
        if not all(map(mx.array_equal, values[::2], values[1::2])):
            raise Fallback(CHANGES_ITSELF, lasting=False)


def _require_untransformed(arrays: Sequence[mx.array]) -> None:
    if probes.is_traced(*arrays):
        raise Fallback(executor.TRANSFORMED, lasting=False)


def _keep(kept: dict[object, Any], key: object, value: Any) -> Any:
    kept[key] = value
    if len(kept) > MOST_PROGRAMS:
        del kept[next(iter(kept))]
    return value
