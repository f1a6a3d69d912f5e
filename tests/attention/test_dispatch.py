"""`tuned_attention` and its hooks, with a stored winner: our kernel on a GPU, else a stand-in."""

import gc
from contextlib import suppress
from dataclasses import replace

import mlx.core as mx
import pytest
from mlx_lm.models import base, cache

import autotune
from autotune import AutotuneError, backends, stock, tuned_attention
from autotune.dispatch import dispatcher
from autotune.families import registry
from autotune.families.family import Family
from autotune.ops.attention import calls
from autotune.ops.attention import stock as stock_attention
from autotune.ops.attention.operands import random_operands
from autotune.ops.attention.problem import Attention
from tests import winners
from tests.attention import cases
from tests.dispatch.forcing import assert_close, counting, normal

ONE = Attention(4, 2, 64, 100, dtype="float16")
FOUR = replace(ONE, rows=4, causal=True)


def _plan(problem, params, backend):
    """It has no gradient, as a kernel has none."""
    return lambda call: [mx.stop_gradient(stock_attention.attend(call))]


STAND_IN = Family("stand_in", frozenset(), {}, lambda *_: None, _plan, operation="attention")


@pytest.fixture
def force(db, monkeypatch):
    backend = backends.current()
    if backend.name == "cpu":
        monkeypatch.setitem(registry.for_backend("cpu"), STAND_IN.name, STAND_IN)

    def store(*problems):
        name = cases.family(backend).name
        made = (winners.made_up(p, name, **cases.points(p, backend)[0]) for p in problems)
        winners.store(db, *made)

    yield store
    autotune.unpatch()


