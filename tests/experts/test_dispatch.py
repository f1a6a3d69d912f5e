"""`tuned_gather_qmm`, `tuned_gather_mm` and their hooks, through a winner that runs here."""

from dataclasses import replace
from math import prod

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.models.switch_layers import SwitchGLU

import autotune
from autotune import backends, stock
from autotune.families import legality, registry
from autotune.families.family import Family
from autotune.ops.experts import expression, layout
from autotune.ops.experts.operands import random_operands
from autotune.ops.experts.problem import ExpertProduct
from autotune.workloads.files import read_workload
from tests import winners
from tests.dispatch.forcing import assert_close, counting, normal
from tests.experts.cases import Q4, assert_matches_float64

PACKED = ExpertProduct(8, 128, 64, 4, "bfloat16", Q4)
DENSE = replace(PACKED, quantization=None)


def _plan(problem, params, backend):
    return lambda operands: expression.stock_call(problem)(*operands.arrays)


PLAIN = Family("plain_experts", frozenset(), {}, lambda *_: None, _plan, operation="experts")


def force(db, *problems):
    backend, entries = backends.current(), []
    families = registry.serving(backend.name, "experts").values()
    for problem in problems:
        found = ((f.name, p) for f in families for p in legality.legal_points(f, problem, backend))
        name, point = next(found)
        entries.append(winners.made_up(problem, name, **point))
    winners.store(db, *entries)


@pytest.fixture
def call(db):
    """The arrays of a call that has a winner: x, the weight's three, and the indices."""
    force(db, PACKED, DENSE)
    x, (weight,), indices, *_ = random_operands(PACKED, 0)
    return x, weight[:3], indices


@pytest.mark.parametrize("tokens", [3, 4])
def test_a_winner_serves_its_range_with_strided_rows_and_indices(call, tokens):
    x, indices = normal(tokens, 1, 1, 128, dtype=mx.bfloat16)[..., ::2], mx.arange(tokens * 5) % 4
    indices = indices.reshape(tokens, 5)[:, -2:]
    with counting(tuned=1):
        y = autotune.tuned_gather_qmm(x, *call[1], rhs_indices=indices)
    operands = random_operands(PACKED, 0)._replace(x=x, indices=indices)
    assert_matches_float64(PACKED.at(2 * tokens), operands, [y])


@pytest.mark.parametrize(
    "change",
    [
        {"rhs_indices": mx.zeros(8, mx.uint8)},
        {"rhs_indices": mx.zeros((2, 1), mx.uint32)},
        {"lhs_indices": mx.zeros(8, mx.uint32)},
        {"lhs_indices": mx.zeros(4, mx.uint32), "rhs_indices": None},
        {"stream": mx.cpu, "sorted_indices": True, "rhs_indices": mx.zeros(8, mx.uint32)},
    ],
)
def test_any_other_call_is_exactly_stocks(call, change):
    x, weight, indices = call
    keywords = {"rhs_indices": indices, **change}
    with counting(tuned=0, fallback=1):
        y = autotune.tuned_gather_qmm(x, *weight, **keywords)
    assert mx.array_equal(y, stock.gather_qmm(x, *weight, **keywords))


@pytest.mark.parametrize(
    "change",
    [
        {"bits": 8},
        {"later": 1},
        {"mode": "none"},
        {"rhs_indices": [0]},
        {"rhs_indices": mx.ones(8)},
    ],
)
def test_a_bad_call_raises_what_stock_raises(call, change):
    x, weight, indices = call
    errors = []
    for gather in (stock.gather_qmm, autotune.tuned_gather_qmm):
        with pytest.raises((ValueError, TypeError)) as caught:
            gather(x, *weight, **{"rhs_indices": indices, **change})
        errors.append((caught.type, str(caught.value).splitlines()[0]))
    assert errors[0] == errors[1]


def test_float32_rows_take_the_float32_winner_of_bfloat16_experts(db, call, monkeypatch):
    monkeypatch.setitem(registry.for_backend(backends.current().name), PLAIN.name, PLAIN)
    wide = (replace(problem, dtype="float32") for problem in (PACKED, DENSE))
    winners.store(db, *(winners.made_up(problem, PLAIN.name) for problem in wide))
    x, weight, indices = call
    x, view = x.astype(mx.float32), mx.dequantize(*weight).swapaxes(-1, -2)
    with counting(tuned=2):
        for name, given in (("gather_qmm", weight), ("gather_mm", [view])):
            found = getattr(autotune, f"tuned_{name}")(x, *given, rhs_indices=indices)
            assert_close(found, getattr(stock, name)(x, *given, rhs_indices=indices))


def test_dense_weights_are_tuned_only_where_they_need_no_copy(call):
    operands = random_operands(DENSE, 0)
    x, indices, view = operands.x, operands.indices, operands.weights[0].values.swapaxes(-1, -2)
    with counting(tuned=1):
        y = autotune.tuned_gather_mm(x, view, rhs_indices=indices)
    assert_matches_float64(DENSE, operands, [y])
    with counting(tuned=0, fallback=1):
        autotune.tuned_gather_mm(x, mx.contiguous(view), rhs_indices=indices)
    assert layout.NOT_SWAPPED in autotune.stats()["untuned"]


