"""Each wrapper gives what its MLX function gives, or raises what that raises."""

import random
from itertools import islice
from typing import NamedTuple

import mlx.core as mx
import numpy as np
import pytest

from autotune import explain, stats, tuned_addmm, tuned_matmul, tuned_quantized_matmul
from autotune.ops.formats import Quantization
from autotune.ops.matmul.problem import Epilogue, Matmul
from tests.accuracy import offset_view
from tests.dispatch.forcing import also_on_gpu, assert_close, counting, force_any, normal

M, N, K = 4, 24, 128
DENSE = Matmul(M, N, K, "float16")
PACKED = Matmul(M, N, K, "float16", quantization=Quantization())


def same_as(ours, theirs):
    try:
        want = theirs()
        mx.eval(want)
    except Exception as error:
        with pytest.raises(type(error)) as raised:
            mx.eval(ours())
        assert str(raised.value).split("Invoked")[0] == str(error).split("Invoked")[0]
    else:
        assert_close(ours(), want)


def test_a_transposed_view_reaches_the_nt_winner(db):
    force_any(db, DENSE)
    x, w = normal(M, K), normal(N, K)
    with counting(tuned=3):
        assert_close(tuned_matmul(x, w.T), x @ w.T)
        assert_close(tuned_matmul(x, w, transpose_b=True), x @ w.T)
        # The guess is wrong here, which costs a copy and no more.
        assert_close(tuned_matmul(x, mx.contiguous(w.T)), x @ w.T)
    assert "assumed to be a transposed view" in explain(x, w.T).reason
    assert "assumed" not in explain(x, w, transpose_b=True).reason


def test_with_both_layouts_tuned_only_a_stated_one_dispatches(db):
    force_any(db, DENSE, Matmul(M, N, K, "float16", "nn"))
    x, w = normal(M, K), normal(N, K)
    with counting(tuned=1, fallback=1):
        assert mx.array_equal(tuned_matmul(x, w.T), x @ w.T)
        tuned_matmul(x, w, transpose_b=True)
    assert "both layouts" in explain(x, w.T).reason


@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
def test_every_layout_with_a_batch(db, layout):
    force_any(db, Matmul(M, N, K, "float16", layout, batch=6))
    a, b = normal(2, 3, M, K), normal(2, 3, K, N)
    flags = {"transpose_a": layout[0] == "t", "transpose_b": layout[1] == "t"}
    given = [y.swapaxes(-1, -2) if t else y for y, t in zip((a, b), flags.values(), strict=True)]
    with counting(tuned=1):
        assert_close(tuned_matmul(*given, **flags), a @ b)


def test_leading_dimensions_fold_and_a_vector_is_one_row(db):
    force_any(db, DENSE, Matmul(1, N, K, "float16"), Matmul(40, N, K, "float16"))
    w = normal(N, K)
    shapes = [(2, 2, K), (1, 4, 1, K), (K,), (33, K), (8, 8, K)]
    with counting(tuned=5, fallback=2):
        for shape in [*shapes, (32, K), (65, K)]:
            assert_close(tuned_matmul(normal(*shape), w.T), normal(*shape) @ w.T)


@pytest.mark.parametrize("good_first", [True, False])
def test_mismatched_operands_fall_back_and_spoil_nothing(db, good_first):
    force_any(db, DENSE, PACKED)
    x, w = normal(M, K), normal(N, K)
    q, scales, biases = mx.quantize(w)

    def good():
        with counting(tuned=2):
            assert_close(tuned_matmul(x, w.T), x @ w.T)
            assert_close(
                tuned_quantized_matmul(x, q, scales, biases),
                mx.quantized_matmul(x, q, scales, biases),
            )

    if good_first:
        good()
    odd = [
        (q, scales.astype(mx.float32), biases),
        (q, scales, biases.astype(mx.bfloat16)),
        (q, scales[:, :1], biases[:, :1]),
        # Stock reads the missing row all the same, so it must lie within the buffer.
        (q, scales[:-1], biases[:-1]),
        (q.astype(mx.int32), scales, biases),
        (q, scales, None),
        (q, np.array(scales), biases),
        (q, scales, 1.0),
    ]
    with counting(tuned=0, fallback=len(odd) + 2):
        for b in (w.T.astype(mx.float32), np.array(w.T)):
            same_as(lambda b=b: tuned_matmul(x, b), lambda b=b: mx.matmul(x, b))
        for weight in odd:
            same_as(
                lambda weight=weight: tuned_quantized_matmul(x, *weight),
                lambda weight=weight: mx.quantized_matmul(x, *weight),
            )
    good()


