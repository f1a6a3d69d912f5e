"""Winners of neighbouring problems, and shipped ones, to try before anything else."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from math import log2

from autotune import locations
from autotune.problem import STOCK, Config, Problem
from autotune.results import Device, Winner
from autotune.store.imports import read_export

_MOST_HINTS = 4
# A winner for half or twice the rows is usually within a few percent of the best.
_NEAR = 1.0


@dataclass(frozen=True, slots=True)
class Hints:
    """`shipped`: the first is a shipped winner for this very device and problem.

    `near`: a winner is known for the same weights and a similar M.
    """

    configs: tuple[Config, ...]
    shipped: bool
    near: bool


@cache
def shipped_winners(backend: str) -> tuple[Winner, ...]:
    files = sorted((locations.DB / "seeds" / backend).glob("*.json"))
    return tuple(winner for file in files for winner in read_export(file).winners)


def gather(problem: Problem, device: Device, stored: Iterable[Winner]) -> Hints:
    seeds = [w for w in shipped_winners(device.backend) if w.config != STOCK]
    exact = [w.config for w in seeds if w.device == device and w.problem.key == problem.key]
    if exact:
        return Hints((exact[0],), shipped=True, near=True)
    alike = [
        winner
        for winner in (*stored, *seeds)
        if winner.config != STOCK and _kind(winner.problem) == _kind(problem)
    ]
    alike.sort(key=lambda winner: _distance(winner.problem, problem))
    near = any(
        winner.device == device
        and replace(winner.problem, m=problem.m) == problem
        and 0 < _distance(winner.problem, problem) <= _NEAR
        for winner in alike
    )
    configs = tuple(dict.fromkeys(winner.config for winner in alike))
    return Hints(configs[:_MOST_HINTS], shipped=False, near=near)


def _kind(problem: Problem) -> tuple[object, ...]:
    """What decides which kernels apply. An epilogue hardly moves the best tile."""
    return problem.item_bytes, problem.layout, problem.quantization, problem.precision


def _distance(one: Problem, other: Problem) -> float:
    sizes = ((one.m, other.m, 1), (one.n, other.n, 2), (one.k, other.k, 2))
    return sum(weight * abs(log2(a / b)) for a, b, weight in sizes)
