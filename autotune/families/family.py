"""Defines what a kind of candidate declares: its space, its legality and its plan."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import mlx.core as mx

from autotune.backends.backend import Backend
from autotune.ops.problem import Problem

Params = Mapping[str, int]
# From an operation's operands to lazy outputs. The size is read from the operands: one plan serves
# every size of its problem's range without compiling again.
Plan = Callable[[Any], list[mx.array]]


def _always_legal(problem: Problem, params: Params, backend: Backend) -> None:
    return None


def _no_guesses(problem: Problem, backend: Backend) -> Iterable[Params]:
    return ()


def _no_scratch(problem: Problem, params: Params) -> int:
    return 0


@dataclass(frozen=True, eq=False)
class Family:
    """A kernel template or a rewrite. The registry finds each that a back end's folder defines.

    Every function is handed `problem.compiled`, whose size is the top of the range. None may be
    a closure, because a family is pickled to reach the child process.

    Attributes:
        name: Unique over all back ends; it is what the store keeps.
        regions: Where this family is tried before the others.
        space: The values of each parameter. Keep the product under some 20,000 points.
        why_unsupported: Why the family cannot run a problem on a back end at all, or None.
        plan: Builds the kernels, and returns the function that launches them. It touches no array.
        why_illegal: Why one point of the space is illegal or pointless there, or None.
        first_guesses: Points worth trying first, best guess first. Illegal ones are passed over.
        scratch_bytes: Temporary memory for one call.
        sources: Its files under kernels/. A rewrite has none.
        operation: The name of the one operation that it serves. It is offered no other's problems.
        features: The `Problem.features` that it serves.
        aligned_as_stock: It only passes its arrays, or whole rows of them, to the function that
            stock passes them to. A misaligned view fails both alike, so it is not tried on one.
    """

    name: str
    regions: frozenset[str]
    space: Mapping[str, tuple[int, ...]]
    why_unsupported: Callable[[Any, Backend], str | None]
    plan: Callable[[Any, Params, Backend], Plan]
    why_illegal: Callable[[Any, Params, Backend], str | None] = _always_legal
    first_guesses: Callable[[Any, Backend], Iterable[Params]] = _no_guesses
    scratch_bytes: Callable[[Any, Params], int] = _no_scratch
    sources: tuple[str, ...] = ()
    _: KW_ONLY
    operation: str
    features: frozenset[str] = frozenset()
    aligned_as_stock: bool = False
