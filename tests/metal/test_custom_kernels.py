"""`autotune.compile` on a program's own Metal kernels, whose `init_value` no graph holds."""

import gc
from functools import partial

import mlx.core as mx
import pytest

import autotune
from autotune.compiler import custom_kernels
from autotune.compiler.function import UNFUSED
from tests.compiler.test_function import FUSED, arrays, block, counted, winners  # noqa: F401
from tests.metalsim import UNAVAILABLE, metal_kernel

ON_A_MAC = mx.metal.is_available()
pytestmark = [
    pytest.mark.metal,
    pytest.mark.skipif(bool(UNAVAILABLE) and not ON_A_MAC, reason=str(UNAVAILABLE)),
]

POSITIVE = "uint i = thread_position_in_grid.x;\nif (x[i] > 0) y[i] = x[i];"
WHOLE = POSITIVE + " else y[i] = 7;"


@pytest.fixture(autouse=True)
def simulated(monkeypatch):
    if not ON_A_MAC:
        monkeypatch.setattr(mx.fast, "metal_kernel", metal_kernel)
    # An earlier test may have left an `init_value` behind.
    gc.collect()
    yield
    custom_kernels._function.cache_clear()


def kernel_of(source):
    return mx.fast.metal_kernel("positive", ["x"], ["y"], source)


def check(kernel, calls, options=dict):
    """Compare the compiled calls with plain MLX's, and say what ran tuned, or else why not."""

    def function(x, w, r):
        y = block(x, w, r)
        sizes = {"grid": (y.size, 1, 1), "threadgroup": (32, 1, 1), "output_shapes": [y.shape]}
        return kernel(inputs=[y], output_dtypes=[y.dtype], **sizes, **options())[0]

    compiled = autotune.compile(function)
    results, tuned, reasons = counted(lambda: [compiled(*given) for given in calls])
    for found, (x, w, r) in zip(results, calls, strict=True):
        y = block(x, w, r)
        assert mx.allclose(found, mx.where(y > 0, y, 7), atol=0.05)
    return tuned, [reason.removeprefix(f"{UNFUSED}: ") for reason in reasons]


def test_a_kernel_that_writes_all_its_outputs_is_kept_beside_the_winners(arrays):  # noqa: F811
    assert check(kernel_of(WHOLE), [arrays]) == ([FUSED], [])


@pytest.mark.parametrize("holder", ["a partial", "a dictionary"])
def test_a_stored_init_value_is_kept_though_the_first_call_does_not_need_it(arrays, holder):  # noqa: F811
    (x, w, r), kernel, options = arrays, kernel_of(POSITIVE), {"init_value": 7}
    calls = [(x, w, r + 1000), (x, w, r - 1000)]
    if holder == "a partial":
        _, reasons = check(partial(kernel, init_value=options.pop("init_value")), calls)
    else:
        _, reasons = check(kernel, calls, options.copy)
    assert reasons == [custom_kernels.INITIAL_VALUE]


def test_an_init_value_that_is_stored_nowhere_shows_in_the_outputs(arrays):  # noqa: F811
    _, reasons = check(kernel_of(POSITIVE), [arrays], partial(dict, [("init_value", 7)]))
    assert reasons == ["it has a custom kernel that does not write all of its outputs"]