@pytest.mark.parametrize("a", [None, 2.0, "text", [[1.0]], np.ones((M, K), np.float16)])
def test_what_is_not_an_array_is_left_to_mlx(db, a):
    force_any(db, DENSE)
    b = normal(K, N)
    same_as(lambda: tuned_matmul(a, b), lambda: mx.matmul(a, b))
    same_as(lambda: tuned_addmm(a, normal(M, K), b), lambda: mx.addmm(a, normal(M, K), b))
    assert explain(a, b).kernel == "stock"


def test_addmm_dispatches_a_bias_or_a_full_addend(db):
    epilogues = Epilogue(bias=True), Epilogue(residual=True)
    force_any(db, *(Matmul(M, N, K, "float16", epilogue=e) for e in epilogues))
    x, w = normal(M, K), normal(N, K)
    with counting(tuned=2, fallback=5):
        for shape in [(N,), (M, N), (M, 1), (1,), ()]:
            c = normal(*shape) * 9
            assert_close(tuned_addmm(c, x, w.T), mx.addmm(c, x, w.T))
        for factors in [(0.5, 1.0), (1.0, 0.0)]:
            c = normal(N) * 9
            assert_close(tuned_addmm(c, x, w.T, *factors), mx.addmm(c, x, w.T, *factors))
    assert "alpha" in explain(x, w.T, c=c, alpha=2).reason


def test_streams(db):
    force_any(db, DENSE)
    x, w, device = normal(M, K), normal(N, K), mx.default_device()
    with counting(tuned=3):
        for stream in (device, device.type, mx.new_stream(device)):
            assert_close(tuned_matmul(x, w.T, stream=stream), x @ w.T)
    same_as(lambda: tuned_matmul(x, w.T, stream="gpu"), lambda: mx.matmul(x, w.T, stream="gpu"))


@pytest.mark.gpu
def test_a_cpu_stream_falls_back(db):
    force_any(db, DENSE)
    x, w = normal(M, K), normal(N, K)
    with counting(tuned=0, fallback=2):
        assert_close(tuned_matmul(x, w.T, stream=mx.cpu), x @ w.T)
        with mx.stream(mx.cpu):
            assert_close(tuned_matmul(x, w.T), x @ w.T)
    assert "stream" in explain(x, w.T, stream=mx.cpu).reason


@pytest.mark.gpu
def test_no_weight_is_copied(db):
    packed = Matmul(4, 8192, 4096, "float16", quantization=Quantization())
    force_any(db, Matmul(4, 8192, 4096, "float16"), packed)
    x, w = normal(4, 4096), normal(8192, 4096)
    q, row_major = mx.quantize(w), mx.contiguous(w.T)
    mx.eval(q, row_major)

    def growth(call):
        mx.eval(call())
        mx.synchronize()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        with counting(tuned=1):
            mx.eval(call())
        return mx.get_peak_memory() - before

    assert growth(lambda: tuned_matmul(x, w.T)) < w.nbytes / 100
    assert growth(lambda: tuned_matmul(x, w, transpose_b=True)) < w.nbytes / 100
    assert growth(lambda: tuned_quantized_matmul(x, *q)) < q[0].nbytes / 100
    # The measure does see a copy: here the assumed layout is wrong.
    assert growth(lambda: tuned_matmul(x, row_major)) >= w.nbytes


