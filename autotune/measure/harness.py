"""Bundles a back end with its families and timer, each of which a test can replace."""

from collections.abc import Callable
from dataclasses import dataclass

from autotune import backends
from autotune.backends.backend import Backend
from autotune.families import digest, registry
from autotune.families.family import Family
from autotune.measure import timing
from autotune.measure.calibration import measure
from autotune.ops.ceilings import Ceilings
from autotune.ops.problem import Problem
from autotune.results import Config


@dataclass(frozen=True)
class Harness:
    """A back end with the means to measure it. It is pickled, so its functions are module-level.

    Attributes:
        timer: Gives a sampler of one contender's time. Replays and simulators bring their own.
        ceilings: Measures the device's bandwidth, arithmetic rate and launch cost.
        trial_seconds: The least time allowed to a trial; slow problems are given more.
    """

    backend: Backend
    families: tuple[Family, ...]
    timer: timing.Timer = timing.chain_timer
    ceilings: Callable[[Backend], Ceilings] = measure
    trial_seconds: float = 60.0

    def family(self, name: str) -> Family:
        return next(family for family in self.families if family.name == name)

    def digest(self, problem: Problem, config: Config) -> str:
        return digest.of(self.family(config.family), problem, config, self.backend)


def for_backend(backend: Backend | None = None) -> Harness:
    """Make the harness with all of a back end's families; by default, this machine's."""
    backend = backend or backends.current()
    return Harness(backend, tuple(registry.for_backend(backend.name).values()))
