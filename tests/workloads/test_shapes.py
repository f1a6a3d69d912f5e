import mlx.core as mx
import numpy as np
import pytest

from autotune.errors import AutotuneError
from autotune.ops.formats import Quantization
from autotune.ops.matmul.problem import Epilogue, Matmul
from autotune.workloads.rows import as_problem
from autotune.workloads.values import parse_dtype, parse_ms, parse_shape


@pytest.mark.parametrize(
    "text",
    ["4x4096x128", "4X4096X128", "4,4096,128", " (4, 4096, 128) ", "4 \u00d7 4,096 \u00d7 128"],
)
def test_shapes(text):
    assert parse_shape(text) == (4, 4096, 128)


@pytest.mark.parametrize(
    "text",
    ["", "4x0", "4x0x4", "4x-1x4", "4x4x4x4", "4xx4", "4.5x4x4", "4,4,096,8", "1x1x" + "9" * 5000],
)
def test_bad_shapes(text):
    with pytest.raises(AutotuneError, match="shape") as raised:
        parse_shape(text)
    assert len(str(raised.value)) < 200


def test_dtypes():
    assert {parse_dtype(t) for t in ("bf16", "BFloat16", "torch.bfloat16", mx.bfloat16)} == {
        "bfloat16"
    }
    assert {parse_dtype(t) for t in ("half", " FP16 ", "mlx.core.float16")} == {"float16"}
    assert {parse_dtype(t) for t in ("fp32", "float", np.dtype("float32"))} == {"float32"}
    with pytest.raises(AutotuneError, match="unknown dtype 'float64'; choose from"):
        parse_dtype("float64")


@pytest.mark.parametrize(
    "text, ms",
    [
        ("1-8,512", [*range(1, 9), 512]),
        ("512, 3 - 4,3", [3, 4, 512]),
        ("15-100", [15, 16, 32, 64, 100]),
        ("20-30", [30]),
        ("1073741824-2147483647", [2**30, 2**31 - 1]),
    ],
)
def test_lists_of_m(text, ms):
    assert parse_ms(text) == ms


@pytest.mark.parametrize("text", ["", "0", "-4", "8-1", "1-", "1,,2", "1-2-3", "all"])
def test_bad_lists_of_m(text):
    with pytest.raises(AutotuneError, match="M"):
        parse_ms(text)


def test_problems_in_every_form():
    plain = Matmul(4, 64, 128)
    forms = (
        plain,
        "4x64x128",
        [4, 64, 128],
        np.array([4, 64, 128]),
        {"M": "4", "n": 64.0, "k": 128},
    )
    assert {as_problem(form) for form in forms} == {plain}
    full = {"shape": "4x64x128", "dtype": mx.float16, "mode": "MXFP4", "bias": True, "calls": 9}
    assert as_problem(full) == Matmul(
        4, 64, 128, "float16", "nt", Quantization(4, 32, "mxfp4"), epilogue=Epilogue(bias=True)
    )


@pytest.mark.parametrize(
    "value",
    [
        4,
        None,
        (4, 4),
        (True, 4, 4),
        (4.5, 4, 4),
        b"abc",
        {"m": 4},
        {"shape": "4x4x4", "dtpye": "half"},
    ],
)
def test_bad_problems(value):
    with pytest.raises(AutotuneError):
        as_problem(value)
