"""Gives the least time that a device's limits allow a problem, and which limit sets it."""

from dataclasses import dataclass

from autotune.ops.problem import Problem

# A timed link is two launches, and a rewrite or an epilogue may add as many again.
_LAUNCHES = 4


@dataclass(frozen=True, slots=True)
class Ceilings:
    """Bytes moved a second, dense FLOP/s, and one tiny dependent launch."""

    bandwidth: float
    flops: float
    launch_us: float

    def memory_us(self, problem: Problem) -> float:
        return problem.moved_bytes / self.bandwidth * 1e6

    def floor_us(self, problem: Problem) -> float:
        return max(self.memory_us(problem), problem.flops / self.flops * 1e6)

    def bound(self, problem: Problem, time_us: float = 0.0) -> str:
        """Name the limit. A problem that takes as long as many launches is not bound by them."""
        if self.floor_us(problem) < self.launch_us and time_us < _LAUNCHES * self.launch_us:
            return "launch"
        return "memory" if self.floor_us(problem) == self.memory_us(problem) else "compute"


# Orders of magnitude for a mid-range device, to label a shape that has not been measured.
TYPICAL = {
    "metal": Ceilings(bandwidth=2e11, flops=6e12, launch_us=5.0),
    "cuda": Ceilings(bandwidth=2e12, flops=3e14, launch_us=5.0),
    "cpu": Ceilings(bandwidth=2e10, flops=1e11, launch_us=10.0),
}
