"""Describes the device that a family plans for: its identity, software and limits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from autotune.backends.device import Device, Environment

Shape = tuple[int, ...]


class CompileError(RuntimeError):
    """A kernel's source was refused by the device's compiler."""


@dataclass(frozen=True, slots=True)
class Limits:
    """Sizes that bound a launch or a measurement.

    Attributes:
        memory_bytes: What MLX may allocate.
        cache_bytes: The last-level cache, which timed weights must not fit in.
        shared_bytes: Threadgroup or shared memory for one group.
        threads: Threads in one group.
        batch_seconds: The longest that one submission may keep the device busy.
    """

    memory_bytes: int
    cache_bytes: int
    shared_bytes: int = 0
    threads: int = 0
    batch_seconds: float = float("inf")


@dataclass(frozen=True, slots=True)
class Backend:
    """A device, its software and its limits. It is pickled to reach the child process.

    Attributes:
        launcher: Takes each `Launch` in place of the device, and returns its outputs. This is
            how a simulator plugs in; its arrays live on the CPU.
        poison: Fill kernel outputs with NaN first, so that an unwritten element shows.
    """

    device: Device
    environment: Environment
    limits: Limits
    launcher: Callable[[Any], list[mx.array]] | None = None
    poison: bool = False

    @property
    def name(self) -> str:
        return self.device.backend

    @property
    def simulated(self) -> bool:
        return self.launcher is not None

    @property
    def target(self) -> mx.DeviceType:
        """Where MLX runs this back end's work."""
        return mx.cpu if self.name == "cpu" or self.simulated else mx.gpu
