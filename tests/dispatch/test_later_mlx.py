"""An argument that a later MLX adds turns tuning off only in the calls that use it."""

import inspect
import textwrap

import mlx.core as mx
import mlx.nn as nn
import pytest

import autotune
from autotune import stock
from autotune.dispatch.wrapping import dispatching
from autotune.ops.attention import calls as attention
from autotune.ops.formats import Quantization
from autotune.ops.matmul import calls
from autotune.ops.matmul.problem import Matmul
from tests.dispatch.forcing import assert_close, counting, force_any, normal

DEFAULTS = (True, 64, 4, "affine")


def later(
    x,
    w,
    /,
    scales,
    biases=None,
    transpose=True,
    group_size=None,
    bits=None,
    mode="affine",
    global_scale=None,
    *,
    stream=None,
):
    y = stock.quantized_matmul(x, w, scales, biases, transpose, group_size, bits, mode)
    return y if global_scale is None else global_scale * y


@pytest.fixture
def arrays(db):
    force_any(db, Matmul(4, 24, 128, "float16", quantization=Quantization()))
    yield normal(4, 128), *mx.quantize(normal(24, 128))
    autotune.unpatch()


@pytest.mark.parametrize("by_name", [True, False])
def test_left_at_none_it_keeps_the_winner_and_otherwise_it_reaches_mlx(arrays, by_name):
    hook, plain = dispatching(calls.QUANTIZED, later), later(*arrays)

    def call(value):
        return hook(*arrays, global_scale=value) if by_name else hook(*arrays, *DEFAULTS, value)

    assert_close(call(None), plain)
    with counting(tuned=2, fallback=1):
        assert_close(call(None), plain)
        assert_close(call(3), 3 * plain)
        assert_close(call(None), plain)


def test_a_misspelt_argument_raises_even_at_none(arrays):
    autotune.tuned_quantized_matmul(*arrays)
    for _ in range(2):
        with pytest.raises(TypeError, match="incompatible function arguments"):
            autotune.tuned_quantized_matmul(*arrays, groupsize=None)


def test_a_layer_whose_code_passes_a_new_argument_keeps_its_own_code(arrays, monkeypatch):
    """The new code uses no new attribute or global, only a new keyword and a new string."""
    own = nn.QuantizedLinear.__call__
    added = 'mode=self.mode, global_scale=self.get("global_scale"),'
    source = textwrap.dedent(inspect.getsource(own)).replace("mode=self.mode,", added)
    scope = dict(own.__globals__)
    exec(f"class QuantizedLinear:\n{textwrap.indent(source, ' ')}", scope)
    newer = scope["QuantizedLinear"].__call__
    assert set(newer.__code__.co_names) == set(own.__code__.co_names)
    monkeypatch.setattr(nn.QuantizedLinear, "__call__", newer)
    autotune.patch()
    assert nn.QuantizedLinear.__call__ is newer
    assert mx.quantized_matmul is not stock.quantized_matmul


def test_a_python_function_whose_parameters_have_moved_is_left_alone():
    def moved(queries, q_keys, q_values, scale, mask, sinks=None, group_size=64, bits=8):
        pass

    assert dispatching(attention.QUANTIZED, moved) is moved
