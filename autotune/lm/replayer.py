"""Keeps one model's captured steps, and replays one whenever its guards hold."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import mlx.core as mx

from autotune.compiler import check, executor, gc_pause, trees
from autotune.compiler.graph import Graph, Node
from autotune.compiler.passes import layouts
from autotune.dispatch import background, dispatcher, probes
from autotune.errors import Fallback
from autotune.lm import digests, padding, program, rehearsal
from autotune.lm.adapters import Move
from autotune.lm.caches import Caches, describe
from autotune.lm.guards import Guards
from autotune.lm.program import Program
from autotune.lm.reads import Reads
from autotune.lm.shadow import CHANGES_ITSELF, Shadow
from autotune.lm.step import Call, Step, capture_either_way

T = TypeVar("T")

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
        may_wait: Whether it waits for kernels to be compiled, or runs another way until they are.
        longest_masked: A longer buffer is replayed only if its attention has a winner.
        graph: Whether to run its launches as a CUDA graph, if they can be.
    """

    may_capture: bool
    may_wait: bool
    longest_masked: float
    graph: bool = False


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


@dataclass(eq=False, slots=True)
class _Form:
    """The steps whose arguments and caches are alike in all but the buffers' capacity.

    Attributes:
        growth: The slots by which their buffers grow.
        latest: Their latest capture.
    """

    growth: int
    latest: _Capture | None = None


class Replayer:
    """The captures of one model, which it does not keep alive."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._weight_bytes = 0
        # Why the latest step that was to run as a CUDA graph did not.
        self.why_no_graph: str | None = None
        self._forms: dict[object, _Form] = {}
        # By form and capacities, least recently used first.
        self.programs: dict[tuple[Any, ...], tuple[_Capture, Program | Fallback]] = {}
        # Steps that differ only in their sizes share their checks, as they share their kernels.
        self._records: dict[str, check.Record] = {}
        # Whether every capture has read its tokens only as indices, whose sign cannot matter.
        self._only_indexes = True
        # By a batch's sequences: whether it is padded, once that has been tried.
        self._pads: dict[int, bool] = {}
        self._sizes = padding.Sizes()

    def holds(self) -> bool:
        """Check every capture's guards, which also lets go of weights that have been replaced."""
        captures = {form.latest for form in self._forms.values() if form.latest}
        captures.update(captured for captured, _ in self.programs.values())
        if not (holds := all(captured.guards.hold() for captured in captures)):
            self._forms, self.programs, self._records, self._pads = {}, {}, {}, {}
            self._sizes = padding.Sizes()
        for key, (captured, ready) in self.programs.items():
            if isinstance(ready, Program) and not _is_current(captured, ready):
                self.programs[key] = captured, ready.unfixed()
        return holds

    def step(self, model: Any, call: Call, limits: Limits) -> Any:
        """Give the call's result. A `Fallback` leaves the caches holding what they did."""
        batch = call.size[0]
        # In a server, a new request takes its first step in a batch of its own.
        serves = call.is_batch or (self._sizes.captured and call.size == (1, 1))
        caches = Caches(call.cache, self._rows_for(call, limits) if serves else 0)
        try:
            # A generator's first token is signed, and its sampler's are not.
            usual = signed = call.signed() if self._only_indexes else call
            if rows := caches.loan.rows:
                usual = signed.with_tokens(*padding.repeated(signed.arguments[:1], rows))
            moves, captured, ready = self._find(model, usual, caches, limits)
            if rows and batch not in self._pads:
                self._pads[batch] = _serves_padded(captured, ready, batch, rows)
            if (not rows or self._pads[batch]) and (signed is call or self._only_indexes):
                result = self._run(usual, caches, moves, captured, ready, limits)
                if call.is_batch or (call.size == (1, 1) and caches.loan.batched):
                    self._sizes.captured.add(rows or batch)
                if rows:
                    return trees.refilled(result, (a[:batch] for a in trees.arrays(result)))
                return result
        finally:
            if caches.loan.held:
                caches.loan.give_back()
        # The next loan would take our own hold on the caches' arrays for the program's.
        del caches
        return self.step(model, call, limits)

    def _rows_for(self, call: Call, limits: Limits) -> int:
        """Give the sequences that a batch should be padded to, or 0."""
        batch, only_tokens = call.size[0], call.has_tokens and len(call.arrays()) == 1
        pads = only_tokens and padding.pays() and self._pads.get(batch, True)
        if not pads:
            return 0
        rows = padding.size_for(batch)
        if not limits.may_wait:
            rows = self._sizes.without_a_capture(rows, describe(call.cache)[0])
        return rows if rows > batch else 0

    def _find(
        self, model: Any, call: Call, caches: Caches, limits: Limits
    ) -> tuple[list[Move], _Capture, Program | Fallback]:
        """Give the caches' moves, and the step's capture and program, which are made if need be."""
        alike = call.form(), caches.layout, mx.default_device().type
        form = self._forms.get(alike) or _keep(
            self._forms, alike, self._form(model, caches, limits)
        )
        moves = caches.moves(call.size[1], form.growth)
        key = (form, limits.graph, caches.loan.held, *[move.capacity for move in moves])
        found = self.programs.get(key)
        if found and not (found[0].guards.hold() and _is_current(*found)) and not self.holds():
            raise Fallback(CHANGED, lasting=False)
        if not (found := self.programs.pop(key, None)):
            work = partial(
                gc_pause.during,
                partial(self._prepare, model, call, caches, moves, form, limits.graph),
            )
            if not limits.may_capture:
                raise Fallback(FIRST, lasting=False)
            found = work() if limits.may_wait else background.without_waiting(work)
        _keep(self.programs, key, found)
        return moves, *found

    def _form(self, model: Any, caches: Caches, limits: Limits) -> _Form:
        if not limits.may_capture:
            raise Fallback(FIRST, lasting=False)
        if not self._forms:
            self._weight_bytes = Shadow(model).bytes
        return _Form(caches.growth(self._weight_bytes))

    def _prepare(
        self, model: Any, call: Call, caches: Caches, moves: list[Move], form: _Form, in_graph: bool
    ) -> tuple[_Capture, Program | Fallback]:
        from autotune.lm import cache_passes

        like, tokens = caches.placeholders([move.capacity for move in moves]), call.size[1]
        captured = form.latest
        if not (captured and captured.resizable and captured.guards.hold()):
            self._budget.spend(call, (call.form(), caches.layout))
            form.latest = captured = _captured(model, call, caches, like)
            if graph := captured.graph:
                name = digests.of_step(graph, captured.guards.weights)
                captured.record = self._records.setdefault(name, check.Record(name))
                self._only_indexes &= not call.has_tokens or _only_indexes(graph, graph.inputs[0])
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
        earlier = self._earlier(captured, held := caches.loan.held)
        try:
            ready = program.prepare(
                graph,
                earlier,
                caches.layout,
                tokens,
                arrays,
                captured.record,
                not held,
                fixed,
                in_graph,
            )
        except Fallback as fallback:
            if fallback.reason == background.COMPILING:
                raise
            return captured, fallback
        except Exception as error:  # A rule may meet a graph that it was not written for.
            return captured, Fallback.after("its graph could not be fused", error)
        if not dispatcher.counting:
            ready.fused.count()
        return captured, ready

    def _earlier(self, captured: _Capture, held: bool) -> Program | None:
        """Find the capture's latest program, whose fusions may serve another capacity."""
        for (_, _, was_held, *_), (other, ready) in reversed(self.programs.items()):
            if other is captured and was_held == held and isinstance(ready, Program):
                return ready
        return None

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
        buffers, pages = caches.inputs(moves, tokens, ready.paged, joined=ready.joined)
        # While the step before still reads the buffers, MLX would write a page to copies of them.
        if caches.flushed_bytes > _COPIED_SHARE * self._weight_bytes:
            mx.synchronize()
        outputs = ready.run(*call.arrays(), *buffers, *captured.guards.varying, *pages)
        self.why_no_graph = ready.why_no_graph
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


