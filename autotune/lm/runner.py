"""Chooses the way in which each step of one model is run, and runs it."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any

import mlx.core as mx

from autotune.dispatch import dispatcher
from autotune.dispatch.state import REPLAYED
from autotune.lm import caches, verdicts
from autotune.lm.refusal import Refusal
from autotune.lm.replayer import Allowance, Replayer, Terms, own_step
from autotune.patching import hooks, recording
from autotune.results import Strategy

_FIRST = "it was the first step of its size"
_NO_WINNER = "no winner fits it; `tune --model` finds them, and `--fuse` replays without"
_RECORDING = "its calls were being recorded"
_BY_VERDICT = {
    Strategy.STOCK: "stock MLX won this model's race",
    Strategy.TUNED: "tuned calls won this model's race",
}
# A size is traced once it comes twice in this many steps, which the tail of a prompt does not.
_RECENT = 8
# A refusal takes some tens of microseconds to find, so one that will last is not asked again soon.
_REST = 64
# A fingerprint takes as long as a step, and an old one can only cost speed.
_FINGERPRINT_STEPS = 256
# A race is run on a short cache. On a GPU, attention under a mask falls behind on a long one.
_RACED_SLOTS = 2048


@dataclass(slots=True)
class _Choice:
    """For one size of step.

    Attributes:
        way: How the model's own code is run, when it is.
        reason: Why it is, or None if the step should be replayed.
        longest_masked: The most slots for which replay pays without a winner for attention.
        last: The count of the model's steps at the latest of this size.
        resting: The refusal that stands, and the count at which to try again.
        asked: Whether replay was asked for, so that nothing is decided anew when the model changes.
    """

    way: Strategy
    reason: str | None = None
    longest_masked: float = inf
    last: float = -inf
    resting: tuple[str, int] = ("", 0)
    asked: bool = False


class Runner:
    """The state of one model. It holds no reference to the model, and is dropped with it.

    Attributes:
        fused: Whether `fuse` has asked for replay.
        forced: The way that a race has asked for.
        refusal: Why the latest step was not replayed.
    """

    def __init__(self) -> None:
        self.fused = False
        self.forced: Strategy | None = None
        self.refusal: str | None = None
        self.replayer: Replayer | None = None
        self._choices: dict[object, _Choice] = {}
        # With the count of steps up to which it is trusted.
        self._fingerprint = "", 0
        self._allowance = Allowance()
        self._steps = 0
        self._lock = threading.RLock()

    def forget(self) -> None:
        self.replayer, self._choices, self._fingerprint = None, {}, ("", 0)

    def review(self, model: Any) -> None:
        """Before any call but a step. Without a watch, the model may have become another."""
        if (replayer := self.replayer) is None:
            self._choices = {}
        elif not replayer.watch.holds(model):
            self.forget()

    def step(
        self, model: Any, forward: Callable[..., Any], tokens: mx.array, cache: Sequence[Any]
    ) -> Any:
        self._steps += 1
        self._allowance.earn()
        asked = self.forced is Strategy.REPLAY or (
            not self.forced and (self.fused or dispatcher.fusing)
        )
        if asked and not dispatcher.current_table().disabled:
            choice = _Choice(_unraced_way(tokens), last=self._steps, asked=True)
        elif self.forced:
            choice = _Choice(self.forced, f"it was run the {self.forced} way on request")
        elif dispatcher.recording:
            choice = _Choice(Strategy.TUNED, _RECORDING)
        elif (found := self._choices.get(size := (tokens.shape, tokens.dtype))) is not None:
            choice = found
        elif (found := self._by_verdict(model, tokens)) is not None:
            choice = self._choices[size] = found
        else:
            return self._probe(model, forward, tokens, cache)

        reason = choice.reason or (choice.resting[0] if self._steps < choice.resting[1] else None)
        if reason is None:
            recent, choice.last = self._steps - choice.last <= _RECENT, self._steps
            try:
                logits, reason = self._replay(model, forward, tokens, cache, choice, recent)
            except Refusal as refusal:
                reason = refusal.reason
                choice.resting = reason, self._steps + _REST * refusal.lasting
            else:
                self.note(reason)
                return logits
        self.note(reason)
        return own_step(choice.way, forward, model, tokens, cache)

    def note(self, reason: str | None) -> None:
        self.refusal = reason
        dispatcher.steps[reason or REPLAYED] += 1

    def _replay(
        self,
        model: Any,
        forward: Callable[..., Any],
        tokens: mx.array,
        cache: Sequence[Any],
        choice: _Choice,
        recent: bool,
    ) -> tuple[mx.array, str | None]:
        with self._lock:
            if (replayer := self.replayer) and not replayer.watch.glance(model):
                self.forget()
                if not choice.asked:
                    raise Refusal("the model had just changed", lasting=False)
            if (replayer := self.replayer) is None:
                if not recent:
                    raise Refusal(_FIRST, lasting=False)
                replayer = self.replayer = Replayer(model, forward, self._allowance)
                # The watch needs its hooks on the methods that write to an array.
                hooks.refresh()
            return replayer.step(
                model, tokens, cache, Terms(choice.way, recent, choice.longest_masked)
            )

    def _by_verdict(self, model: Any, tokens: mx.array) -> _Choice | None:
        if not (known := dispatcher.current_table().verdicts):
            return None
        if self._steps > self._fingerprint[1]:
            self._fingerprint = verdicts.fingerprint(model), self._steps + _FINGERPRINT_STEPS
        if not (verdict := verdicts.nearest(known, self._fingerprint[0], *tokens.shape)):
            return None
        dispatcher.verdicts.add(verdict)
        if verdict.way is not Strategy.REPLAY:
            return _Choice(verdict.way, _BY_VERDICT[verdict.way])
        return _Choice(verdicts.runner_up(verdict), longest_masked=_longest_masked(_RACED_SLOTS))

    def _probe(
        self, model: Any, forward: Callable[..., Any], tokens: mx.array, cache: Sequence[Any]
    ) -> Any:
        """With no verdict, one step of tuned calls shows whether any winner fits."""
        read = recording.meter()
        logits = forward(model, tokens, cache=cache)
        if fits := recording.totals(read())[0]:
            slots = _longest_masked(_RACED_SLOTS if tokens.size > 1 else 0)
            choice = _Choice(_unraced_way(tokens), longest_masked=slots, last=self._steps)
        else:
            choice = _Choice(Strategy.STOCK, _NO_WINNER)
        self._choices[tokens.shape, tokens.dtype] = choice
        self.note(_FIRST if fits else _NO_WINNER)
        return logits


def _unraced_way(tokens: mx.array) -> Strategy:
    """A GPU's step of one token waits on the host, so hooks cost it more than kernels gain."""
    return Strategy.STOCK if tokens.size == 1 and caches.on_gpu() else Strategy.TUNED


def _longest_masked(slots: int) -> float:
    return slots if caches.on_gpu() else inf
