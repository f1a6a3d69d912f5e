"""Times a product as a model meets it: in a chain where each call waits for the one before."""

import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import cycle, islice
from statistics import median
from typing import Any, NamedTuple, TypeVar

import mlx.core as mx

from autotune import stock
from autotune.backends import cuda
from autotune.backends.backend import Backend
from autotune.operands import Weight
from autotune.problem import Config, cdiv
from autotune.runtime.guard import Call
from autotune.search.stage import Stage

Name = TypeVar("Name")
# Takes one sample, and returns microseconds per product.
Sampler = Callable[[], float]

SECONDS = 0.004
_MOST_LINKS = 48
# Few distinct lengths, so that MLX finds each chain's graph in its cache.
_LENGTHS = (1, 4, 16, _MOST_LINKS)
# The device's clock sees no wait for the host, so a far shorter sample is as good.
_DEVICE_SHARE = 3
# Several chains make a sample, so that the host prepares one while the device runs another.
_LEAST_CHAINS = 4


class Contender(NamedTuple):
    """A way to run the stage's problem.

    Attributes:
        compiled: Whether the chain is compiled. If not, the host's cost of each call counts too.
        on_device: Read the device's own clock where there is one. A chain of short products
            waits on the host, and by the host's clock all fast kernels look alike.
        seconds: How long a sample should last: far longer than the wait that ends it.
    """

    config: Config
    call: Call
    compiled: bool = True
    on_device: bool = False
    seconds: float = SECONDS


Timer = Callable[[Stage, Contender], Sampler]


def chain_timer(stage: Stage, contender: Contender) -> Sampler:
    """A warm sampler over the stage's rotating weights. Its times include the chain's link."""
    pool = cycle(stage.pool)

    def chain(x: mx.array, keep: mx.array, weights: Sequence[Sequence[Weight]]) -> mx.array:
        for group in weights:
            outputs = contender.call(*stage.operands._replace(x=x, weights=tuple(group)).arrays)
            x = _link(x, keep, outputs)
        return x

    # An extended product's baseline runs in NumPy, which cannot be traced.
    compiled = contender.compiled and not stage.problem.extended
    if contender.on_device and compiled and has_clock(stage.backend):
        return _device_sampler(stage, chain, pool, contender.seconds * 1e6 / _DEVICE_SHARE)
    run = stock.compile(chain) if compiled else chain

    def sample(links: int, chains: int) -> float:
        batches = [list(islice(pool, links)) for _ in range(chains)]
        steps = [partial(run, weights=batch) for batch in batches]
        return _run_steps(steps, stage.operands.x) / (links * chains)

    seconds = min(contender.seconds, stage.backend.limits.batch_seconds)
    return _calibrated(sample, seconds * 1e6)


def has_clock(backend: Backend) -> bool:
    return backend.name == "cuda" and not backend.simulated


def link_us(backend: Backend) -> float:
    """The time of a chain's link with no product between."""

    @stock.compile
    def chain(x: mx.array, keep: mx.array) -> mx.array:
        for _ in range(_MOST_LINKS):
            x = _link(x, keep, [x])
        return x

    x = mx.ones((4, 4096 if backend.target == mx.gpu else 64), mx.bfloat16)
    return median(_run_steps([chain] * 8, x) for _ in range(7)) / (8 * _MOST_LINKS)


def interleave(samplers: Mapping[Name, Sampler], rounds: int) -> dict[Name, list[float]]:
    """Samples of each, in a new order every round, so that drift and heat favour none."""
    samples: dict[Name, list[float]] = {name: [] for name in samplers}
    for _ in range(rounds):
        for name in random.sample(list(samplers), len(samplers)):
            samples[name].append(samplers[name]())
    return samples


def _link(x: mx.array, keep: mx.array, outputs: Sequence[mx.array]) -> mx.array:
    """`x` again, by way of one element of each output. Only a data dependency orders GPU work."""
    for y in outputs:
        x = mx.where(keep, x, y[(slice(1),) * y.ndim])
    return x


def _run_steps(steps: Sequence[Callable[[mx.array, mx.array], mx.array]], x: mx.array) -> float:
    keep = _keep()
    mx.eval(keep, x)
    began = time.perf_counter()
    for step in steps:
        x = step(x, keep)
        mx.async_eval(x)
    mx.eval(x)
    return (time.perf_counter() - began) * 1e6


def _device_sampler(
    stage: Stage, chain: Callable[..., mx.array], pool: Iterator[Sequence[Weight]], target_us: float
) -> Sampler:
    """One chain between two readings of the clock. MLX launches them together, as one graph."""
    clock = _clock(stage.backend)

    @stock.compile
    def timed(x: mx.array, keep: mx.array, zero: mx.array, weights: list[Any]) -> mx.array:
        # The reading is given x's dtype, so that the link can wait for it without a cast.
        began = clock([x, zero], [(16,)], x.dtype, (), (1, 1))
        end = chain(_link(x, keep, began), keep, weights)
        return clock([end, *began], [(1,)], mx.uint64, (), (1, 1))[0]

    fixed = stage.operands.x, _keep(), mx.zeros(4, mx.uint64)
    mx.eval(fixed)

    def sample(links: int) -> float:
        return float(timed(*fixed, list(islice(pool, links))).item()) / 1e3 / links

    sample(1)
    estimate = sample(1)
    links = max((n for n in _LENGTHS if n * estimate <= target_us), default=1)
    sample(links)
    return partial(sample, links)


@cache
def _clock(backend: Backend) -> cuda.Kernel:
    return cuda.build(backend, "cuda/clock.cu", {}, threads=1)


def _keep() -> mx.array:
    """A true that the compiler cannot see. A lone scalar would live in the host's memory."""
    return mx.ones(16, mx.bool_)[:1]


def _calibrated(sample: Callable[[int, int], float], target_us: float) -> Sampler:
    """Choose how many products make a sample. The runs that decide it are the warm-up."""
    links = chains = 1
    estimate = sample(1, 1)
    # A product that alone outlasts many samples needs no second look, and no more warming.
    if estimate < 50 * target_us:
        for _ in range(2):
            estimate = sample(links, chains)
            products = max(1, round(target_us / estimate))
            fitting = [n for n in _LENGTHS if n * _LEAST_CHAINS <= products]
            links = max(fitting, default=1)
            chains = cdiv(products, links)
            sample(links, 1)
    return partial(sample, links, chains)
