"""Steps that append to pages, and what a program sees of the caches meanwhile."""

import copy
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import mlx.core as mx
import pytest
from mlx_lm.models.cache import KVCache, RotatingKVCache, trim_prompt_cache

import autotune
from autotune.compiler.passes import fusing
from autotune.dispatch import dispatcher
from autotune.dispatch.probes import graph_text
from autotune.lm import adapters, program, step
from autotune.lm.problems import problems
from tests.lm.architectures import WINDOW, build
from tests.lm.twins import (
    Twins,
    close,
    has_page,
    merged,
    on_loan,
    same_caches,
    tokens,
    traces,
    trusting,
)

pytestmark = pytest.mark.usefixtures("paged")

YARN = {"rope_scaling": {"type": "yarn", "factor": 8.0}}
# What each one's launch takes in: its norm, and whether it rotates and scales.
FUSED = {
    "llama": (None, True, False),
    "qwen3": (1e-6, True, False),
    "gemma3": (1e-6, True, False),
    "qwen3_5": (1e-6, True, False),
    "nemotron_h": (None, False, False),
}


def paged_twins(**how):
    twins = Twins(build("llama"), **how)
    twins.replays(1, 1, 1)
    assert all(map(has_page, twins.ours))
    return twins


@pytest.mark.parametrize("name", FUSED)
def test_an_architecture_appends_in_one_launch(paged, name):
    twins = Twins(build(name), prompt=1)
    twins.replays(1, 3, 3, *[1] * (WINDOW + 1))
    assert any(map(has_page, twins.ours))
    assert {(p.norm, p.dims > 0, p.gain != 1) for p in paged} == {FUSED[name]}


@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_yarns_scaling_is_taken_in(paged, name):
    model = build(name, **YARN)
    Twins(model, merged(model, [2, 6]), prompt=0).replays(1, 1, 1, 1, batch=2)
    assert paged and all(problem.gain > 1 for problem in paged)


@pytest.mark.parametrize("name", ["deepseek_v3", "gemma3n", "gemma4", "gemma4_shared", "falcon_h1"])
def test_models_that_use_their_buffers_in_other_ways(name):
    Twins(build(name), prompt=1).replays(1, 1, 2, 2, *[1] * WINDOW, 3)


def test_a_model_lists_the_launch_that_appends_in_place_of_its_parts():
    twins = Twins(build("qwen3"))
    listed = problems(twins.model, tokens(1), twins.ours)
    assert {p.operation: n for p, n in listed.items() if p.operation != "matmul"} == {"append": 2}


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_the_models_python_runs_once_however_the_buffers_grow(name, monkeypatch):
    runs, run = [], step.capture_step
    monkeypatch.setattr(step, "capture_step", lambda *a: runs.append(1) or run(*a))

    def roomy(capacity, length, growth, most=99):
        return min(length + -length % 4, most)

    monkeypatch.setattr(adapters, "_roomy", roomy)
    trusting(monkeypatch, roomy)
    twins = Twins(build(name), prompt=1)
    twins.replays(*[1] * 6)
    assert len(traces(twins.model)) > len(runs) == 1


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_a_grown_step_is_the_one_that_the_rules_would_give(paged, monkeypatch, name):
    twins = Twins(build(name), prompt=254)
    twins.replays(1, 1)
    with mock.patch.object(fusing, "choose", None):
        twins.replays(1, 1)
    first, grown = traces(twins.model)
    autotune.unpatch()
    autotune.patch()
    twins.replays(1)
    [fresh] = traces(twins.model)
    assert first.fused.tuned != grown.fused.tuned == fresh.fused.tuned
    ours, theirs = ([(n.kind, n.shape) for n in p.fused.graph.nodes] for p in (grown, fresh))
    assert ours == theirs


def test_the_kernel_of_a_longer_range_is_checked_as_the_buffers_reach_it(paged, monkeypatch):
    plan = dispatcher.plan

    def faulty(problem):
        if problem.operation != "append" or problem.keys <= 1024:
            return plan(problem)
        return lambda *arrays: [array * 1.1 for array in plan(problem)(*arrays)]

    monkeypatch.setattr(dispatcher, "plan", faulty)
    twins = Twins(build("llama", num_hidden_layers=1), prompt=1023)
    twins.replays(1)
    with pytest.warns(RuntimeWarning, match="differed"):
        twins.replays(1, 1)
    assert [trace.paged for trace in traces(twins.model)] == [True, False]


def test_a_window_takes_effect_once_the_buffers_outgrow_it(paged):
    sliding = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 257}
    twins = Twins(build("llama", **sliding), [KVCache(), KVCache()], prompt=254)
    twins.replays(*[1] * 8)
    assert {(problem.keys, problem.window) for problem in paged} == {(256, 0), (512, 0), (512, 257)}


def test_with_no_winner_at_a_longer_capacity_the_buffers_are_written(monkeypatch):
    plan = dispatcher.plan
    monkeypatch.setattr(dispatcher, "plan", lambda p: plan(p) if p.size <= 256 else None)
    twins = paged_twins(prompt=251)
    twins.replays(1, 1, 1, 1)
    assert not any(map(has_page, twins.ours))


