"""Times a call as a model meets it: in a chain where each call waits for the one before."""

import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import cycle, islice
from statistics import median
from typing import NamedTuple, TypeVar

import mlx.core as mx

from autotune import stock
from autotune.backends.backend import Backend
from autotune.dispatch import transforms
from autotune.measure import dependency
from autotune.measure.inputs import Inputs
from autotune.ops.operation import Call
from autotune.ops.problem import cdiv
from autotune.results import Config

Name = TypeVar("Name")
# Takes one sample, and returns microseconds per call.
Sampler = Callable[[], float]
# All of a call's arrays but the first.
Weights = Sequence[mx.array]
Chain = Callable[[mx.array, Sequence[Weights]], mx.array]

# Few distinct lengths, so that MLX finds each chain's graph in its cache.
_LENGTHS = (1, 4, 16, 48)
# Several chains make a sample, so that the host prepares one while the device runs another.
_LEAST_CHAINS = 4
# MLX launches up to 100 kernels as one graph, so that most chains of this length need no long hold.
_LONGEST_CLOCKED = 16
# A longer hold is tried if issuing takes this share of a chain, and kept if its time then falls.
_SLOW_HOST, _HELD_GAIN = 0.5, 0.97
# The host's pace varies from one sample to the next.
_HOLD_MARGIN, _LONGEST_HOLD_US = 1.5, 20_000.0
# Even one graph starts to run while the driver is still submitting it.
_SHORTEST_HOLD_US = 150.0
# The device's clock sees no wait for the host, so a far shorter sample is as good.
_DEVICE_SHARE = 3
# An Apple GPU lowers its clock when it is idle, as it is while Metal compiles.
_WARM_SECONDS = {"metal": 0.04}


class Contender(NamedTuple):
    """A way to run the inputs' problem.

    Attributes:
        compiled: Whether the chain is compiled. If not, the host's cost of each call counts too.
        on_device: Read the device's own clock where there is one. A chain of short calls
            waits on the host, and by the host's clock all fast kernels look alike.
        bare: Leave out a plan's gradient rules, as a replayed step does.
        seconds: How long a sample should last: far longer than the wait that ends it.
    """

    config: Config
    call: Call
    compiled: bool = True
    on_device: bool = False
    bare: bool = False
    seconds: float = 0.004


Timer = Callable[[Inputs, Contender], Sampler]


def chain_timer(inputs: Inputs, contender: Contender) -> Sampler:
    """Make a warm sampler over the rotating weights. Its times include the chain's link."""
    pool = cycle([operands.arrays[1:] for operands in inputs.pool])
    link = dependency.for_backend(inputs.backend)

    def chain(x: mx.array, weights: Sequence[Weights]) -> mx.array:
        with transforms.bare_plans() if contender.bare else nullcontext():
            for group in weights:
                x = link(x, contender.call(x, *group))
        return x

    target_us = 1e6 * min(contender.seconds, inputs.backend.limits.batch_seconds)
    if not contender.compiled or not inputs.problem.traceable:
        return _by_the_host(inputs, chain, pool, target_us)
    if contender.on_device and dependency.has_clock(inputs.backend):
        return _by_the_device(inputs, chain, pool, target_us / _DEVICE_SHARE)
    return _by_the_host(inputs, stock.compile(chain), pool, target_us)


def link_us(backend: Backend) -> float:
    """Time a chain's link with no call between, by the host's clock."""
    link, length, chains = dependency.for_backend(backend), 16, 24

    @stock.compile
    def chain(x: mx.array) -> mx.array:
        for _ in range(length):
            x = link(x, [x])
        return x

    x = mx.ones((4, 4096 if backend.target == mx.gpu else 64), mx.bfloat16)
    return median(_run([chain] * chains, x) for _ in range(7)) / (chains * length)


def warm_up(backend: Backend, sampler: Sampler) -> None:
    """Keep the device busy for long enough that it runs at its full speed."""
    until = time.monotonic() + _WARM_SECONDS.get(backend.name, 0)
    while time.monotonic() < until:
        sampler()


def interleave(samplers: Mapping[Name, Sampler], rounds: int) -> dict[Name, list[float]]:
    """Sample each in a new order every round, so that drift and heat favour none."""
    samples: dict[Name, list[float]] = {name: [] for name in samplers}
    for _ in range(rounds):
        for name in random.sample(list(samplers), len(samplers)):
            samples[name].append(samplers[name]())
    return samples


def _run(steps: Sequence[Callable[[mx.array], mx.array]], x: mx.array) -> float:
    mx.eval(x)
    began = time.perf_counter()
    for step in steps:
        x = step(x)
        mx.async_eval(x)
    mx.eval(x)
    return (time.perf_counter() - began) * 1e6


def _by_the_host(
    inputs: Inputs, chain: Chain, pool: Iterator[Weights], target_us: float
) -> Sampler:
    """Make a sampler that reads the host's clock. Sizing its samples also warms it up."""

    def step(weights: Sequence[Weights], x: mx.array) -> mx.array:
        return chain(x, weights)

    def sample(length: int, chains: int) -> float:
        steps = [partial(step, list(islice(pool, length))) for _ in range(chains)]
        return _run(steps, inputs.operands.arrays[0]) / (length * chains)

    length = chains = 1
    for _ in range(2):
        # The first run of each length compiles it.
        sample(length, 1)
        calls = max(1, round(target_us / sample(length, chains)))
        if calls == 1:
            return partial(sample, 1, 1)
        length = max((n for n in _LENGTHS if n * _LEAST_CHAINS <= calls), default=1)
        chains = cdiv(calls, length)
    sample(length, 1)
    return partial(sample, length, chains)


def _by_the_device(
    inputs: Inputs, chain: Chain, pool: Iterator[Weights], target_us: float
) -> Sampler:
    """Make a sampler that runs one chain between two readings of the device's clock.

    MLX launches a chain of many kernels or large arrays in several pieces, and the device may wait
    for the host between them. Where it does, the stream is held until all have been issued.
    """
    backend, link = inputs.backend, dependency.for_backend(inputs.backend)

    @stock.compile
    def timed(x: mx.array, wait: mx.array, weights: Sequence[Weights]) -> mx.array:
        began = dependency.start_clock(backend, x, wait)
        return dependency.nanoseconds(backend, chain(link(x, [began]), weights), began)

    def run(length: int, wait: mx.array) -> tuple[float, float]:
        """Return the device's microseconds for a call, and the host's to issue the chain."""
        elapsed = timed(inputs.operands.arrays[0], wait, list(islice(pool, length)))
        began = time.perf_counter()
        mx.async_eval(elapsed)
        issuing = time.perf_counter() - began
        return float(elapsed.item()) / 1e3 / length, 1e6 * issuing

    wait = _wait(_SHORTEST_HOLD_US)
    run(1, wait)
    most = min(target_us / max(run(1, wait)[0], 1.0), _LONGEST_CLOCKED)
    if (length := max((n for n in _LENGTHS if n <= most), default=1)) > 1:
        run(length, wait)
    free_us, issuing_us = run(length, wait)
    if issuing_us > _SLOW_HOST * free_us * length:
        hold = _wait(min(_HOLD_MARGIN * issuing_us, _LONGEST_HOLD_US))
        if run(length, hold)[0] < _HELD_GAIN * free_us:
            wait = hold
    return lambda: run(length, wait)[0]


def _wait(microseconds: float) -> mx.array:
    wait = mx.full(4, round(1e3 * microseconds), mx.uint64)
    mx.eval(wait)
    return wait