def _serves_padded(captured: _Capture, ready: Program | Fallback, batch: int, rows: int) -> bool:
    """Say whether each result has a row for each sequence, and padding loses no winner."""
    if isinstance(ready, Fallback) or isinstance(step := captured.step, Fallback):
        return False
    results = step.graph.outputs[: step.results]
    lost = padding.unpadded_problems(ready.fused.missed, batch, rows)
    by_row = all(node.shape[:1] == (rows,) for node in results)
    return by_row and not dispatcher.active_table().has_winners(lost)


def _only_indexes(graph: Graph, node: Node) -> bool:
    """Say whether an array is read only as the indices of gathers, through any views."""
    return all(
        reader is not None
        and (
            _only_indexes(graph, reader)
            if reader.kind in ("Reshape", "Broadcast")
            else reader.kind == "Gather" and reader.inputs[0] is not node
        )
        for reader in graph.readers[node]
    )


def _captured(model: Any, call: Call, caches: Caches, like: list[mx.array]) -> _Capture:
    from autotune.lm import cache_passes

    shadow, reads = Shadow(model), Reads()
    given = call.arrays()
    _require_untransformed([*given, *caches.state_arrays(), *(s.array for s in shadow.slots)])
    adapters = {group.adapter for group in caches.groups}
    kinds = caches.kinds()

    def guarding(step: Step) -> Guards:
        guards = Guards(model, shadow, reads, kinds, step.slots, exact=bool(step.stored))
        if guards.unguarded:
            raise guards.unguarded
        return guards

    try:
        for adapter in adapters:
            rehearsal.try_adapter(adapter, reads)
        step, again = capture_either_way(call, shadow, reads, caches.layout, like)
        guards, functions = guarding(step), len(reads.codes)
        _require_settled(step, guards.weights)
        resizable = cache_passes.only_attends(step.graph) and not step.counted
        plain = resizable and cache_passes.only_rotates(step.graph)
        if not plain or rehearsal.tests_offsets(caches):
            rehearsal.rehearse(step, again, caches, given, call.size[1])
        if len(reads.codes) > functions:
            # The rehearsal has shown code that runs only on a real cache's numbers.
            guards = guarding(step)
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


def _keep(kept: dict[Any, T], key: object, value: T) -> T:
    kept[key] = value
    if len(kept) > MOST_PROGRAMS:
        del kept[next(iter(kept))]
    return value
