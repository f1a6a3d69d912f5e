"""Chooses the strategy by which each step of one model is run, and runs it."""

import threading
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any

from autotune.compiler.passes.fusing import Fused
from autotune.dispatch import dispatcher
from autotune.dispatch.state import REPLAYED
from autotune.errors import Fallback
from autotune.lm import caches, problems, verdicts
from autotune.lm.replayer import CHANGED, FIRST, Budget, Limits, Replayer
from autotune.lm.step import Call
from autotune.patching import hooks
from autotune.results import Strategy

NO_WINNER = "no winner fits it; `tune --model` finds them, and `--fuse` replays without"
_BY_VERDICT = {
    Strategy.STOCK: "stock MLX won this model's race",
    Strategy.TUNED: "tuned calls won this model's race",
}
# A size is captured once it comes twice in this many steps, which the tail of a prompt does not.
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
    """

    strategy: Strategy
    reason: str | None = None
    longest_masked: float = inf
    resting: tuple[str, int] = ("", 0)
    asked: bool = False


class Runner:
    """The state of one model. It holds no reference to the model, and is dropped with it.

    Attributes:
        fused: Whether `fuse` has asked for replay.
        forced: The strategy that a race has asked for.
        reason: Why the latest step was not replayed.
    """

    def __init__(self) -> None:
        self.fused = False
        self.forced: Strategy | None = None
        self.reason: str | None = None
        self._budget = Budget()
        self._steps = 0
        self._lock = threading.RLock()
        self.forget()

    def forget(self) -> None:
        self.replayer = Replayer(self._budget)
        self._choices: dict[object, _Choice] = {}
        # By size: the count of steps at the latest one.
        self._latest: dict[object, int] = {}
        self._listings: dict[object, Fused | None] = {}
        # With the count of steps up to which it is trusted.
        self._fingerprint = "", 0

    def review(self) -> None:
        """Before any call but a step, drop what was decided for a model that has become another."""
        with self._lock:
            if not self.replayer.holds():
                self.forget()
            elif not self.replayer.programs:
                self._choices = {}

    def step(self, model: Any, call: Call) -> Any:
        self._steps += 1
        self._budget.earn()
        size = call.tokens.shape, call.tokens.dtype
        recent = self._steps - self._latest.get(size, -_RECENT) <= _RECENT
        self._latest[size] = self._steps
        if (choice := self._choice(model, call, size)) is None:
            return self._probe(model, call, size)
        reason = choice.reason or (choice.resting[0] if self._steps < choice.resting[1] else None)
        if reason is None:
            try:
                result = self._replay(model, call, choice, recent)
            except Fallback as fallback:
                reason = fallback.reason
                choice.resting = reason, self._steps + _REST * fallback.lasting
            else:
                self.note(None)
                return result
        self.note(reason)
        if choice.strategy is Strategy.TUNED or not self._count_for_recording(model, call, size):
            return call.run(model)
        return hooks.unhooked(partial(call.run, model))

    def note(self, reason: str | None) -> None:
        self.reason = reason
        dispatcher.steps[reason or REPLAYED] += 1

    def _replay(self, model: Any, call: Call, choice: _Choice, recent: bool) -> Any:
        limits = Limits(recent or choice.asked, choice.longest_masked)
        with self._lock:
            try:
                return self.replayer.step(model, call, limits)
            except Fallback as fallback:
                if fallback.reason != CHANGED:
                    raise
                self._choices, self._listings, self._fingerprint = {}, {}, ("", 0)
                if not choice.asked:
                    raise
            return self.replayer.step(model, call, limits)

    def _count_for_recording(self, model: Any, call: Call, size: object) -> bool:
        """Count what a step that is left to MLX would pose, or say that only hooks can."""
        if not dispatcher.recording:
            return True
        if (key := _key(call, size)) not in self._listings:
            self._listings[key] = problems.listed(model, call)
        if listing := self._listings[key]:
            listing.count(launched=False)
        return listing is not None

    def _choice(self, model: Any, call: Call, size: object) -> _Choice | None:
        asked = self.forced is Strategy.REPLAY or (
            not self.forced and (self.fused or dispatcher.fusing)
        )
        if asked and not dispatcher.current_table().disabled:
            return _Choice(_unraced(call), asked=True)
        if self.forced:
            return _Choice(self.forced, f"it was run as {self.forced} on request")
        if (choice := self._choices.get(key := _key(call, size))) is None:
            choice = self._by_verdict(model, call) or self._choices.get(size)
            if choice:
                self._choices[key] = choice
        return choice

    def _by_verdict(self, model: Any, call: Call) -> _Choice | None:
        if not (known := dispatcher.current_table().verdicts):
            return None
        if self._steps > self._fingerprint[1]:
            self._fingerprint = verdicts.fingerprint(model), self._steps + _FINGERPRINT_STEPS
        context, bits = caches.describe(call.cache)
        name = verdicts.with_cache(self._fingerprint[0], bits)
        batch, tokens = call.tokens.shape
        if not (verdict := verdicts.nearest(known, name, batch, tokens, context)):
            return None
        dispatcher.verdicts.add(verdict)
        dispatcher.verdicts.add(verdict)
        if verdict.way is not Strategy.REPLAY:
            return _Choice(verdict.way, _BY_VERDICT[verdict.way])
        slots = _on_a_gpu(max(_MASKED_SLOTS, 2 * verdict.context))
        return _Choice(verdicts.runner_up(verdict), longest_masked=slots)

    def _probe(self, model: Any, call: Call, size: object) -> Any:
        """With no verdict, run one step as tuned calls, which shows whether any winner fits."""
        read = dispatcher.meter()
        result = call.run(model)
        posed = (counted for counted in read() if not isinstance(counted, str))
        if fits := dispatcher.current_table().has_winners(posed):
            slots = _on_a_gpu(_MASKED_SLOTS if call.tokens.size > 1 else 0)
            self._choices[size] = _Choice(_unraced(call), longest_masked=slots)
        else:
            self._choices[size] = _Choice(Strategy.STOCK, NO_WINNER)
        self.note(FIRST if fits else NO_WINNER)
        return result


def _key(call: Call, size: object) -> object:
    context, bits = caches.describe(call.cache)
    return size, context.bit_length(), bits


def _unraced(call: Call) -> Strategy:
    """A GPU's step of one token waits on the host, so hooks cost it more than kernels gain."""
    return Strategy.STOCK if call.tokens.size == 1 and caches.on_gpu() else Strategy.TUNED


def _on_a_gpu(slots: int) -> float:
    return slots if caches.on_gpu() else inf