def arrays(rows=1, keys=100):
    k, v = (normal(1, 2, 256 * (keys // 256 + 1), 64, seed=seed) for seed in (1, 2))
    return normal(1, 4, rows, 64), k[:, :, :keys], v[:, :, :keys]


def same_as_stock(*given, **options):
    assert_close(tuned_attention(*given, **options), stock.attention(*given, **options))


def test_a_winner_serves_its_range_and_no_other_call(force):
    force(FOUR)
    with counting(3):
        for rows, keys in ((4, 100), (2, 4), (3, 1024)):
            same_as_stock(*arrays(rows, keys), scale=0.125, mask="causal")
    with counting(0, 5):
        for rows, keys in ((5, 100), (4, 3), (4, 1025), (17, 100)):
            same_as_stock(*arrays(rows, keys), scale=0.125, mask="causal")
        same_as_stock(*arrays(4), scale=0.125)


def test_calls_that_share_an_entry_keep_their_own_scale_and_window(force):
    force(replace(FOUR, window=9))
    with counting(4):
        for scale, window in ((0.125, 9), (0.5, 9), (0.5, 2), (-1, 50)):
            same_as_stock(*arrays(4), scale=scale, window_size=window, mask="causal")


def test_masks_and_sinks(force):
    force(replace(ONE, mask="boolean", sinks=True), replace(ONE, mask="additive"))
    with counting(2, 1):
        same_as_stock(*arrays(), scale=0.1, mask=mx.arange(100) > 40, sinks=normal(4))
        same_as_stock(*arrays(), scale=0.1, mask=normal(4, 1, 100))
        same_as_stock(*arrays(), scale=0.1, mask=mx.arange(100) % 3)


def test_mixed_dtypes_are_promoted_and_a_scale_may_be_an_array(force):
    force(replace(ONE, dtype="float32", mask="additive"), ONE)
    q, k, v = arrays()
    with counting(4):
        for scale in (mx.array(0.125), mx.array(0.5)):
            same_as_stock(q.astype(mx.float32), k, v, scale=scale, mask=normal(100))
            same_as_stock(q, k, v, scale=scale)


def test_a_growing_cache_keeps_nothing_for_each_length(force, monkeypatch):
    force(FOUR)
    q, k, v = arrays(2, 1024)

    def grow(lengths):
        for keys in lengths:
            tuned_attention(q, k[:, :, :keys], v[:, :, :keys], scale=0.125, mask="causal")
        gc.collect()
        routes = sum(map(len, dispatcher.routes.values()))
        return routes, len(dispatcher.counts()), mx.get_active_memory()

    with counting(400):
        first = grow(range(600, 610))
        monkeypatch.setattr(calls, "read", None)
        assert grow(range(610, 1000)) == first


@pytest.mark.parametrize(
    "change",
    [
        {"k": normal(1, 3, 100, 64)},
        {"k": normal(2, 100, 64)},
        {"k": None},
        {"mask": normal(99)},
        {"mask": normal(100, dtype=mx.float32)},
        {"mask": "sparse"},
        {"sinks": normal(3)},
        {"window_size": 0},
        {"scale": "0.125"},
        {"colour": "red"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_bad_call_raises_what_stock_raises(force, change):
    force(ONE, replace(ONE, mask="additive"), replace(ONE, sinks=True))
    given = dict(zip("qkv", arrays(), strict=True), scale=0.125)
    for known in ({}, {"mask": normal(100)}, {"sinks": normal(4)}):
        tuned_attention(**given, **known)
    errors = []
    for function in (tuned_attention, stock.attention):
        with pytest.raises((TypeError, ValueError)) as raised:
            function(**given | change)
        errors.append((raised.type, str(raised.value).partition("Invoked")[0]))
    assert errors[0] == errors[1]


def test_fewer_values_than_keys_reach_no_kernel(force):
    """Stock's fused kernels do not check this, so on a GPU it raises nothing."""
    force(ONE)
    q, k, v = arrays()
    with counting(1, 1), suppress(ValueError):
        tuned_attention(q, k, v, scale=0.125)
        tuned_attention(q, k, v[:, :, :99], scale=0.125)


def test_transforms_follow_stock(force):
    force(FOUR)
    given = arrays(4)

    def results(attend):
        def loss(*given):
            return attend(*given, scale=0.125, mask="causal").square().sum()

        batched = mx.vmap(loss)(*(mx.stack([a, 2 * a]) for a in given))
        return *mx.grad(loss, (0, 1, 2))(*given), mx.compile(loss)(*given), batched

    wanted = results(stock.attention)
    with counting(3):
        found = results(tuned_attention)
    for ours, theirs in zip(found, wanted, strict=True):
        assert_close(ours, theirs)


def test_a_stream_is_honoured(force):
    force(ONE)
    with counting(1):
        same_as_stock(*arrays(), scale=0.125, stream=mx.new_stream(mx.default_device()))


@pytest.mark.parametrize("packing", [None, cases.Q8], ids=str)
def test_patch_routes_the_caches_of_mlx_lm(force, packing):
    force(replace(ONE, quantization=packing))
    held = cache.QuantizedKVCache(64, 8) if packing else cache.KVCache()
    q, k, v = arrays()
    keys, values = held.update_and_fetch(k, v)
    whole = [mx.dequantize(*a, bits=8) if packing else a for a in (keys, values)]
    own = base.quantized_scaled_dot_product_attention
    autotune.patch()
    with counting(1):
        found = base.scaled_dot_product_attention(q, keys, values, held, 0.125, None)
    autotune.unpatch()
    assert_close(found, stock.attention(q, *whole, scale=0.125))
    assert base.quantized_scaled_dot_product_attention is own
    assert mx.fast.scaled_dot_product_attention is stock.attention


def test_a_replay_gets_a_plan_for_any_batch_or_none(force):
    bounded = replace(FOUR, bounded=True)
    force(bounded)
    call = random_operands(replace(bounded, batch=3, keys=256), 0)
    assert_close(dispatcher.plan(calls.read(call))(*call.arrays)[0], stock_attention.attend(call))
    assert dispatcher.plan(calls.read(call._replace(window=255))) is None
    with pytest.raises(AutotuneError):
        calls.read(call._replace(bounds=call.bounds[:2]))