@pytest.mark.parametrize(
    "kind", [KVCache, lambda: RotatingKVCache(21, 2), lambda: RotatingKVCache(5)]
)
def test_pages_fill_while_the_program_trims_and_looks_at_some_layers(kind):
    chance, twins = random.Random(0), paged_twins(cache=[kind(), kind()], prompt=2)
    for _ in range(60):
        twins.step(chance.choice([1, 1, 1, 4]))
        if twins.ours[0].is_trimmable() and chance.random() < 0.4:
            count = chance.randrange(min(5, twins.ours[0].offset))
            twins.both(lambda cache, count=count: trim_prompt_cache(cache, count))
        if chance.random() < 0.1:
            assert chance.choice(twins.ours).nbytes


def _pickled(cache):
    return pickle.loads(pickle.dumps(cache))


def _through_vars(cache):
    vars(twin := KVCache()).update(copy.deepcopy(vars(cache)))
    return twin


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, _pickled, _through_vars])
def test_a_copy_is_an_ordinary_cache(clone):
    twins = paged_twins()
    copies = [clone(layer) for layer in twins.ours]
    assert [vars(c).keys() for c in copies] == [vars(c).keys() for c in twins.theirs]
    same_caches(copies, twins.theirs)


def test_a_pickle_names_nothing_of_ours():
    assert b"autotune" not in pickle.dumps(paged_twins().ours)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.keys.__setitem__((..., slice(5, 7), slice(None)), 3.0),
        lambda layer: setattr(layer, "values", mx.ones((1, 1, 256, 32))),
        lambda layer: setattr(layer, "state", (*mx.ones((2, 1, 1, 256, 32)), 8)),
    ],
)
def test_what_the_program_writes_counts(change):
    twins = paged_twins()
    twins.both(lambda cache: change(cache[1]))
    twins.replays(1, 1)


def test_a_handle_that_was_let_go_is_paged_again():
    twins = paged_twins()
    held = twins.ours[0].keys
    twins.replays(1)
    assert not has_page(twins.ours[0]) and twins.ours[0].keys is held
    del held
    twins.replays(1)
    assert has_page(twins.ours[0])


def test_a_cache_that_is_emptied_frees_its_memory():
    twins = paged_twins(prompt=1000)
    mx.synchronize()
    before = mx.get_active_memory()
    for layer in twins.ours:
        layer.keys = layer.values = None
    mx.synchronize()
    assert before - mx.get_active_memory() >= 4 * 1000 * 32 * 4


def test_a_paged_cache_outlives_unpatch():
    twins, given = paged_twins(), tokens(20)
    autotune.unpatch()
    close(twins.model(given, cache=twins.ours), twins.model(given, cache=twins.theirs))


def test_buffers_that_one_thread_has_read_can_be_used_on_another():
    twins = paged_twins()
    with ThreadPoolExecutor(1) as pool:
        copies = pool.submit(copy.deepcopy, twins.ours).result()
    same_caches(copies, twins.theirs)


def test_the_classes_have_hooks_only_while_a_cache_is_on_loan():
    autotune.unpatch()
    own = dict(vars(KVCache)).keys() - {"__slotnames__"}
    twins = paged_twins()
    assert not hasattr(KVCache, "keys") and "__getattribute__" in vars(KVCache)
    assert twins.ours[0].keys is not None
    assert vars(KVCache).keys() - {"__slotnames__"} == own


@pytest.fixture
def early(monkeypatch):
    monkeypatch.setattr(program, "starts_early", lambda tokens: tokens > 1)


@pytest.mark.parametrize("with_pages", [True, False])
def test_a_step_that_checks_a_draft_starts_on_its_first_layers(monkeypatch, early, with_pages):
    if not with_pages:
        monkeypatch.setattr(program, "with_pages", lambda *_: None)
    twins = Twins(build("llama", num_hidden_layers=8))
    twins.replays(1, 3, 3)
    assert any(each.shares for each in traces(twins.model)) == with_pages
    for count, started in ((1, [0]), (3, [3, 4, 5])):
        logits = twins.model(tokens(count), cache=twins.ours)
        [group] = on_loan(twins.ours[0]).groups
        rows = group.pages or group.buffers[1::2]
        assert sum("label" not in graph_text(page) for page in rows) in started
        assert "label" in graph_text(rows[-1])
        mx.eval(logits)


@pytest.mark.parametrize("name", ["llama", "qwen3", "qwen3_5"])
def test_a_step_in_sections_is_right_across_a_flush_and_a_trim(monkeypatch, early, name):
    monkeypatch.setattr(program, "LEAST_LAYERS", 1)
    twins = Twins(build(name, num_hidden_layers=4), prompt=1)
    twins.replays(*[12] * 7)
    for cache in (twins.ours, twins.theirs):
        trim_prompt_cache(cache, 5)
    twins.replays(12, 12)
    assert any(each.shares for each in traces(twins.model))
