"""A route serves a range of M as far as it was verified, and a new M costs no more than an old."""

import gc
import tracemalloc

import mlx.core as mx
import mlx.nn as nn
import pytest

from autotune import backends, tuned_matmul, tuned_quantized_matmul
from autotune.dispatch import dispatcher, route, tuned, wrapping
from autotune.families import legality, registry
from autotune.ops.formats import Quantization
from autotune.ops.matmul import calls
from autotune.ops.matmul.problem import Matmul
from autotune.patching import hooks
from tests import winners
from tests.dispatch.forcing import assert_close, counting, force_any, normal

N, K = 24, 128


@pytest.mark.slow
def test_misses_are_read_once_a_range_and_take_no_more_memory(monkeypatch):
    layers = [nn.Linear(K, N), nn.Linear(K, N, False), nn.QuantizedLinear(K, N)]
    w, reads, read = normal(N, K), [], calls.read
    monkeypatch.setattr(calls, "read", lambda *given: reads.append(1) or read(*given))

    def kept(sizes):
        for m in sizes:
            x = mx.zeros((1, m, K))
            _ = [layer(x) for layer in layers], mx.addmm(x[..., :N], x, w.T.astype(x.dtype))
        gc.collect()
        return tracemalloc.get_traced_memory()[0], len(reads), len(dispatcher.counts())

    tracemalloc.start()
    try:
        with hooks.counting():
            before, after = kept(range(2049, 2060)), kept(range(2060, 2400))
            for m in range(17, 3000):
                tuned_matmul(mx.zeros((m, K)), w.T)
            assert max(map(len, dispatcher.routes.values())) <= 2048
    finally:
        tracemalloc.stop()
    assert after[1:] == before[1:] and after[0] - before[0] < 2**14


def test_only_a_weight_that_no_winner_takes_is_counted_by_its_shape_alone(db, monkeypatch):
    monkeypatch.setattr(wrapping, "_COUNTED_MISSES", 3)
    multiply = wrapping.wrapper(tuned.MATMUL, tuned._matmul)
    force_any(db, Matmul(4, N, K, "float16"))
    served, idle = normal(N, K), normal(N + 8, K)

    def missed(w, m=2):
        read = dispatcher.meter()
        for _ in range(5):
            assert_close(multiply(normal(m, K), w, transpose_b=True), normal(m, K) @ w.T)
        return {getattr(key, "n", key): tally.fallback for key, tally in read().items()}

    assert missed(idle) == {N + 8: 4, f"no winner takes a weight stored as {N + 8}x{K}": 1}
    assert (missed(served), missed(served, 4)) == ({N: 5}, {N: 0})
    with hooks.counting():
        assert list(missed(idle)) == [N + 8]
    force_any(db, Matmul(2, N + 8, K, "float16"))
    assert missed(idle) == {N + 8: 0}


def test_a_winner_keeps_a_bounded_number_of_traces(db, monkeypatch):
    monkeypatch.setattr(route, "_MOST_TRACES", 4)
    problem, w = Matmul(32, N, K, "float16"), normal(N, K)
    force_any(db, problem)
    runs = []
    with counting(tuned=16):
        for m in range(17, 33):
            assert_close(tuned_matmul(normal(m, K), w, transpose_b=True), normal(m, K) @ w.T)
            runs.append(next(iter(dispatcher.routes[tuned.MATMUL].values())).run)
    assert len(set(runs)) == 5


@pytest.mark.parametrize("packing", [None, Quantization()], ids=["dense", "quantized"])
def test_heads_under_a_leading_axis_of_one_are_a_batch_for_every_family(db, packing):
    problem, backend = Matmul(4, N, K, "float16", quantization=packing, batch=3), backends.current()
    x, w = normal(1, 3, 4, K), normal(3, N, K)
    q = mx.quantize(w)

    def ours(x):
        return tuned_quantized_matmul(x, *q) if packing else tuned_matmul(x, w.swapaxes(1, 2))

    def theirs(x):
        return mx.quantized_matmul(x, *q) if packing else x @ w.swapaxes(1, 2)

    families = registry.serving(backend.name, "matmul").values()
    points = {f.name: next(legality.legal_points(f, problem, backend), None) for f in families}
    assert any(point is not None for point in points.values())
    for name, point in points.items():
        if point is not None:
            winners.force(db, problem, name, **point)
            with counting(tuned=1, fallback=2):
                for given in (x, mx.concatenate([x, x]), x[:, :1]):
                    assert_close(ours(given), theirs(given))
