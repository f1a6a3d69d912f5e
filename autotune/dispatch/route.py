"""Dispatch's cached decision for a call."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import mlx.core as mx

from autotune.dispatch.transforms import Guarded
from autotune.ops.operation import Call
from autotune.ops.problem import Problem

# MLX keeps a trace for each shape, with its own copy of the kernel, and searches them one by one.
_MOST_TRACES = 32


@dataclass(slots=True)
class Tally:
    tuned: int = 0
    fallback: int = 0


@dataclass(slots=True, eq=False)
class Route:
    """What to do with the calls of one problem. With no `run`, that is to fall back.

    Attributes:
        problem: None when the calls pose none.
        run: Gives the tuned outputs, or none if the arrays do not fit. It traces each new shape.
        eager: The same with no trace, for shapes that change at every call.
        plan: The bare plan, which checks nothing and has no rule for any transform.
    """

    tally: Tally
    problem: Problem | None = None
    run: Call | None = None
    eager: Call | None = None
    plan: Call | None = None
    target: mx.DeviceType | None = None

    def launch(self, guarded: Guarded) -> None:
        """Send the calls to a plan from now on."""
        traces = count(1)

        def traced() -> None:
            if next(traces) == _MOST_TRACES:
                self.launch(guarded)

        self.eager, self.plan, self.target = guarded.eager, guarded.bare, guarded.target
        self.run = guarded.compiled(traced)

    def call(self, stream: Any, *arrays: mx.array) -> Sequence[mx.array] | None:
        """The tuned outputs, or None when the caller should make the MLX call."""
        if self.run is not None:
            if stream is None:
                if outputs := self.run(*arrays):
                    self.tally.tuned += 1
                    return outputs
            elif device_type(stream) is self.target:
                with mx.stream(stream):
                    return self.call(None, *arrays)
        self.tally.fallback += 1
        return None


class BackwardOnly(Guarded):
    """Stock's product, given the rule that dispatches its gradient where a transform may ask."""

    tally: Tally

    def outputs(self, arrays: Sequence[mx.array], transformed: bool) -> Sequence[mx.array]:
        outputs = super().outputs(arrays, transformed) if transformed else ()
        if outputs:
            # The caller takes any outputs for tuned ones.
            self.tally.tuned -= 1
            self.tally.fallback += 1
        return outputs


def device_type(stream: Any) -> mx.DeviceType | None:
    """The kind of device of anything that MLX takes as a stream."""
    device = getattr(stream, "device", stream)
    if isinstance(device, mx.Device):
        return device.type
    return device if isinstance(device, mx.DeviceType) else None