@pytest.mark.parametrize("problem", [PACKED, DENSE], ids=str)
def test_half_of_a_larger_stack_is_left_to_stock_and_not_copied(call, problem, monkeypatch):
    monkeypatch.setattr(layout, "_strided", {})
    x, (weight,), indices, *_ = random_operands(problem, 0)
    half = mx.split(mx.concatenate([weight.values] * 2, axis=1), 2, axis=1)[0]
    mx.eval(half)
    with counting(tuned=0, fallback=1):
        if problem.quantization:
            autotune.tuned_gather_qmm(x, half, *weight[1:3], rhs_indices=indices)
        else:
            autotune.tuned_gather_mm(x, half.swapaxes(-1, -2), rhs_indices=indices)
    assert layout.STRIDED in autotune.stats()["untuned"]


@pytest.mark.parametrize("shape", [(3, 4, 5), (1, 4, 5), (3, 1, 5), (3, 4, 1)])
@pytest.mark.parametrize("dtype", [mx.uint32, mx.bfloat16])
def test_a_whole_stack_passes_the_probe_and_a_lazy_one_is_not_evaluated(shape, dtype, monkeypatch):
    monkeypatch.setattr(layout, "_strided", {})
    stack = mx.arange(prod(shape)).reshape(shape).astype(dtype) + 1
    assert layout.why_illegal(stack, swapped=False) is None
    assert not layout._strided
    mx.eval(stack)
    assert layout.why_illegal(stack.swapaxes(-1, -2), swapped=True) is None
    assert list(layout._strided.values()) == [False]


@pytest.mark.parametrize("wrap", [lambda f: f, mx.compile], ids=["eager", "compiled"])
def test_the_gradient_is_stocks(call, wrap):
    x, weight, indices = call

    def gradient(gather):
        return wrap(mx.grad(lambda x: gather(x, *weight, rhs_indices=indices).square().sum()))(x)

    with mx.stream(mx.cpu):
        wanted = gradient(stock.gather_qmm)
    with counting(tuned=1):
        assert_close(gradient(autotune.tuned_gather_qmm), wanted)


@pytest.mark.parametrize("wrap", [lambda f: f, mx.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize("tuned", [(), (0,), (1,), (0, 1)], ids=str)
def test_the_gradient_of_sorted_rows_is_recorded_and_dispatched(db, tmp_path, wrap, tuned):
    forward = replace(PACKED, m=40, sorted=True)
    both = forward, replace(forward, n=64, k=128, layout="nn")
    x, (weight,), indices, *_ = random_operands(forward, 0)

    def gradient():
        def loss(x):
            y = mx.gather_qmm(x, *weight[:3], rhs_indices=indices, sorted_indices=True)
            return y.square().sum()

        return wrap(mx.grad(loss))(x)

    with mx.stream(mx.cpu):
        wanted = gradient()
    force(db, *(both[index] for index in tuned))
    with autotune.record(tmp_path / "calls.json"), counting(len(tuned), 2 - len(tuned)):
        assert_close(gradient(), wanted)
    assert read_workload(tmp_path / "calls.json") == dict.fromkeys(both, 1)


@pytest.mark.parametrize("tokens", [4, 40])
def test_a_recorded_block_is_then_routed_by_patch(db, tokens, tmp_path):
    block = SwitchGLU(64, 128, 4)
    nn.quantize(block)
    block.set_dtype(mx.bfloat16)
    x = normal(1, tokens, 64, dtype=mx.bfloat16)
    indices = mx.random.randint(0, 4, (1, tokens, 2)).astype(mx.uint32)
    wanted = block(x, indices)
    with autotune.record(tmp_path / "calls.json"):
        block(x, indices)
    up = replace(PACKED, m=2 * tokens, sorted=tokens > 32)
    assert read_workload(tmp_path / "calls.json") == {up: 2, replace(up, n=64, k=128): 1}
    force(db, up, replace(up, n=64, k=128))
    autotune.patch()
    try:
        with counting(tuned=3):
            assert_close(block(x, indices), wanted)
    finally:
        autotune.unpatch()
    assert mx.gather_qmm is stock.gather_qmm


@pytest.mark.parametrize(("tokens", "shown"), [(4, 3), (40, None)])
def test_a_recording_keeps_the_top_k_that_a_call_shows(tokens, shown, tmp_path):
    # Equal problems share a count, under the first that was seen, so these sizes are its own.
    block = SwitchGLU(64, 192, 5)
    nn.quantize(block)
    indices = mx.random.randint(0, 5, (1, tokens, 3)).astype(mx.uint32)
    with autotune.record(tmp_path / "calls.json"):
        block(normal(1, tokens, 64, dtype=mx.float32), indices)
    assert [problem.top_k for problem in read_workload(tmp_path / "calls.json")] == [shown] * 2
