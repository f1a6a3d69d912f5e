"""What the timer runs. How long that takes is for the benchmarks."""

from dataclasses import replace

import mlx.core as mx
import pytest

from autotune import backends
from autotune.measure import dependency, inputs, timing
from autotune.ops import ceilings
from autotune.ops.matmul import expression
from autotune.ops.matmul.problem import Matmul
from autotune.results import STOCK

PROBLEM = Matmul(3, 65, 131, "float16")


def test_weights_rotate_past_the_cache_and_each_call_takes_the_last_link():
    backend = backends.current()
    limits = replace(backend.limits, cache_bytes=4 * PROBLEM.weight_bytes)
    held, seen = inputs.build(PROBLEM, replace(backend, limits=limits)), []

    def call(x, w):
        seen.append((x, w))
        return expression.stock_call(PROBLEM)(x, w)

    sample = timing.chain_timer(held, timing.Contender(STOCK, call, compiled=False))
    assert all(sample() > 0 for _ in range(12))
    assert held.past_cache
    assert len({id(w) for _, w in seen[-12:]}) == len(held.pool) == 12
    assert all(mx.array_equal(x, held.operands.x) for x, _ in seen)


def test_a_link_keeps_the_shape_and_dtype_of_x_whatever_the_outputs():
    x, outputs = mx.ones((6, 2), mx.float16), [mx.ones((6, 1, 2, 4)), mx.ones(3, mx.uint32)]
    linked = dependency.for_backend(backends.current())(x, outputs)
    assert (linked.shape, linked.dtype) == (x.shape, x.dtype)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_compiled_link_returns_x_and_needs_every_output(count):
    link, x = dependency.for_backend(backends.current()), mx.arange(393).reshape(3, 131) / 7
    outputs = [mx.ones((3, 5)) * index for index in range(count)]
    assert mx.array_equal(mx.compile(link)(x, outputs), x)
    for index in range(count):
        # A compiled function may not reach an array that it was not given, if it needs it.
        given = [y + 1 for y in outputs]
        with pytest.raises(ValueError, match="uncaptured"):
            mx.compile(lambda x, y, given=given: link(x, given))(x, given[index])


def test_a_shape_is_bound_by_launch_memory_or_compute():
    limits = ceilings.Ceilings(bandwidth=3e12, flops=7e14, launch_us=4.0)
    shapes = [Matmul(1, 64, 64), Matmul(4, 4096, 4096), Matmul(4096, 4096, 4096)]
    assert [limits.bound(problem) for problem in shapes] == ["launch", "memory", "compute"]
    assert [limits.bound(shapes[0], time_us) for time_us in (9.0, 500.0)] == ["launch", "memory"]
    assert limits.floor_us(shapes[1]) == pytest.approx(2 * (4096**2 + 8 * 4096) / 3e6)


@pytest.mark.gpu
def test_the_device_clock_gives_a_time():
    held = inputs.build(PROBLEM, backends.current())
    contender = timing.Contender(STOCK, expression.stock_call(PROBLEM), on_device=True)
    assert 0 < timing.chain_timer(held, contender)() < 1e9


@pytest.mark.parametrize(("gaps_us", "held"), [(0, False), (30, True)])
def test_the_stream_is_held_only_where_the_device_would_wait_for_the_host(
    monkeypatch, gaps_us, held
):
    backend, waits = backends.current(), []
    link = dependency.for_backend(backend)

    def compiled(timed):
        def run(x, wait, weights):
            timed(x, wait, weights)
            waits.append(wait[0].item() > 1e3 * timing._SHORTEST_HOLD_US)
            return mx.array([1000 * len(weights) * (2 + gaps_us * (not waits[-1]))])

        return run

    monkeypatch.setattr(dependency, "for_backend", lambda backend: link)
    monkeypatch.setattr(dependency, "has_clock", lambda backend: True)
    monkeypatch.setattr(dependency, "start_clock", lambda backend, x, wait: wait)
    monkeypatch.setattr(dependency, "nanoseconds", lambda backend, x, since: since)
    monkeypatch.setattr("autotune.stock.compile", compiled)
    monkeypatch.setattr(timing, "_SLOW_HOST", 0)
    monkeypatch.setattr(timing, "_HOLD_MARGIN", 1e9)
    contender = timing.Contender(STOCK, expression.stock_call(PROBLEM), on_device=True)
    assert timing.chain_timer(inputs.build(PROBLEM, backend), contender)() == 2
    assert waits[-1] == held


@pytest.mark.gpu
def test_a_hold_lasts_as_long_as_it_is_told():
    backend, x = backends.current(), mx.zeros(4, mx.uint64)
    began = dependency.start_clock(backend, x, x)
    ended = dependency.start_clock(backend, began, x + 2_000_000)
    assert dependency.nanoseconds(backend, ended, began).item() >= 2_000_000
