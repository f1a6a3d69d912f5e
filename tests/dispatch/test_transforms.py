"""With a winner in place, every transform and every thread gets what stock gives."""

import gc
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest

from autotune import reload, tuned_addmm, tuned_linear, tuned_matmul, tuned_quantized_matmul
from autotune.dispatch import transforms
from autotune.ops.formats import Quantization
from autotune.ops.matmul.problem import Epilogue, Matmul
from tests.dispatch.forcing import assert_close, counting, force_any, normal

M, N, K = 4, 24, 128


@pytest.fixture(params=["view", "stated", "addmm", "quantized", "linear"])
def case(request, db):
    """Our call, MLX's, and their float inputs."""
    x, w, c, r = normal(M, K), normal(N, K) / 8, normal(N), normal(M, N)
    q, *scaling = mx.quantize(w)
    mx.eval(w, q, scaling)

    def stock_linear(x, s, b, c, r):
        y = mx.quantized_matmul(x, q, s, b) + c
        return y * mx.sigmoid(y) + r

    kind, *found = {
        "view": ({}, lambda x, w: tuned_matmul(x, w.T), lambda x, w: x @ w.T, [x, w]),
        "stated": (
            {},
            lambda x, w: tuned_matmul(x, w, transpose_b=True),
            lambda x, w: x @ w.T,
            [x, w],
        ),
        "addmm": (
            {"epilogue": Epilogue(bias=True)},
            lambda x, w, c: tuned_addmm(c, x, w.T),
            lambda x, w, c: mx.addmm(c, x, w.T),
            [x, w, c],
        ),
        "quantized": (
            {"quantization": Quantization()},
            lambda x, s, b: tuned_quantized_matmul(x, q, s, b),
            lambda x, s, b: mx.quantized_matmul(x, q, s, b),
            [x, *scaling],
        ),
        "linear": (
            {"quantization": Quantization(), "epilogue": Epilogue(True, "silu", True)},
            lambda x, s, b, c, r: tuned_linear(x, (q, s, b), c, activation="silu", residual=r),
            stock_linear,
            [x, *scaling, c, r],
        ),
    }[request.param]
    force_any(db, Matmul(M, N, K, "float16", **kind))
    return found


def gradient(call, count):
    return mx.grad(lambda *a: (call(*a).astype(mx.float32) ** 2).mean(), list(range(count)))


@pytest.mark.parametrize("order", ["grad", "compile of grad", "grad of compile"])
def test_the_gradient_of_every_float_input(case, order):
    ours, theirs, inputs = case
    ours(*inputs)  # The cached trace has no rules, and must not be the one that is differentiated.
    found = gradient(mx.compile(ours) if order == "grad of compile" else ours, len(inputs))
    with counting(tuned=1):
        got = (mx.compile(found) if order == "compile of grad" else found)(*inputs)
    for mine, want in zip(got, gradient(theirs, len(inputs))(*inputs), strict=True):
        assert mx.abs(want).max() > 0
        assert_close(mine, want)


def test_a_second_derivative(case):
    ours, theirs, (x, *rest) = case

    def twice(call):
        first = gradient(lambda x: call(x, *rest) * 16, 1)
        return mx.grad(lambda x: (first(x).astype(mx.float32) ** 2).mean())(x)

    assert_close(twice(ours), twice(theirs))


def along(transform, call, inputs, index):
    def varying(value):
        return call(*inputs[:index], value, *inputs[index + 1 :])

    value = inputs[index]
    if transform == "jvp":
        return mx.jvp(varying, [value], [value[::-1]])[1][0]
    return mx.vmap(varying, in_axes=-1)(mx.stack([value, value[::-1], -value], axis=-1))


@pytest.mark.parametrize("transform", ["jvp", "vmap"])
def test_jvp_and_vmap_along_each_input_that_stock_allows(case, transform):
    ours, theirs, inputs = case
    for index in range(len(inputs)):
        try:
            want = along(transform, theirs, inputs, index)
        except (RuntimeError, ValueError) as error:
            with pytest.raises(type(error)):
                along(transform, ours, inputs, index)
        else:
            with counting(tuned=1):
                assert_close(along(transform, ours, inputs, index), want)


def test_a_compiled_function_keeps_its_choice(case, db):
    ours, theirs, inputs = case
    compiled = mx.compile(ours)
    with counting(tuned=1):
        first = compiled(*inputs)
        db.unlink()
        reload()
        assert mx.array_equal(compiled(*inputs), first)
    assert_close(first, theirs(*inputs))


def test_a_shapeless_trace_is_right_at_other_shapes(db):
    force_any(db, Matmul(M, N, K, "float16"))
    w = normal(N, K)
    compiled = mx.compile(lambda x: tuned_matmul(x, w.T), shapeless=True)
    for shape in [(2, 2, K), (3, 5, K)]:
        assert_close(compiled(normal(*shape)), normal(*shape) @ w.T)


def test_exporting_a_tuned_call_is_refused_by_name(db, tmp_path):
    force_any(db, Matmul(M, N, K, "float16"))
    w, path = normal(N, K), str(tmp_path / "f.mlxfn")
    with pytest.raises(ValueError, match="export_function"):
        mx.export_function(path, lambda x: tuned_matmul(x, w.T), normal(M, K))


def test_calls_stay_lazy(db):
    force_any(db, Matmul(M, 4096, 4096, "float16"))
    before = mx.get_active_memory()
    y = tuned_matmul(mx.ones((M, 4096), mx.float16) + 1, mx.ones((4096, 4096), mx.float16).T + 1)
    assert y.shape == (M, 4096)
    assert mx.get_active_memory() - before < 2**16


def test_threads_while_the_table_is_reloaded(case):
    ours, theirs, inputs = case
    mx.eval(inputs)

    def work(turn):
        if turn % 5 == 0:
            reload()
        assert_close(ours(*inputs), theirs(*inputs))

    with counting(tuned=40), ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(40)))


def test_a_thread_never_replays_the_trace_of_a_plan_that_is_gone():
    problem, x, w = Matmul(1, 1, 1, "float16"), normal(1, 1), normal(1, 1)
    with ThreadPoolExecutor(1) as pool:
        for value in range(8):
            call = transforms.compiled(
                problem, lambda o, value=value: [o.x * 0 + value], mx.default_device().type
            )
            assert pool.submit(lambda call=call: call(x, w)[0].item()).result() == value
            assert call(x, w)[0].item() == value
            del call
            gc.collect()


def test_the_guard_is_asked_again_for_each_stream_and_refuses_another_device():
    problem, x, traces = Matmul(1, 1, 1, "float16"), normal(1, 1), []
    here = mx.default_device().type
    call = transforms.compiled(problem, lambda o: traces.append(o) or [o.x + 1], here)
    for stream in (mx.default_stream(here), mx.new_stream(here)) * 2:
        with mx.stream(stream):
            assert len(call(x, x)) == 1
            assert len(call(x, x.astype(mx.float32))) == 0
    assert len(traces) == 2
    other = mx.gpu if here == mx.cpu else mx.cpu
    assert len(transforms.compiled(problem, lambda o: [o.x], other)(x, x)) == 0
