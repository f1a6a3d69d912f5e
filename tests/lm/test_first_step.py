"""A first step repeats no check that this model has passed, and waits for no compiler."""

import copy
from concurrent.futures import wait
from dataclasses import replace
from threading import Event
from unittest import mock

import mlx.core as mx
import pytest
from mlx_lm.models.cache import RotatingKVCache

import autotune
from autotune import backends
from autotune.backends import nvrtc
from autotune.compiler import check
from autotune.dispatch import background, dispatcher, receipts
from autotune.families import registry
from autotune.lm import rehearsal
from autotune.lm.adapters import ROLES
from autotune.lm.problems import problems
from autotune.lm.reads import Reads
from autotune.ops import registry as operations
from tests.compiler import steps
from tests.lm.architectures import build
from tests.lm.test_strategies import raced, store
from tests.lm.twins import Twins, tokens, traces


@pytest.fixture
def tuned(db, monkeypatch):
    """A model with a winner for each of its step's problems, and those problems."""
    steps.add_stock_like_families(monkeypatch)
    steps.force(db, [])
    twins = Twins(model := build("llama", bits=4), fuse=False)
    steps.force(db, posed := problems(model, tokens(1), twins.ours))
    return model, posed


def checked_in_a_new_process(monkeypatch, model):
    """How many launches the model's first step checks."""
    launches, run = [], check._Run
    autotune.unpatch()
    with monkeypatch.context() as patches:
        patches.setattr(receipts, "_kept", set())
        patches.setattr(check, "_Run", lambda *given: launches.extend(given[2]) or run(*given))
        Twins(model).replays(1)
    return len(launches)


def test_an_adapter_is_compared_with_its_cache_once(monkeypatch):
    adapter = ROLES[RotatingKVCache]
    for compares in (True, False):
        monkeypatch.setattr(receipts, "_kept", set())
        with mock.patch.object(rehearsal, "_plain", wraps=rehearsal._plain) as compared:
            rehearsal.try_adapter(adapter, reads := Reads())
        assert compared.called == compares
        assert RotatingKVCache._update_in_place.__code__ in reads.codes


@pytest.mark.parametrize("change", ["nothing", "weights", "a setting", "a winner", "our code"])
def test_a_check_is_repeated_when_what_it_showed_may_not_hold(db, tuned, monkeypatch, change):
    model, posed = tuned
    first = checked_in_a_new_process(monkeypatch, model)
    assert first == traces(model)[0].fused.tuned.total() > 0
    model = copy.deepcopy(model)
    if change == "weights":
        model.apply(lambda weight: weight if weight.dtype == mx.uint32 else weight * 1.01)
    elif change == "a setting":
        model.layers[1].self_attn.rope.base = 500.0
    elif change == "a winner":
        steps.force(db, [problem for problem in posed if problem.operation == "rope"])
    elif change == "our code":
        monkeypatch.setattr(receipts, "of_our_code", lambda: "another")
    again = checked_in_a_new_process(monkeypatch, model)
    assert again == {"nothing": 0, "a winner": 1}.get(change, first)


def test_a_launch_that_failed_is_never_remembered(tuned, monkeypatch):
    def doubled(problem):
        call = operations.of(problem).stock_call(problem)
        return lambda *arrays: [a * (1 + (problem.operation == "rope")) for a in call(*arrays)]

    monkeypatch.setattr(dispatcher, "plan", doubled)
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="differed"):
            checked_in_a_new_process(monkeypatch, tuned[0])


@pytest.mark.parametrize("winner", ["replay", "graph"])
def test_the_driver_is_loaded_beside_the_weights_only_for_a_graph(db, tuned, winner):
    store(db, raced(tuned[0], stock=2, **{winner: 1}))
    autotune.patch()
    with mock.patch.object(background, "load_driver") as load:
        build("llama")
    assert load.called == (winner == "graph")


def test_steps_run_as_stock_while_a_kernel_is_compiled(db, tuned, monkeypatch, tmp_path):
    model, released, family = tuned[0], Event(), steps.STOCK_LIKE[1]
    monkeypatch.setenv("MLX_AUTOTUNE_CACHE", str(tmp_path))
    monkeypatch.setattr(nvrtc, "_compile", lambda *given: released.wait(60) and b"code")
    store(db, raced(model, stock=2, tuned=1.5, replay=1))
    assert dispatcher.current_table().choices
    plan = family.plan
    compiling = lambda *given: nvrtc.cubin("rope", "sm_90", "13") and plan(*given)  # noqa: E731
    monkeypatch.setitem(
        registry.for_backend(backends.current().name), family.name, replace(family, plan=compiling)
    )
    twins = Twins(model, fuse=False)
    try:
        assert [twins.step(), twins.step()] == [background.COMPILING] * 2
    finally:
        released.set()
    wait(background._started.values())
    twins.replays(1)
    assert "rope" in {problem.operation for problem in traces(model)[0].fused.tuned}
