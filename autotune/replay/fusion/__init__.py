"""Turns a model's step into one with bare plans, and with launches fused by dataflow."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from autotune.dispatch import transforms

Step = Callable[..., list[mx.array]]


def lowered(step: Step, inputs: Sequence[mx.array], memo: dict[str, Any]) -> Step:
    """A function equal to `step`, for `mx.compile` to trace where no transform will see it."""

    def bare(*arrays: mx.array) -> list[mx.array]:
        with transforms.bare_plans():
            return step(*arrays)

    return bare
