from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from autotune import backends
from autotune.measure import inputs
from autotune.ops.accuracy import WrongResult
from autotune.ops.formats import Quantization
from autotune.ops.matmul import expression, reference, verification
from autotune.ops.matmul.operands import random_operands
from autotune.ops.matmul.problem import Epilogue, Matmul
from tests.quantized_cases import FORMATS, extreme_operands

LARGE = Matmul(40, 700, 64)


def verify(problem, spoil=lambda outputs, operands: outputs):
    backend = backends.current()
    held = inputs.build(problem, replace(backend, limits=replace(backend.limits, cache_bytes=1)))
    outputs = spoil(expression.evaluate(problem, held.operands), held.operands)
    return verification.verify(problem, held.operands, outputs)


@pytest.mark.parametrize(
    "problem",
    [
        *(replace(LARGE, layout=layout) for layout in ("nn", "nt", "tn", "tt")),
        Matmul(1, 1, 1, "float16"),
        replace(LARGE, batch=3, epilogue=Epilogue(True, "gelu", True)),
        replace(LARGE, group=(400, 150, 150), epilogue=Epilogue(bias=True)),
        replace(LARGE, group=(350, 350), epilogue=Epilogue(activation="swiglu")),
        Matmul(3, 256, 64, "float32", "nn", Quantization(4, 32)),
        Matmul(3, 201, 48, "float32", quantization=Quantization(4, 16, "nvfp4")),
        Matmul(40, 200, 64, "float32", "nn", precision="extended"),
    ],
    ids=str,
)
def test_a_right_result_passes(problem):
    assert verify(problem) < 8e-3


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_any_one_element_off_by_a_standard_deviation_fails(dtype):
    rng = np.random.default_rng(0)
    for row, column in [(0, 0), (39, 699), *rng.integers(0, (40, 700), (8, 2)).tolist()]:

        def spoil(outputs, operands, row=row, column=column):
            outputs[0][row, column] += mx.std(outputs[0])
            return outputs

        with pytest.raises(WrongResult):
            verify(replace(LARGE, dtype=dtype), spoil)


def test_the_last_output_of_a_group_is_checked_too():
    def spoil(outputs, operands):
        outputs[2][20, 77] = float("nan")
        return outputs

    with pytest.raises(WrongResult):
        verify(replace(LARGE, group=(400, 150, 150)), spoil)


@pytest.mark.parametrize(
    "spoil",
    [lambda ys, _: [ys[0].astype(mx.float32)], lambda ys, _: [ys[0][None]], lambda ys, _: ys * 2],
)
def test_a_wrong_shape_or_dtype_fails(spoil):
    with pytest.raises(WrongResult, match="returned"):
        verify(LARGE, spoil)


def test_tf32_accuracy_fails_where_stock_does_not_use_it():
    def rounded(outputs, operands):
        x = operands.x.astype(mx.float16).astype(mx.float32)
        return [x @ operands.weights[0].values.T]

    with pytest.raises(WrongResult, match="relative error"):
        verify(Matmul(1, 700, 64, "float32"), rounded)


def test_partial_sums_in_half_precision_fail():
    def sloppy(outputs, operands):
        x, w = operands.x, operands.weights[0].values
        return [sum(x[:, k : k + 8] @ w[:, k : k + 8].T for k in range(0, 4096, 8))]

    with pytest.raises(WrongResult):
        verify(Matmul(2, 64, 4096), sloppy)


def test_an_extended_result_without_its_low_part_fails():
    problem = Matmul(9, 9, 64, "float32", "nn", precision="extended")
    with pytest.raises(WrongResult):
        verify(problem, lambda outputs, _: [outputs[0], outputs[1] * 0])


@pytest.mark.parametrize("packing", FORMATS, ids=str)
@pytest.mark.parametrize("make", [random_operands, extreme_operands])
def test_our_decoder_agrees_with_mlx(packing, make):
    [weight] = make(Matmul(1, 6, 256, "float32", quantization=packing), 0).weights
    theirs = mx.dequantize(*weight[:3], dtype=mx.float32, **packing.keywords)
    np.testing.assert_allclose(reference.decode(weight, packing), np.array(theirs), atol=1e-7)
