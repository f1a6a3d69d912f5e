"""Describes one kernel call as data, and runs it on Metal, on CUDA or in a simulator."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import mlx.core as mx

from autotune.backends.backend import Backend, Shape


class Launch(NamedTuple):
    """One call of a kernel.

    Attributes:
        inputs: The arrays, exactly as the kernel is handed them.
        scalars: The numbers that it is passed by value.
        shapes, dtypes: Those of its outputs.
        grid: How many groups of `kernel.threads` run along each of two axes.
    """

    kernel: "Kernel"
    inputs: list[mx.array]
    scalars: Sequence[float]
    shapes: Sequence[Shape]
    dtypes: list[mx.Dtype]
    grid: tuple[int, int]


class Kernel(ABC):
    """Source with its constants filled in, from `metal.build` or `cuda.build`.

    Attributes:
        threads: The threads in one group.
        views: Whether inputs keep their strides. Otherwise MLX copies any that is not dense.
    """

    backend: Backend
    name: str
    threads: int
    views: bool

    def __call__(
        self,
        inputs: Sequence[mx.array],
        shapes: Sequence[Shape],
        dtype: mx.Dtype | tuple[mx.Dtype, ...],
        scalars: Sequence[float],
        grid: tuple[int, int],
    ) -> list[mx.array]:
        """Launch the kernel, and return its lazy outputs. One dtype serves them all."""
        dtypes = list(dtype) if type(dtype) is tuple else [dtype] * len(shapes)
        # A named tuple's own constructor is Python code, which every eager launch would pay for.
        return run(tuple.__new__(Launch, (self, self.adapt(inputs), scalars, shapes, dtypes, grid)))

    @abstractmethod
    def adapt(self, inputs: Sequence[mx.array]) -> list[mx.array]:
        """Return the arrays that this back end must be handed for these inputs."""

    @abstractmethod
    def arguments(self, call: Launch) -> dict[str, Any]:
        """Return all that MLX is told about a launch, by the names of MLX's parameters."""

    @abstractmethod
    def submit(self, call: Launch) -> list[mx.array]:
        """Add a launch to MLX's graph."""


Collected = list[tuple[Launch, list[mx.array]]]
Launcher = Callable[[Launch], list[mx.array]]
# What takes this thread's launches in place of their back ends.
_diverted: ContextVar[Launcher | None] = ContextVar("diverted", default=None)


def run(launch: Launch) -> list[mx.array]:
    """Return a launch's lazy outputs. Every kernel of ours is launched here."""
    kernel = launch.kernel
    return (_diverted.get() or kernel.backend.launcher or kernel.submit)(launch)


@contextmanager
def _diverting(launcher: Launcher | None) -> Iterator[None]:
    """Give this thread's launches to `launcher` within the block, or with None to the device.

    A function under `mx.compile` makes its launches only while it is traced.
    """
    token = _diverted.set(launcher)
    try:
        yield
    finally:
        _diverted.reset(token)


@contextmanager
def collecting(launcher: Launcher | None = None) -> Iterator[Collected]:
    """List each launch that this thread makes in the block, with its outputs."""
    collected: Collected = []

    def collect(launch: Launch) -> list[mx.array]:
        with _diverting(launcher):
            collected.append((launch, outputs := run(launch)))
        return outputs

    with _diverting(collect):
        yield collected


def dry_run(launch: Launch) -> list[mx.array]:
    """Return zeros. With this as its launcher, a plan compiles nothing and can be exported."""
    return list(map(mx.zeros, launch.shapes, launch.dtypes))


def contiguous(array: mx.array, backend: Backend) -> mx.array:
    """Call `mx.contiguous` for a plan. MLX cannot export it, so a dry run leaves it out."""
    return mx.stop_gradient(array) if backend.launcher is dry_run else mx.contiguous(array)
