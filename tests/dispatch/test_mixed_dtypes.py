"""Mixed dtypes pose the problem that MLX promotes them to, and give stock's dtype and values."""

from itertools import product

import mlx.core as mx
import mlx.nn as nn
import pytest

import autotune
from autotune import stock
from autotune.dispatch import dispatcher
from autotune.ops.formats import Quantization
from autotune.ops.matmul.problem import Epilogue, Matmul
from autotune.workloads.files import read_workload
from tests.dispatch.forcing import also_on_gpu, assert_close, counting, force_any, normal

M, N, K = 4, 24, 128
FLOATS = (mx.float16, mx.bfloat16, mx.float32)
DENSE = Matmul(M, N, K, "float32")
BIASED = Matmul(M, N, K, "float32", epilogue=Epilogue(bias=True))
PACKED = Matmul(M, N, K, "float32", quantization=Quantization())


@also_on_gpu
@pytest.mark.parametrize("order", [1, -1])
def test_every_mix_takes_the_float32_winner_and_no_narrow_call_does(db, order):
    force_any(db, DENSE, BIASED, PACKED)
    w, c = normal(N, K), normal(N)
    q, scales, biases = mx.quantize(w)
    for first, second, third in [*product(FLOATS, repeat=3)][::order]:
        x = normal(M, K, dtype=first)
        pairs = [
            (autotune.tuned_matmul, stock.matmul, (x, w.astype(second).T)),
            (autotune.tuned_addmm, stock.addmm, (c.astype(third), x, w.astype(second).T)),
            (
                autotune.tuned_quantized_matmul,
                stock.quantized_matmul,
                (x, q, scales.astype(second), biases.astype(third)),
            ),
        ]
        for ours, theirs, arrays in pairs:
            wanted = theirs(*arrays)
            wide = wanted.dtype == mx.float32
            # A key leaves out most dtypes, so this call may meet the route of another mix.
            assert_close(ours(*arrays), wanted)
            dispatcher.forget_routes()
            with counting(tuned=wide, fallback=not wide):
                assert_close(ours(*arrays), wanted)


def test_gradients_have_the_dtypes_and_values_of_stocks(db):
    force_any(db, DENSE)
    x, w = normal(M, K, dtype=mx.float32), normal(N, K, dtype=mx.bfloat16)

    def gradients(matmul):
        return mx.grad(lambda x, w: matmul(x, w.T).square().mean(), (0, 1))(x, w)

    with counting(tuned=1):
        found = gradients(autotune.tuned_matmul)
    for got, want in zip(found, gradients(stock.matmul), strict=True):
        assert_close(got, want)


def test_a_wider_residual_does_not_widen_the_product(db):
    force_any(db, Matmul(M, N, K, "float32", epilogue=Epilogue(residual=True)))
    x, w, residual = normal(M, K), normal(N, K), normal(M, N, dtype=mx.float32)
    with counting(tuned=0, fallback=2):
        found = autotune.tuned_linear(x, w, residual=residual)
    assert mx.array_equal(found, x @ w.T + residual)


def test_a_recording_lists_the_promoted_problems(tmp_path):
    """Float32 activations meet bfloat16 scales, and bfloat16 activations a float32 adapter."""
    layer, adapter = nn.QuantizedLinear(K, 40, bias=False), normal(8, K, dtype=mx.float32)
    layer.set_dtype(mx.bfloat16)
    with autotune.record(tmp_path / "calls.json"):
        for dtype in (mx.bfloat16, mx.float32, mx.float32):
            layer(normal(M, K, dtype=dtype))
        normal(M, K, dtype=mx.bfloat16) @ adapter.T
    assert read_workload(tmp_path / "calls.json") == {
        Matmul(M, 40, K, "bfloat16", quantization=Quantization()): 1,
        Matmul(M, 40, K, "float32", quantization=Quantization()): 2,
        Matmul(M, 8, K, "float32"): 1,
    }
