"""Defines the RMSNorm that several operations fuse, once for all of them.

A problem with such a norm has two fields. `norm` is its epsilon. With `unit_offset` it scales by
`1 + weight`, as Gemma's does, and that sum is rounded to the weight's dtype.
"""

from dataclasses import replace
from typing import Annotated, Any, Protocol, TypeVar

import mlx.core as mx

from autotune import stock
from autotune.errors import AutotuneError
from autotune.ops import accuracy
from autotune.ops.arrays import Array, normal
from autotune.ops.fields import OMIT_DEFAULT, Flag
from autotune.ops.problem import Problem, words

P = TypeVar("P", bound=Problem)

UnitOffset = Annotated[Flag, OMIT_DEFAULT]


class Normed(Protocol):
    """A problem that may have a norm."""

    @property
    def dtype(self) -> str: ...

    @property
    def norm(self) -> float | None: ...

    @property
    def unit_offset(self) -> bool: ...


def check_norm(problem: Normed) -> None:
    if problem.unit_offset and not problem.norm:
        raise AutotuneError("unit_offset belongs to a norm, so give the norm's epsilon too")


def norm_text(problem: Normed) -> str:
    """Describe the norm for a problem's `kind`. The text is empty if it has none."""
    return words(problem.norm and f"norm={problem.norm:g}", "unit-offset" * problem.unit_offset)


def without_offset(problem: P) -> P:
    """Give the problem that is left if `1 + weight` is computed first. Any other is unchanged."""
    plain: dict[str, Any] = {"unit_offset": False}
    return replace(problem, **plain) if getattr(problem, "unit_offset", False) else problem


def norm_weight(problem: Normed, length: int) -> Array | None:
    """Declare the norm's weight, drawn so that it scales by about 1."""
    draw = normal(0.25, mean=1.0 - problem.unit_offset)
    return Array((length,), problem.dtype, draw) if problem.norm else None


def stock_norm(problem: Normed, x: mx.array, weight: mx.array | None) -> mx.array:
    """Apply the problem's norm, if it has one, in stock MLX."""
    return stock.rms_norm(x, _scale(problem, weight), problem.norm) if problem.norm else x


def float64_norm(problem: Normed, x: accuracy.Matrix, weight: mx.array | None) -> accuracy.Matrix:
    """Apply the problem's norm, if it has one, in float64."""
    return accuracy.rms_norm(x, _scale(problem, weight), problem.norm) if problem.norm else x


def _scale(problem: Normed, weight: mx.array | None) -> mx.array:
    assert weight is not None
    return 1.0 + weight if problem.unit_offset else weight
