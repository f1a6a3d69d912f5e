import numpy as np
import pytest

from autotune import AutotuneError, classify
from autotune.ops.formats import Quantization
from autotune.ops.matmul.problem import Epilogue, Matmul


@pytest.mark.parametrize(
    ("shape", "region"),
    [
        ((1, 4096, 4096), "gemv"),
        ((512, 1, 4096), "gemv"),
        ((2, 64, 16384), "skinny"),
        ((4, 1024, 14336), "skinny"),
        ((16, 4096, 4096), "skinny"),
        ((17, 1024, 14336), "split_k"),
        ((64, 64, 16384), "split_k"),
        ((64, 64, 64), "steel"),
        ((512, 4096, 4096), "steel"),
        ((2048, 2048, 65536), "steel"),
        (np.array([4, 8, 8]), "skinny"),
    ],
)
def test_regions(shape, region):
    assert classify(*shape) == region


@pytest.mark.parametrize("size", [0, -1, 2.5, "4", None, 2**31])
def test_classify_refuses_what_is_no_size(size):
    with pytest.raises(AutotuneError, match="N must be"):
        classify(4, size, 8)


def test_m_is_exact_to_16_and_then_in_octaves():
    ranges = [Matmul(m, 8, 8).size_range for m in (1, 16, 17, 32, 33, 500, 512)]
    assert ranges == [(1, 1), (16, 16), (17, 32), (17, 32), (33, 64), (257, 512), (257, 512)]
    assert Matmul(300, 8, 8).key == Matmul(512, 8, 8).key != Matmul(513, 8, 8).key


def test_the_bytes_of_a_quantized_weight_include_its_scales():
    assert Matmul(4, 14336, 4096, quantization=Quantization()).weight_bytes == 33_030_144
    assert Matmul(4, 2, 32, quantization=Quantization(4, 16, "nvfp4")).weight_bytes == 36


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"dtype": "int8"}, "dtype"),
        ({"layout": "tn", "quantization": Quantization()}, "nt or nn"),
        ({"group": (60, 60)}, "add up"),
        ({"group": (100, 28), "epilogue": Epilogue(activation="swiglu")}, "equal widths"),
        ({"precision": "extended"}, "float32"),
    ],
)
def test_an_impossible_problem_is_named(fields, cause):
    with pytest.raises(AutotuneError, match=cause):
        Matmul(4, 128, 128, **fields)
