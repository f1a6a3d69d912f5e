"""A step is rebuilt from its graph where that is possible, and otherwise runs again."""

import mlx.core as mx
import pytest

from autotune import compiler as fusion

REBUILT = {
    "arithmetic": lambda x: -1 * (x - 2) ** 2 - mx.divide(3, mx.minimum(x, 0.5)),
    "activations": lambda x: mx.tanh(mx.erf(x)) - mx.sigmoid(x),
    "in place": lambda x: x.__copy__().__iadd__(1).__imul__(x),
    "cast": lambda x: x.astype(mx.float16),
    "slice": lambda x: x[1:, ::2, 1:3],
    "axes": lambda x: mx.swapaxes(x[:, None, :1].squeeze(2), 0, 2),
    "flattened": lambda x: mx.unflatten(x.flatten(1), 1, (2, 6)),
    "broadcast": lambda x: mx.broadcast_to(x, (2, 2, 3, 4)),
    "intercepted": lambda x: mx.take_along_axis(x, mx.array([[[3, 0]]]), 2).sum(axis=1),
    "an input": lambda x: x,
}
RUN_AGAIN = {
    "unknown": mx.cos,
    "backward": lambda x: x[:, ::-1],
    "floor": lambda x: (9 * x).astype(mx.uint32) // 2,
    "two outputs": lambda x: mx.split(x, 2)[1],
}


@pytest.mark.parametrize("name", [*REBUILT, *RUN_AGAIN])
def test_the_result_is_the_steps_own(name):
    formula, runs = (REBUILT | RUN_AGAIN)[name], []

    def step(x):
        runs.append(x)
        return [formula(x)]

    x = mx.random.uniform(shape=(2, 3, 4))
    [found] = fusion.lowered(step, [x], {})(x)
    assert found.dtype == formula(x).dtype and mx.array_equal(found, formula(x))
    assert len(runs) == (1 if name in REBUILT else 2)


def test_a_graph_is_not_rebuilt_for_other_shapes():
    def step(x):
        return [x[:2] * x.size]

    memo = {}
    for x in (mx.ones(3), mx.ones(5)):
        assert fusion.lowered(step, [x], memo)(x)[0].tolist() == [x.size] * 2
