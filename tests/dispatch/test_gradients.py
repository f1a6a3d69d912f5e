"""The gradient of x is a product too: it is dispatched, and recordings see it."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers
import pytest

import autotune
from autotune import tuned_matmul, tuned_quantized_matmul
from autotune.ops.formats import Quantization
from autotune.ops.matmul.problem import Matmul
from autotune.workloads.files import read_workload
from tests.dispatch.forcing import assert_close, counting, force_any, normal

M, N, K = 4, 64, 128


@pytest.mark.parametrize("forward_too", [True, False])
@pytest.mark.parametrize("packing", [None, Quantization()], ids=["dense", "quantized"])
@pytest.mark.parametrize("compiled", [False, True])
def test_the_backward_product_takes_its_winner(db, packing, forward_too, compiled):
    forward, back = (
        Matmul(M, N, K, "float16", "nt", packing),
        Matmul(M, K, N, "float16", "nn", packing),
    )
    force_any(db, back, *[forward] * forward_too)
    x, w = normal(1, M, K), normal(N, K) / 8
    q = mx.quantize(w)
    ours, theirs = (lambda x: tuned_matmul(x, w.T)), (lambda x: x @ w.T)
    if packing:
        ours, theirs = (
            lambda x, f=f: f(x, *q) for f in (tuned_quantized_matmul, mx.quantized_matmul)
        )
    got, want = (mx.grad(lambda x, f=f: f(x).square().mean()) for f in (ours, theirs))
    with counting(tuned=1 + forward_too, fallback=1 - forward_too):
        assert_close((mx.compile(got) if compiled else got)(x), want(x))
    with counting(tuned=forward_too, fallback=1 - forward_too):
        assert_close(ours(x), theirs(x))


def test_the_backward_product_of_a_biased_layer_leaves_out_the_bias(db):
    force_any(db, Matmul(M, K, N, "float16", "nn"))
    x, w, c = normal(M, K), normal(N, K) / 8, normal(N)
    got, want = (
        mx.grad(lambda x, f=f: f(c, x, w.T).square().mean())
        for f in (autotune.tuned_addmm, mx.addmm)
    )
    with counting(tuned=1, fallback=1):
        assert_close(got(x), want(x))


@pytest.mark.parametrize(("mode", "part"), [("affine", 0), ("mxfp4", 0), ("mxfp4", 1)])
def test_the_gradient_of_an_integer_part_raises_as_stocks_does(db, mode, part):
    force_any(db, Matmul(M, N, K, "float16", quantization=Quantization.of(None, None, mode)))
    x, parts = normal(M, K), mx.quantize(normal(N, K), mode=mode)

    def error(product):
        with pytest.raises((RuntimeError, ValueError)) as raised:
            mx.grad(lambda *parts: product(x, *parts, mode=mode).sum(), part)(*parts)
        return repr(raised.value)

    with counting(tuned=1):
        assert error(tuned_quantized_matmul) == error(mx.quantized_matmul)


def test_a_vector_has_its_gradient_though_stock_has_none_for_the_scales(db):
    force_any(db, Matmul(1, N, K, "float16", quantization=Quantization()))
    arrays = normal(K), *mx.quantize(normal(N, K))

    def gradient(product, index):
        return mx.grad(lambda *arrays: product(*arrays).sum(), index)(*arrays)

    with counting(tuned=2):
        got = gradient(tuned_quantized_matmul, 0)
        for product in (tuned_quantized_matmul, mx.quantized_matmul):
            with pytest.raises(ValueError, match="flatten"):
                gradient(product, 2)
    with mx.stream(mx.cpu):
        want = gradient(mx.quantized_matmul, 0)
    assert_close(got, want)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("winners", [0, 1, 2])
def test_a_training_step_is_recorded_both_ways(db, tmp_path, compiled, winners):
    packing = Quantization()
    frozen, back = (
        Matmul(M, N, K, "float32", "nt", packing),
        Matmul(M, K, N, "float32", "nn", packing),
    )
    force_any(db, *[back, frozen][:winners])
    model = nn.Sequential(nn.Linear(32, K, bias=False), nn.QuantizedLinear(K, N, bias=False))
    optimizer, x = optimizers.SGD(0.01), mx.ones((M, 32))
    optimizer.init(model.trainable_parameters())
    with autotune.record(tmp_path / "calls.json"):
        gradients = nn.value_and_grad(model, lambda x: model(x).sum())

        def step(x):
            loss, found = gradients(x)
            optimizer.update(model, found)
            return loss

        state = [model.state, optimizer.state]
        mx.eval((mx.compile(step, state, state) if compiled else step)(x), state)
    dense = [Matmul(M, K, 32, "float32"), Matmul(M, 32, K, "float32", "nn")]
    assert read_workload(tmp_path / "calls.json") == dict.fromkeys([frozen, back, *dense], 1)
