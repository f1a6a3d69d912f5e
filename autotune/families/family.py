"""What one kind of candidate declares: its space, its legality and its launch plan."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import mlx.core as mx

from autotune.backends.backend import Backend
from autotune.operands import Operands
from autotune.problem import Problem
from autotune.regions.classifier import Region

Params = Mapping[str, int]
# Lazy outputs, shaped as `operands.output_shapes` says. M is read from the operands: one plan
# serves every M of its problem's range without compiling again.
Plan = Callable[[Operands], list[mx.array]]


def _always_legal(problem: Problem, params: Params, backend: Backend) -> None:
    return None


def _no_seeds(problem: Problem, backend: Backend) -> Iterable[Params]:
    return ()


def _no_scratch(problem: Problem, params: Params) -> int:
    return 0


def _no_text() -> str:
    return ""


@dataclass(frozen=True, eq=False)
class Family:
    """A module in a back end's folder under `families` exposes one of these as `FAMILY`.

    Every function is handed `problem.key`, whose M is the top of the range. They are
    module-level functions, because a family is pickled to reach the child process.

    Attributes:
        name: Unique over all back ends; it is what the store keeps.
        regions: Where this family is tried before the others.
        space: The values of each parameter. Keep the product under some 20,000 points.
        refusal: Why the family cannot run a problem on a back end at all, or None.
        plan: Builds the launch. It may compile, and it touches no array.
        objection: Why one point of the space is illegal or pointless there, or None.
        seeds: Points worth trying first, best guess first. Illegal ones are passed over.
        scratch_bytes: Temporary memory for one call.
        sources: Files under kernels/. A change to them, or to the module, makes winners stale.
        borrowed_text: Source read from elsewhere at run time, which counts as `sources` do.
    """

    name: str
    regions: frozenset[Region]
    space: Mapping[str, tuple[int, ...]]
    refusal: Callable[[Problem, Backend], str | None]
    plan: Callable[[Problem, Params, Backend], Plan]
    objection: Callable[[Problem, Params, Backend], str | None] = _always_legal
    seeds: Callable[[Problem, Backend], Iterable[Params]] = _no_seeds
    scratch_bytes: Callable[[Problem, Params], int] = _no_scratch
    sources: tuple[str, ...] = ()
    borrowed_text: Callable[[], str] = _no_text
