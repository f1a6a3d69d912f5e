"""Chooses the strategy by which each step of one model is run, and runs it."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any

from autotune.compiler.passes.fusing import Fused
from autotune.dispatch import background, dispatcher, table
from autotune.dispatch.state import REPLAYED
from autotune.errors import Fallback
from autotune.lm import caches, problems, verdicts
from autotune.lm.feed_forward import Blocks
from autotune.lm.replayer import CHANGED, FIRST, Budget, Limits, Replayer
from autotune.lm.step import Call
from autotune.ops.problem import octave
from autotune.patching import hooks
from autotune.results import Strategy

NO_WINNER = "no winner fits it; `tune --model` finds them, and `--fuse` replays without"
_BY_VERDICT = {
    Strategy.STOCK: "stock MLX won this model's race",
    Strategy.TUNED: "tuned calls won this model's race",
}
# A size is captured once it comes twice in this many steps, which the tail of a prompt does not.
# A step of one token starts a reply, and so is captured at once.
_RECENT = 8
# A fallback takes a fraction of a step to find, so one that will last is not looked for again soon.
_REST = 64
# A fingerprint takes as long as a step, and an old one can only cost speed.
_FINGERPRINT_STEPS = 256
# On a GPU, attention under a mask falls behind on a longer cache than this, unless a race says not.
_MASKED_SLOTS = 2048


@dataclass(slots=True)
class _Choice:
    """How to run the steps of one size, over caches of one kind and length.

    Attributes:
        strategy: How the model's own code is run, when it is.
        reason: Why it is, or None if the step should be replayed.
        longest_masked: The most slots for which replay pays without a winner for attention.
        resting: The fallback that stands, and the count of steps at which to try again.
        asked: Whether replay was asked for, so that nothing is decided anew when the model changes.
        graph: Whether a replay runs as a CUDA graph.
    """

    strategy: Strategy
    reason: str | None = None
    longest_masked: float = inf
    resting: tuple[str, int] = ("", 0)
    asked: bool = False
    graph: bool = False


_ASKED = {graph: _Choice(Strategy.STOCK, asked=True, graph=graph) for graph in (False, True)}


class Runner:
    """The state of one model. It holds no reference to the model, and is dropped with it.

    Attributes:
        fused: Whether `fuse` has asked for replay.
        forced: The strategy that a race has asked for.
        reason: Why the latest step was not replayed.
        split: For each size of step that cannot be captured whole, whether the model's own code
            runs around a step of its backbone.
        backbone: The runner of that backbone.
    """

    def __init__(self) -> None:
        self.fused = False
        self.forced: Strategy | None = None
        self.reason: str | None = None
        self.split: dict[object, bool] = {}
        self.backbone: Runner | None = None
        self._budget = Budget()
        self._steps = 0
        self._lock = threading.RLock()
        self.forget()

    def forget(self) -> None:
        self.replayer, self.blocks = Replayer(self._budget), Blocks()
        self._choices: dict[object, _Choice] = {}
        # By size: the count of steps at the latest one.
        self._latest: dict[object, int] = {}
        self._listings: dict[object, Fused | None] = {}
        # With the count of steps up to which it is trusted.
        self._fingerprints: tuple[tuple[str, ...], int] = (), 0

    def review(self) -> None:
        """Before any call but a step, drop what was decided for a model that has become another."""
        if self.backbone:
            self.backbone.review()
        with self._lock:
            if not self.replayer.holds():
                self.forget()
            elif not self.replayer.programs:
                self._choices = {}

    def step(self, model: Any, call: Call) -> Any:
        self._steps += 1
        self._budget.earn()
        size = call.size
        recent = self._steps - self._latest.get(size, -_RECENT) <= _RECENT
        self._latest[size] = self._steps
        if (choice := self._choice(model, call)) is None:
            return self._probe(model, call, None)
        reason, (cause, until) = choice.reason, choice.resting
        if self._steps < until or (cause == background.COMPILING and background.is_busy()):
            reason = cause
        if reason is None:
            try:
                result = self._replay(model, call, choice, recent)
            except Fallback as fallback:
                reason = fallback.reason
                if not choice.asked:
                    choice.resting = reason, self._steps + _REST * fallback.lasting
                if problems.leaves_to_backbone(fallback):
                    self.split.setdefault(size, True)
            else:
                if cause:
                    choice.resting = "", 0
                self.note(None)
                if self.forced is Strategy.GRAPH:
                    self.reason = self.replayer.why_no_graph
                return result
        if choice.asked and (choice := self._unasked(model, call)) is None:
            return self._probe(model, call, reason)
        self.note(reason)
        # Tuned calls would wait for kernels of their own.
        tuned = choice.strategy is Strategy.TUNED and reason != background.COMPILING
        if tuned or not self._count_for_recording(model, call):
            return call.run(model)
        return hooks.unhooked(partial(call.run, model))

    def note(self, reason: str | None) -> None:
        self.reason = reason
        dispatcher.steps[reason or REPLAYED] += 1

    def _replay(self, model: Any, call: Call, choice: _Choice, recent: bool) -> Any:
        may_capture = recent or choice.asked or call.size[1] == 1
        limits = Limits(may_capture, choice.asked, choice.longest_masked, choice.graph)
        with self._lock:
            try:
                return self.replayer.step(model, call, limits)
            except Fallback as fallback:
                if fallback.reason != CHANGED:
                    raise
                self._choices, self._listings, self._fingerprints = {}, {}, ((), 0)
                if not choice.asked:
                    raise
            return self.replayer.step(model, call, limits)

    def _count_for_recording(self, model: Any, call: Call) -> bool:
        """Count what a step that is left to MLX would run, or say that only hooks can."""
        if not dispatcher.recording:
            return True
        if (key := _key(call)) not in self._listings:
            try:
                self._listings[key] = problems.listed(model, call)
            except Fallback as fallback:
                self._listings[key] = None
                if problems.leaves_to_backbone(fallback):
                    self.split.setdefault(call.size, True)
        if listing := self._listings[key]:
            listing.count(launched=False)
        return listing is not None

    def _choice(self, model: Any, call: Call) -> _Choice | None:
        asked = self.forced.replays if self.forced else self.fused or dispatcher.fusing
        if asked and not dispatcher.current_table().disabled:
            raced = None if self.forced else self._unasked(model, call)
            return _ASKED[raced.graph if raced else self.forced is Strategy.GRAPH]
        if self.forced:
            return _Choice(self.forced, f"it was run as {self.forced} on request")
        return self._unasked(model, call)

    def _unasked(self, model: Any, call: Call) -> _Choice | None:
        """Choose by the verdict, or else by what a step of this size has shown."""
        if (choice := self._choices.get(key := _key(call))) is None:
            choice = self._by_verdict(model, call) or self._choices.get(call.size)
            choice = choice or self._choices.get(_range(call))
            if choice:
                self._choices[key] = choice
        return choice

    def _by_verdict(self, model: Any, call: Call) -> _Choice | None:
        if not (known := dispatcher.current_table().verdicts):
            return None
        # While there are programs, their guards show when the model changes.
        old = self._steps > self._fingerprints[1] and not self.replayer.programs
        if old or not self._fingerprints[0]:
            self._fingerprints = verdicts.fingerprints(model), self._steps + _FINGERPRINT_STEPS
        (context, bits), names = caches.describe(call.cache), self._fingerprints[0]
        if not (verdict := verdicts.followed(known, names, bits, *call.size, context)):
            return None
        dispatcher.verdicts.add(verdict)
        if not verdict.way.replays:
            return _Choice(verdict.way, _BY_VERDICT[verdict.way])
        slots = _on_a_gpu(max(_MASKED_SLOTS, 2 * verdict.context))
        graph = verdict.way is Strategy.GRAPH
        return _Choice(verdicts.runner_up(verdict), longest_masked=slots, graph=graph)

    def _probe(self, model: Any, call: Call, reason: str | None) -> Any:
        """With no verdict, run one step as tuned calls, which shows whether any winner fits."""
        read = dispatcher.meter()
        result = call.run(model)
        counts = read()
        listed = (counted for counted in counts if not isinstance(counted, str))
        if fits := dispatcher.current_table().has_winners(listed):
            several = call.size != (1, 1)
            # A step of one token waits on the host, so hooks may cost it more than kernels gain.
            strategy = Strategy.TUNED if several and _hooks_pay(counts) else Strategy.STOCK
            slots = _on_a_gpu(_MASKED_SLOTS * several)
            choice = _Choice(strategy, longest_masked=slots)
            self._choices[call.size] = self._choices[_range(call)] = choice
        else:
            self._choices[call.size] = _Choice(Strategy.STOCK, NO_WINNER)
        self.note(reason or (FIRST if fits else NO_WINNER))
        return result


def _key(call: Call) -> object:
    context, bits = caches.describe(call.cache)
    return call.size, context.bit_length(), bits


def _range(call: Call) -> object:
    """Name the batches that are likely to have a winner if this one does."""
    return ("batches", octave(call.size[0])) if call.is_batch else call.size


def _hooks_pay(counts: Mapping[Any, Any]) -> bool:
    """Say whether a step's winners save more than the hooks cost on all of its calls."""
    known, saved = dispatcher.current_table(), 0.0
    for counted, calls in counts.items():
        saved -= table.DISPATCH_US * (calls.tuned + calls.fallback)
        if calls.tuned and not isinstance(counted, str) and (entry := known.choose(counted).winner):
            saved += calls.tuned * (entry.stock_us - entry.tuned_us)
    return saved > 0


def _on_a_gpu(slots: int) -> float:
    return slots if caches.on_gpu() else inf
