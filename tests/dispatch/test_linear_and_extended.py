import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from autotune import AutotuneError, explain, extended_matmul, tuned_linear
from autotune.ops.formats import Quantization
from autotune.ops.matmul.problem import Epilogue, Matmul
from tests.dispatch.forcing import assert_close, counting, force_any, normal

M, N, K = 4, 24, 128
ACTIVATIONS = {None: lambda y: y, "relu": nn.relu, "gelu": nn.gelu, "silu": nn.silu}


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("packing", [None, Quantization(8, 32)], ids=str)
def test_bias_then_activation_then_residual(db, activation, packing):
    x, w, bias, residual = normal(1, M, K), normal(N, K) / 8, normal(N), normal(1, M, N)
    keywords = {"activation": activation, "residual": residual}
    dense = w
    if packing:
        w = mx.quantize(w, **packing.keywords)
        dense = mx.dequantize(*w, **packing.keywords)
        keywords |= packing.keywords
    want = ACTIVATIONS[activation](x @ dense.T + bias) + residual
    assert_close(tuned_linear(x, w, bias, **keywords), want)
    assert explain(x, w, bias=bias, **keywords).kernel == "stock"

    epilogue = Epilogue(True, activation, True)
    force_any(db, Matmul(M, N, K, "float16", quantization=packing, epilogue=epilogue))
    with counting(tuned=1):
        assert_close(tuned_linear(x, w, bias, **keywords), want)
    assert explain(x, w, bias=bias, **keywords).kernel != "stock"


def test_with_no_fused_winner_the_plain_winner_still_runs(db):
    force_any(db, Matmul(M, N, K, "float16", quantization=Quantization()))
    x, (q, scales, biases) = normal(M, K), mx.quantize(normal(N, K))
    with counting(tuned=1, fallback=1):
        got = tuned_linear(x, q, scales=scales, biases=biases, activation="relu")
    assert_close(got, nn.relu(mx.quantized_matmul(x, q, scales, biases)))


def test_a_residual_that_broadcasts_is_left_to_mlx(db):
    force_any(db, Matmul(M, N, K, "float16", epilogue=Epilogue(residual=True)))
    x, w, residual = normal(M, K), normal(N, K), normal(3, 1, N)
    assert mx.array_equal(tuned_linear(x, w, residual=residual), x @ w.T + residual)


@pytest.mark.parametrize(
    ("keywords", "cause"), [({"activation": "tanh"}, "tanh"), ({"bits": 4}, "needs its scales")]
)
def test_bad_arguments_are_named(keywords, cause):
    with pytest.raises(AutotuneError, match=cause):
        tuned_linear(normal(M, K), normal(N, K), **keywords)


def extended_error(pair, want):
    assert [part.dtype for part in pair] == [mx.float32] * 2
    got = np.array(pair[0]).astype(np.float64) + np.array(pair[1])
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def test_extended_matmul_takes_arrays_and_its_own_pairs():
    rng = np.random.default_rng(0)
    a, b, c = rng.normal(size=(9, 4096)), rng.normal(size=(4096, 7)), rng.normal(size=(7, 3))
    pair = extended_matmul(a, b)
    assert extended_error(pair, a @ b) < 1e-13
    assert extended_error(extended_matmul(pair, c), a @ b @ c) < 1e-13


@pytest.mark.gpu
def test_extended_matmul_on_the_gpu(db):
    force_any(db, Matmul(70, 90, 4096, "float32", "nn", precision="extended"))
    rng = np.random.default_rng(0)
    for a, b in (
        (draw(size=(70, 4096)), draw(size=(4096, 90))) for draw in (rng.normal, rng.random)
    ):
        with counting(tuned=1):
            assert extended_error(extended_matmul(a, b), a @ b) <= 1e-12


@pytest.mark.parametrize(
    ("a", "cause"),
    [
        (np.ones((2, 4)), "cannot multiply"),
        (np.ones(3), "must be a matrix"),
        (np.ones((2, 3), np.float32), "float64 NumPy array"),
        (np.full((2, 3), 1e300), "outside the range"),
        (np.full((2, 3), 1e-300), "outside the range"),
        ((mx.ones((2, 3)), mx.ones((1, 3))), "one shape"),
    ],
)
def test_extended_matmul_names_what_is_wrong(a, cause):
    with pytest.raises(AutotuneError, match=cause):
        extended_matmul(a, np.ones((3, 2)))


def test_extended_matmul_of_empty_matrices():
    high, low = extended_matmul(np.ones((2, 0)), np.ones((0, 3)))
    assert high.tolist() == low.tolist() == [[0.0] * 3] * 2
