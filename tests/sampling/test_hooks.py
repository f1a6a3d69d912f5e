"""The front ends' samplers reach the winner, and a seeded run gives stock's tokens."""

import sys
from types import ModuleType

import mlx.core as mx
import pytest
from mlx_lm import sample_utils
from mlx_lm.generate import BatchGenerator, generate_step
from mlx_lm.sample_utils import make_sampler

import autotune
from autotune import backends
from autotune.families import registry
from autotune.families.family import Family
from autotune.ops.sampling.operation import OPERATION
from autotune.ops.sampling.problem import Sampling
from autotune.patching import hooks
from autotune.workloads import model_problems
from tests import winners
from tests.lm.architectures import build
from tests.lm.conftest import pristine  # noqa: F401
from tests.lm.test_server import saved, serving

PROBLEM = Sampling(1, 96, "float32")
ROWS = OPERATION.inputs(PROBLEM.at(3), 0).logprobs


@pytest.fixture
def planned(db, monkeypatch):
    """A winner that runs stock's arithmetic, and lists the rows and settings of each new call."""
    seen = []

    def run(call):
        seen.append((call.logprobs.size // 96, *call[1:]))
        return OPERATION.stock_call(Sampling(1, 96, "float32", *call[1:]))(call.logprobs)

    family = Family("seen", frozenset(), {}, lambda *_: None, lambda *_: run, operation="sampling")
    monkeypatch.setitem(registry.for_backend(backends.current().name), family.name, family)
    winners.force(db, PROBLEM, family.name)
    seen.clear()
    return seen


def same_when_patched(work):
    def seeded():
        mx.random.seed(7)
        return work()

    wanted = seeded()
    autotune.patch()
    return seeded() == wanted


@pytest.mark.parametrize(
    ("settings", "last"),
    [
        ({"top_p": 0.8, "top_k": 20}, (0.8, 0, 20)),
        ({"top_p": 0.9, "min_p": 0.05, "top_k": 3}, (0.9, 0.05, 3)),
        ({"min_p": 0.05, "top_k": 3}, (0, 0.05, 3)),
        ({"top_p": 0.9, "min_p": 0.5, "min_tokens_to_keep": 4, "top_k": 3}, (0, 0, 3)),
        ({"top_p": 0.9, "xtc_probability": 0.5, "top_k": 3}, (0, 0, 3)),
    ],
    ids=str,
)
def test_a_sampler_made_earlier_ends_in_one_call(planned, settings, last):
    sampler = make_sampler(1.5, **settings)
    assert same_when_patched(lambda: [sampler(ROWS).tolist() for _ in range(20)])
    assert planned[-1] == (3, *last)


def test_only_the_last_call_of_a_chain_is_run(planned, monkeypatch):
    monkeypatch.setattr(sample_utils, "categorical_sampling", lambda rows, temp: rows)
    autotune.patch()
    graph = autotune.dispatch.probes.graph_text(make_sampler(1.0, 0.8, 0.01, top_k=20)(ROWS))
    assert len(planned) == 3 and graph.count('"Sort"') == graph.count('"ArgPartition"') == 1


def test_an_array_that_a_program_changes_between_filters_is_read_again(planned):
    def work():
        rows = sample_utils.apply_top_p(ROWS, 0.9)
        rows[:, 5] = 1.0
        return sample_utils.apply_top_k(top_k=1, logprobs=rows).tolist()

    assert same_when_patched(work) and planned[-1] == (3, 0, 0, 1)


def test_a_filter_imported_by_name_is_hooked_and_given_back(planned, monkeypatch):
    program = ModuleType("program")
    program.apply_top_k = own = sample_utils.apply_top_k
    monkeypatch.setitem(sys.modules, "program", program)
    assert same_when_patched(lambda: program.apply_top_k(ROWS, 2).tolist()) and planned
    autotune.unpatch()
    assert program.apply_top_k is own is sample_utils.apply_top_k


def test_a_filter_with_another_rule_is_left_alone(planned, monkeypatch):
    def apply_top_p(logprobs, top_p):
        return logprobs * top_p

    apply_top_p.__module__ = sample_utils.__name__
    monkeypatch.setattr(sample_utils, "apply_top_p", apply_top_p)
    autotune.patch()
    assert sample_utils.apply_top_p is apply_top_p


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("top_k", (96,)), ("top_k", (2.0,)), ("min_p", (1.5,)), ("min_p", (0.1, 1.0))],
)
def test_bad_settings_raise_as_before(planned, name, arguments):
    autotune.patch()
    with pytest.raises(ValueError, match="has to be"):
        getattr(sample_utils, f"apply_{name}")(ROWS, *arguments)


def test_the_generators_give_the_same_tokens(planned):
    model, sampler = build("llama"), make_sampler(0.7, 0.8, top_k=20)

    def generate():
        alone = generate_step(mx.array([1, 2]), model, max_tokens=6, sampler=sampler)
        batch = BatchGenerator(model, max_tokens=4, sampler=sampler)
        batch.insert([[3], [4, 5]])
        together = [[r.token for r in each] for each in iter(batch.next_generated, [])]
        batch.close()
        return [token for token, _ in alone], together

    assert same_when_patched(generate)
    assert {(1, 0.8, 0, 20), (2, 0.8, 0, 20)} <= set(planned)


def test_the_server_gives_the_same_tokens(planned, tmp_path, monkeypatch):
    settings = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "seed": 3}
    with serving(monkeypatch, ["--model", saved(tmp_path / "model", "llama")]) as ask:
        assert same_when_patched(lambda: ask([1], 6, **settings)[0])
    assert (1, 0.8, 0, 20) in planned


def test_mlx_vlm_gives_the_same_tokens_even_under_vmap(planned):
    from mlx_vlm.generate import ar

    chained = ar.make_sampler(0.7, 0.8, 0.01, top_k=20)
    seeded = ar._PositionedTargetSampler(temperature=0.7, top_p=0.9, top_k=5, seed=1)
    places = {"row_ids": [0, 1, 2], "positions": [4, 5, 6]}
    assert same_when_patched(
        lambda: (chained(ROWS).tolist(), seeded.sample_target(ROWS, **places).tolist())
    )
    assert {(3, 0.8, 0.01, 20), (3, 0, 0, 5), (3, 0.9, 0, 0)} <= set(planned)


def test_any_settings_are_recorded_as_the_problem_that_a_model_lists():
    read = autotune.dispatch.dispatcher.meter()
    with hooks.counting():
        make_sampler(1.0, 0.3, top_k=7)(ROWS[0])
    assert list(read()) == [PROBLEM]
    assert PROBLEM in model_problems.trace(build("llama"), [1]).calls
