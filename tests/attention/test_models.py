"""Models of mlx-lm, patched, with every attention of a step run by the Metal kernel."""

import mlx.core as mx
import pytest
from mlx_lm.models import cache, llama

import autotune
from autotune.dispatch import dispatcher
from autotune.ops.attention.problem import Attention
from autotune.patching import hooks
from tests import winners
from tests.attention import cases
from tests.metal.conftest import backend  # noqa: F401

pytestmark = pytest.mark.metal
CACHES = {
    "plain": cache.KVCache,
    "rotating": lambda: cache.RotatingKVCache(12),
    "quantized": lambda: cache.QuantizedKVCache(64, 4),
    "padded": lambda: cache.BatchKVCache([0, 5]),
    "padded and rotating": lambda: cache.BatchRotatingKVCache(19, [0, 5]),
}


@pytest.mark.parametrize("kind", CACHES)
def test_logits_match_stock(backend, db, kind):  # noqa: F811
    mx.random.seed(0)
    model = llama.Model(llama.ModelArgs("llama", 64, 1, 64, 4, 1e-5, 50, 64, None, 2))
    tokens = mx.random.randint(0, 50, (2, 22))

    def steps():
        held = [CACHES[kind]()]
        model(tokens[:, :17], cache=held)
        logits = [model(tokens[:, a:b], cache=held) for a, b in ((17, 20), (20, 21), (21, 22))]
        return mx.concatenate(logits, axis=1)

    with hooks.counting():
        read = dispatcher.meter()
        wanted = steps()
        problems = [each for each in read() if isinstance(each, Attention) and not each.prompt]
    points = (cases.points(problem, backend)[0] for problem in problems)
    made = [
        winners.made_up(problem, "metal_attention", backend, **point)
        for problem, point in zip(problems, points, strict=True)
    ]
    winners.store(db, *made, backend=backend)
    autotune.patch()
    try:
        read = dispatcher.meter()
        found = steps()
    finally:
        autotune.unpatch()
    assert sum(t.tuned for problem, t in read().items() if isinstance(problem, Attention)) == 3
    assert mx.allclose(found, wanted, atol=1e-4)
