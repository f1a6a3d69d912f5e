"""On CUDA a short prompt's attention is tuned, since cuDNN plans anew for each length."""

import time
from dataclasses import replace

import mlx.core as mx
import pytest
from mlx_lm.models import base

import autotune
from autotune import backends, stock
from autotune.dispatch import dispatcher
from autotune.measure.harness import Harness
from autotune.measure.measurer import Measurer
from autotune.ops.attention import stock as stock_attention
from autotune.ops.attention.operation import OPERATION
from autotune.ops.attention.problem import UNTUNED_PROMPT, Attention
from autotune.patching import hooks
from tests.attention import cases
from tests.compiler import steps
from tests.cuda import cards

SHORT = Attention(2, 1, 64, 50, 20, "float16", causal=True)
PADDED = replace(SHORT, batch=2, mask="boolean")


@pytest.fixture
def on_cuda(monkeypatch):
    monkeypatch.setattr(stock, "on_cuda", lambda: True)


def attend(problem, mask="causal"):
    arrays = OPERATION.inputs(problem, 0).arrays[:3]
    return mx.fast.scaled_dot_product_attention(*arrays, scale=0.125, mask=mask)


def counted(work):
    with hooks.counting():
        read = dispatcher.meter()
        work()
        return set(read())


def test_every_length_shares_one_entry_that_is_timed_on_a_long_prompt():
    prompts = [replace(SHORT, rows=r, keys=k) for r, k in ((17, 17), (300, 900), (4096, 4096))]
    assert {p.as_recorded for p in prompts} == {replace(SHORT, rows=1025, keys=4096)}
    assert {p.at(size).key for p in prompts for size in p.size_range} == {SHORT.key}


def test_elsewhere_it_is_left_to_mlx(db, monkeypatch):
    monkeypatch.setattr(stock, "on_cuda", lambda: False)
    assert counted(lambda: attend(SHORT)) == {UNTUNED_PROMPT}


def test_a_mask_that_may_not_be_causal_is_left_to_mlx(db, on_cuda):
    assert counted(lambda: attend(SHORT, mx.ones((20, 50), mx.bool_))) == {UNTUNED_PROMPT}


def test_a_compiled_function_has_one_length_and_so_keeps_cudnn(db, on_cuda):
    arrays = OPERATION.inputs(SHORT, 0).arrays

    @autotune.compile
    def function(*arrays):
        return mx.fast.scaled_dot_product_attention(*arrays, scale=0.125, mask="causal")

    assert counted(lambda: function(*arrays)) == set()


@pytest.mark.parametrize("where", cards.WHERE)
@pytest.mark.parametrize(
    ("problem", "made_with"),
    [
        (SHORT, {}),
        (SHORT, {"window_size": 50}),
        (PADDED, {"left_padding": mx.array([0, 9])}),
    ],
    ids=["causal", "a window that hides nothing", "padded"],
)
def test_mlx_lms_masks_reach_the_winner(db, on_cuda, where, problem, made_with):
    def work():
        return attend(problem, base.create_causal_mask(20, 30, **made_with))

    wanted = work()
    steps.force(db, [problem], cards.running(where, "cuda_warpgroup"))
    autotune.patch()
    read = dispatcher.meter()
    assert mx.allclose(work(), wanted, atol=5e-3)
    assert {p.key: calls.tuned for p, calls in read().items()} == {problem.key: 1}


def test_stock_is_timed_with_its_share_of_a_plan(monkeypatch):
    own, planned = stock.attention, set()

    def planning(queries, *others, **settings):
        if queries.shape not in planned:
            planned.add(queries.shape)
            time.sleep(0.064)
        return own(queries, *others, **settings)

    monkeypatch.setattr(stock, "attention", planning)
    stock_attention._plan_us.cache_clear()
    measurer = Measurer(Harness(backends.current(), (), lambda *given: lambda: 10.0))
    try:
        assert measurer.baseline(replace(SHORT, window=9)) == 10.0
        assert measurer.baseline(SHORT) > 250.0
    finally:
        stock_attention._plan_us.cache_clear()


@pytest.mark.gpu
@pytest.mark.parametrize("mask", [None, "boolean"])
def test_a_real_prompt(mask):
    problem = Attention(32, 8, 128, 3001, 700, causal=True, mask=mask)
    cases.check(problem, cases.plan(problem, backends.current()), hard=True)