VIEWS = {
    "dense": lambda a: a,
    "offset": offset_view,
    "strided": lambda a: mx.stack([a, a + 1], axis=-1)[..., 0],
    "column-major": lambda a: mx.contiguous(a.T).T,
    "reversed": lambda a: a[::-1] if a.ndim else a,
    "broadcast": lambda a: mx.broadcast_to(a[:1], a.shape) if a.ndim and a.size else a,
}
TRANSFORMS = {
    "none": lambda f: f,
    "compile": mx.compile,
    "grad": lambda f: mx.grad(lambda x: (f(x).astype(mx.float32) ** 2).sum() / 64),
    "jvp": lambda f: lambda x: mx.jvp(f, [x], [x * 0.5])[1][0],
    "vmap": lambda f: lambda x: mx.vmap(f)(mx.stack([x, -x])),
}
ROWS = [(M,), (M,), (2, 2), (1, M), (), (1,), (0,), (3,), (2, M)]
DTYPES = [mx.float16] * 5 + [mx.bfloat16, mx.float32]


class Case(NamedTuple):
    """The shapes, and the dtype and view of the activations and of the weight."""

    rows: tuple[int, ...]
    batch: tuple[int, ...]
    depth: int
    dtypes: tuple[mx.Dtype, mx.Dtype]
    views: tuple[str, str]


def drawn(seed):
    """Endless cases. Every other one has a winner, whatever its views."""
    draw = random.Random(seed).random

    # Of the generator's methods, only `random` is promised to give the same in every Python.
    def pick(choices):
        return list(choices)[int(draw() * len(choices))]

    while True:
        views = pick(VIEWS), pick(VIEWS)
        yield Case(pick([(M,), (2, 2), (1, M), (1,), ()]), (), K, (mx.float16,) * 2, views)
        batch, depth = pick([(), (), (), (1,), (2,)]), pick([K] * 9 + [64])
        dtypes, views = (pick(DTYPES), pick(DTYPES)), (pick(VIEWS), pick(VIEWS))
        yield Case(pick(ROWS), batch, depth, dtypes, views)


def breaks_stock_on_cuda(op, case):
    """Stock cannot take these views there. After a bad address, every later GPU call fails too."""
    x_view, w_view = case.views
    misaligned = "offset" in case.views
    reversed_batch = (x_view == "reversed" and len(case.rows) > 1) or (
        w_view == "reversed" and case.batch
    )
    scattered_packing = op == "quantized" and w_view != "dense"
    lone_vector = op == "quantized" and not case.rows
    return misaligned or reversed_batch or scattered_packing or lone_vector


def compare(op, transform, case):
    x = VIEWS[case.views[0]](normal(*case.rows, case.depth, dtype=case.dtypes[0]))
    w, view = normal(*case.batch, N, K, dtype=case.dtypes[1]) / 8, VIEWS[case.views[1]]
    if op == "quantized":
        weight = [view(part) for part in mx.quantize(w)]
        calls = [
            lambda x, f=f: f(x, *weight) for f in (tuned_quantized_matmul, mx.quantized_matmul)
        ]
    elif op == "addmm":
        b, c = view(w).swapaxes(-1, -2), view(normal(N, dtype=case.dtypes[1]))
        calls = [lambda x, f=f: f(c, x, b) for f in (tuned_addmm, mx.addmm)]
    else:
        b = view(w).swapaxes(-1, -2)
        calls = [lambda x, f=f: f(x, b) for f in (tuned_matmul, mx.matmul)]
    same_as(*(lambda call=call: TRANSFORMS[transform](call)(x) for call in calls))


@also_on_gpu
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("op", ["matmul", "addmm", "quantized"])
def test_wrappers_match_mlx(db, op, transform):
    kinds = [{}, {"epilogue": Epilogue(bias=True)}, {"quantization": Quantization()}]
    plain = [Matmul(m, N, K, "float16", **kind) for m in (1, M) for kind in kinds]
    force_any(db, *plain, Matmul(M, N, K, "float16", batch=2))
    cases = drawn(f"{op} {transform}")
    if mx.cuda.is_available():
        cases = (case for case in cases if not breaks_stock_on_cuda(op, case))
    before, failures = stats(), []
    for case in islice(cases, 40):
        try:
            compare(op, transform, case)
        except (Exception, pytest.fail.Exception) as error:
            failures.append(f"{case}: {error!r}, after {error.__context__!r}")
    assert not failures, "\n".join(failures)
    assert all(stats()[kind] >= before[kind] + 5 for kind in ("tuned", "fallback"))
