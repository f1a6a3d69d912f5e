"""What neighbouring problems and shipped winners say about where to look first."""

from dataclasses import dataclass
from functools import cache
from math import inf

from autotune import locations
from autotune.backends.device import Device
from autotune.ops.problem import Problem
from autotune.results import STOCK, Config, Entry
from autotune.store.database import Store
from autotune.store.imports import read_export

_MOST_HINTS = 6
_RUNNERS_UP = 4
# With half or twice the rows, the ranking shifts, but nothing makes up a factor of two.
_NEAR, _HOPELESS = 1.0, 2.0


@dataclass(frozen=True, slots=True)
class Hints:
    """Configs to try first. None is trusted: the study keeps only the legal ones.

    Attributes:
        shipped: The shipped result for this very device and problem, which may be stock.
        distance: Doublings of M to the nearest kernel that won here with the same weights.
        hopeless: Configs that lost badly at that M, if it is near.
    """

    configs: tuple[Config, ...]
    shipped: Config | None = None
    distance: float = inf
    hopeless: frozenset[Config] = frozenset()


@cache
def shipped_winners(backend: str) -> tuple[Entry, ...]:
    files = sorted((locations.DB / "seeds" / backend).glob("*.json"))
    return tuple(winner for file in files for winner in read_export(file).winners)


def gather(problem: Problem, device: Device, store: Store) -> Hints:
    every = shipped_winners(device.backend)
    exact = (w.config for w in every if w.device == device and w.problem.key == problem.key)
    if (shipped := next(exact, None)) and shipped != STOCK:
        return Hints((shipped,), shipped)
    seeds = [w for w in every if w.config != STOCK]
    stored = [w for w in store.entries(device) if w.config != STOCK]
    alike = [w for w in (*stored, *seeds) if problem.distance(w.problem) < inf]
    alike.sort(key=lambda winner: problem.distance(winner.problem))
    configs = [winner.config for winner in alike]
    others = [w.problem for w in stored if w.problem.key != problem.key]
    same_weights = [other for other in others if other.same_weights(problem)]
    nearest = min(same_weights, key=problem.distance, default=None)
    if nearest is None or problem.distance(nearest) > _NEAR:
        return Hints(_first(configs), shipped)
    times = {t.config: t.time_us for t in store.trials(device, nearest) if t.time_us}
    ranked = sorted(times, key=times.__getitem__)
    hopeless = frozenset(c for c in ranked if times[c] > _HOPELESS * times[ranked[0]])
    configs[1:1] = [config for config in ranked[:_RUNNERS_UP] if config not in hopeless]
    return Hints(_first(configs), shipped, problem.distance(nearest), hopeless)


def _first(configs: list[Config]) -> tuple[Config, ...]:
    return tuple(dict.fromkeys(configs))[:_MOST_HINTS]
