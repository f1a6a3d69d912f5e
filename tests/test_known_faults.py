"""Each kind of wrong result that has been reported against MLX's products, tried on ours."""

import mmap
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from autotune import backends, tuned_matmul
from autotune.families import legality, registry
from autotune.measure import inputs, timing
from autotune.ops.formats import Quantization
from autotune.ops.matmul import expression
from autotune.ops.matmul.operands import Operands, Weight, random_operands
from autotune.ops.matmul.problem import Matmul
from autotune.results import STOCK
from tests.accuracy import assert_matches_float64
from tests.cuda import cards, cases
from tests.dispatch.forcing import assert_close, counting, force_any, normal
from tests.metal import device as metal
from tests.metalsim import UNAVAILABLE

_no_metal = pytest.mark.skipif(
    bool(UNAVAILABLE) and not mx.metal.is_available(), reason=UNAVAILABLE or ""
)


@pytest.fixture(params=[*cards.WHERE, pytest.param("metal", marks=[pytest.mark.metal, _no_metal])])
def backend(request):
    if request.param == "metal":
        return replace(metal.backend(), poison=True)
    return cards.running(request.param)


def plans(problem, backend, names=""):
    """A plan for each kernel family that covers the problem and has `names` in its name."""
    backend = cases.with_cores(backend, "cuda_split_k") if names == "split_k" else backend
    found = []
    for family in registry.serving(backend.name, "matmul").values():
        point = next(legality.legal_points(family, problem, backend), None)
        if family.sources and names in family.name and point:
            found.append(family.plan(problem.compiled, point, backend))
    assert found
    return found


def check(problem, backend, names=""):
    operands = random_operands(problem, 3)
    for plan in plans(problem, backend, names):
        assert_matches_float64(problem, operands, plan(operands))


def test_the_tail_of_k_reads_nothing_past_the_row(backend):
    """What follows each operand in memory is NaN, so one stray element would show."""

    def before_nans(array):
        filler = float("nan") if array.dtype != mx.uint32 else 2**32 - 1
        buffer = mx.concatenate([array.reshape(-1), mx.full(4096, filler, array.dtype)])
        mx.eval(buffer)
        return buffer[: array.size].reshape(array.shape)

    for problem in (Matmul(3, 9, 200), Matmul(3, 9, 96, quantization=Quantization(4, 32))):
        operands = random_operands(problem, 3)
        weight = Weight(*(before_nans(p) for p in operands.weights[0][:3] if p is not None))
        given = Operands(before_nans(operands.x), (weight,))
        for plan in plans(problem, backend):
            assert_matches_float64(problem, operands, plan(given))


@pytest.mark.slow
def test_more_than_32768_rows(backend):
    check(Matmul(32771, 2, 16, "float16"), backend, "tiled" if backend.name == "cuda" else "_gemm")


def test_split_k_keeps_its_partial_sums_in_float32(backend):
    """The two halves of K cancel, from sums that overflow float16 and swamp bfloat16."""
    problem = Matmul(17, 16, 2048, "float16")
    x = mx.concatenate([mx.full((17, 1024), 200.0), mx.full((17, 1024), -200.0)], axis=1)
    x[:, 0] += 1
    operands = Operands(x.astype(mx.float16), (Weight(mx.full((16, 2048), 8, mx.float16)),))
    for plan in plans(problem, backend, "split_k"):
        assert mx.all(plan(operands)[0] == 8)


def test_float32_is_not_rounded_to_tf32(backend):
    check(Matmul(4, 9, 256, "float32"), backend)


def test_a_row_gives_the_same_bits_whatever_rows_it_comes_with(backend):
    problem = Matmul(3, 17, 256, quantization=Quantization())
    operands, others = random_operands(problem, 3), random_operands(problem, 4).x
    mixed = operands._replace(x=mx.concatenate([others[:2], operands.x[:1]]))
    for plan in plans(problem, backend):
        assert mx.array_equal(plan(operands)[0][0], plan(mixed)[0][2])


def test_variants_of_one_kernel_never_share_a_name(backend):
    """MLX has run one variant's code for another of the same name, by source and by dtype."""
    problems = [Matmul(1, 9, k, dtype) for k in (64, 128) for dtype in ("float16", "bfloat16")]
    operands = [random_operands(problem, 3) for problem in problems]
    chosen = [plans(problem, backend, "gemv")[0] for problem in problems]
    outputs = [plan(given) for plan, given in zip(chosen, operands, strict=True)]
    mx.eval(outputs)
    for case in zip(problems, operands, outputs, strict=True):
        assert_matches_float64(*case)


def test_a_view_with_an_inserted_axis(db):
    force_any(db, Matmul(12, 64, 256, "float16"))
    x, w = normal(12, 512)[:, 256:][:, None, :], normal(64, 256)
    with counting(tuned=1):
        assert_close(tuned_matmul(x, w.T), mx.contiguous(x) @ w.T)


def test_a_sample_stays_within_the_watchdog():
    backend, problem, calls = backends.current(), Matmul(2, 8, 8), []
    backend = replace(backend, limits=replace(backend.limits, batch_seconds=1e-9))

    def call(*arrays):
        calls.append(1)
        return expression.stock_call(problem)(*arrays)

    contender = timing.Contender(STOCK, call, compiled=False, seconds=10)
    sample, before = timing.chain_timer(inputs.build(problem, backend), contender), len(calls)
    sample()
    assert len(calls) == before + 1


def untouched(rows, columns):
    """Zeros that take no memory until they are written."""
    memory = mmap.mmap(-1, 2 * rows * columns, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return np.frombuffer(memory, np.float16).reshape(rows, columns)


@cards.needs_linux
@pytest.mark.parametrize("name", ["cuda_gemv", "cuda_gemv_nn", "cuda_skinny", "cuda_tiled"])
def test_cuda_offsets_past_2_to_the_31(name):
    """The grid's last block alone, emulated. Metal's offsets are tested beside its kernels."""
    from tests.cuda import emulator

    m, n, k = (3, 2**26 + 8, 64) if name == "cuda_gemv" else (16, 2**27 + 2**24, 32)
    problem = Matmul(m, n, k, "float16", "nn" if name == "cuda_gemv_nn" else "nt")
    shape = (k, n) if problem.layout == "nn" else (n, k)
    x, w, out = untouched(m, k), untouched(*shape), untouched(m, n)
    columns = (w if problem.layout == "nn" else w.T)[:, -2:]
    x[:], columns[:] = (np.random.default_rng(0).integers(-4, 5, a.shape) for a in (x, columns))

    def launch(launch):
        emulator.run(launch, [x, w], [out], last_block_only=True)

    backend = replace(cards.H100, launcher=launch)
    point = next(legality.legal_points(cases.FAMILIES[name], problem, backend))
    lazy = Operands(mx.zeros((m, k), mx.float16), (Weight(mx.zeros(shape, mx.float16)),))
    cases.FAMILIES[name].plan(problem, point, backend)(lazy)
    assert np.any(x @ columns)
    np.testing.assert_array_equal(out[:, -2:], x @ columns)
