"""Which way a step runs: by its verdict, by whether a winner fits, or on request."""

import json
import sys
from collections import Counter
from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.models import llama
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.tuner.utils import linear_to_lora_layers

import autotune
from autotune.bench import race
from autotune.bench.jobs import Job
from autotune.dispatch import dispatcher
from autotune.lm import caches, model_hook, runner, verdicts
from autotune.lm.problems import problems
from autotune.lm.replayer import NO_ATTENTION
from autotune.ops.matmul.problem import Matmul
from autotune.patching import hooks, recording, summary
from autotune.results import Strategy
from autotune.store.database import open_store
from tests.lm.architectures import build
from tests.lm.twins import REPLAYED, Twins, merged, tokens, traces
from tests.models.commands import cli
from tests.models.forcing import force_plain

FIRST = "it was the first step of its size"
STOCK_LINEAR = nn.Linear.__call__


def with_winners(db, monkeypatch, model, counts=(1,)):
    read = dispatcher.meter()
    with hooks.counting():
        for count in counts:
            model(tokens(count))
    products = [p for p in recording.problems(read()) if isinstance(p, Matmul)]
    force_plain(db, monkeypatch, products)


def raced(model, batch=1, tokens=1, **seconds):
    samples = {Strategy(way): [taken] * 9 for way, taken in seconds.items()}
    job = Job("batch", batch) if batch > 1 else Job("verify", tokens)
    return race.decide(verdicts.fingerprint(model), "tiny", job, samples)


def store(db, verdict):
    with open_store(db) as opened:
        opened.put_verdict(verdict)
    dispatcher.use(db)


def calls(twins):
    """The calls of one step that reached our hooks, tuned and not."""
    read = dispatcher.meter()
    twins.step()
    return recording.totals(read())


def test_with_nothing_tuned_patch_leaves_a_model_alone():
    own = llama.Model.__call__
    autotune.patch()
    assert llama.Model.__call__ is own


def test_a_model_that_a_winner_fits_is_replayed_from_its_second_step(db, monkeypatch):
    with_winners(db, monkeypatch, model := build("llama"))
    twins = Twins(model, fuse=False)
    assert twins.step() == FIRST
    assert calls(twins)[0] > 0
    assert twins.outcomes[REPLAYED] == 1
    assert calls(twins) == (0, 0)
    assert twins.outcomes[REPLAYED] == 2


def test_a_model_that_stores_its_weights_anew_in_each_step_settles(db):
    store(db, raced(model := build("gemma3n"), stock=2, replay=1))
    twins = Twins(model, fuse=False)
    for _ in range(2):
        twins.stock(tokens(20), twins.ours)
        for _ in range(4):
            model(tokens(1), cache=twins.ours)
        before = autotune.stats()["replayed"]
        for _ in range(4):
            model(tokens(1), cache=twins.ours)
        assert autotune.stats()["replayed"] - before == 4


def test_a_size_that_comes_now_and_then_is_not_traced(db, monkeypatch):
    with_winners(db, monkeypatch, model := build("llama"), (1, 3))
    twins = Twins(model, fuse=False)
    for _ in range(2):
        assert twins.step(3) == FIRST
        for _ in range(9):
            twins.step()
    assert len(traces(model)) == 1


def test_a_model_that_no_winner_fits_runs_on_mlxs_own_functions(db, monkeypatch):
    force_plain(db, monkeypatch, [Matmul(1, 8, 8, "float32", "nt")])
    twins = Twins(build("llama"), fuse=False)
    assert calls(twins)[1] > 0
    assert calls(twins) == (0, 0)
    assert list(twins.outcomes) == [runner.NO_WINNER]
    assert nn.Linear.__call__ is not STOCK_LINEAR


def test_on_a_gpu_one_token_is_not_replayed_under_a_mask_without_a_verdict(db, monkeypatch):
    monkeypatch.setattr(caches, "on_gpu", lambda: True)
    with_winners(db, monkeypatch, model := build("llama"), (1, 4))
    twins = Twins(model, fuse=False)
    assert [twins.step(), twins.step()] == [FIRST, NO_ATTENTION]
    assert calls(twins) == (0, 0)
    assert [twins.step(4), twins.step(4)] == [FIRST, REPLAYED]


@pytest.mark.parametrize(
    ("seconds", "way"),
    [
        ({"stock": 2, "tuned": 1.5, "replay": 1}, Strategy.REPLAY),
        ({"stock": 2, "tuned": 1, "replay": 1.5}, Strategy.TUNED),
        ({"stock": 2, "tuned": 2.1, "replay": 2}, Strategy.STOCK),
    ],
)
def test_steps_follow_the_verdict(db, monkeypatch, seconds, way):
    with_winners(db, monkeypatch, model := build("llama"))
    store(db, verdict := raced(model, **seconds))
    assert verdict.way is way and dict(verdict.rates)[Strategy.STOCK] == 0.5
    twins = Twins(model, fuse=False)
    twins.step(), twins.step()
    assert (calls(twins)[0] > 0) == (way is Strategy.TUNED)
    assert (twins.outcomes[REPLAYED] == 3) == (way is Strategy.REPLAY)


def test_a_gain_within_the_noise_leaves_stock_the_winner():
    samples = {
        Strategy.STOCK: [1.0] * 9,
        Strategy.REPLAY: [0.5, 1.2, 0.9, 1.1, 0.8, 0.9, 1.3, 0.7, 0.9],
    }
    assert race.decide("model", "tiny", Job("decode"), samples).way is Strategy.STOCK


def test_a_verdict_needs_no_winner_and_fuse_overrules_it(db):
    model = build("llama")
    store(db, raced(model, stock=2, replay=1))
    store(db, raced(model, tokens=4, stock=1, replay=2))
    twins = Twins(model, fuse=False)
    twins.replays(1, 1)
    assert [twins.step(3), twins.step(3)] == ["stock MLX won this model's race"] * 2
    autotune.fuse(model)
    twins.replays(3)


def test_a_verdict_from_another_version_of_mlx_is_not_followed(db):
    verdict = raced(model := build("llama"), stock=2, replay=1)
    store(db, replace(verdict, environment=replace(verdict.environment, mlx="0.1.0")))
    autotune.patch()
    before, cache = autotune.stats()["replayed"], make_prompt_cache(model)
    for _ in range(4):
        model(tokens(1), cache=cache)
    assert autotune.stats()["replayed"] == before


def test_a_fingerprint_knows_shapes_and_formats_but_not_weights_or_depth():
    same = [build("llama"), build("llama", num_hidden_layers=5)]
    others = [build("llama", bits=4), build("llama", bits=8), build("llama", mx.float16)]
    others += build("llama", intermediate_size=64), build("qwen3")
    assert len({*map(verdicts.fingerprint, same)}) == 1
    assert len({*map(verdicts.fingerprint, same + others)}) == 6


@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("stored_as", ["now", "ebb7d2921d8535a9"])
def test_a_verdict_is_found_with_an_adapter_and_under_its_released_name(db, adapted, stored_as):
    verdict = raced(model := build("llama"), stock=2, replay=1)
    store(db, verdict if stored_as == "now" else replace(verdict, model=stored_as))
    if adapted:
        linear_to_lora_layers(model, 1, {"rank": 4, "scale": 2.0, "dropout": 0.0})
        model.eval()
    twins = Twins(model, fuse=False)
    twins.replays(1, 1)


def test_a_backbone_alone_follows_its_models_verdict(db):
    store(db, raced(model := build("qwen3"), stock=2, replay=1))
    twins = Twins(model.model, make_prompt_cache(model), fuse=False)
    twins.replays(1, 1)


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize(("count", "tuned"), [(1, None), (1, 3), (1, 1.5), (3, 3), (3, 1.5)])
def test_a_step_that_cannot_replay_gets_no_strategy_that_may_lose(
    db, monkeypatch, fuse, count, tuned
):
    with_winners(db, monkeypatch, model := build("llama4"), (count,))
    if tuned:
        store(db, raced(model, tokens=count, stock=2, tuned=tuned, replay=1))
    twins = Twins(model, fuse=fuse)
    assert REPLAYED not in [twins.step(count) for _ in range(2)]
    read = dispatcher.meter()
    twins.step(count)
    assert (recording.totals(read())[0] > 0) == (tuned == 1.5)


def test_a_recording_counts_every_step(db, monkeypatch, tmp_path):
    with_winners(db, monkeypatch, model := build("llama"))
    cache = make_prompt_cache(model)
    with autotune.record(path := tmp_path / "calls.json"):
        for _ in range(5):
            model(tokens(1), cache=cache)
    heads = [p["calls"] for p in json.loads(path.read_text())["problems"] if p.get("n") == 96]
    assert heads == [5]


def test_a_product_whose_residual_is_not_fused_counts_once_in_the_share(db, monkeypatch):
    with_winners(db, monkeypatch, model := build("llama"))
    twins = Twins(model)
    with hooks.counting():
        twins.replays(1)
        read = dispatcher.meter()
        model(tokens(1), cache=twins.ours)
        products = {p: tally for p, tally in read().items() if isinstance(p, Matmul)}
    assert any(tally.fallback and not p.parts for p, tally in products.items())
    assert summary.lines(products, Counter())[0].startswith("100% ")


def test_disabling_wins_over_fuse(db, monkeypatch):
    monkeypatch.setenv("MLX_AUTOTUNE_DISABLE", "1")
    dispatcher.reload()
    twins = Twins(build("llama"))
    assert REPLAYED not in (twins.step(), twins.step(), twins.step())


def test_traces_may_be_kept_across_unpatch():
    twins = Twins(build("llama"))
    twins.replays(1)
    (old,) = traces(twins.model)
    with model_hook.keeping_captures():
        autotune.unpatch()
        autotune.patch()
        twins.replays(1)
        assert traces(twins.model)[0] is old


def test_fuse_says_what_it_cannot_do():
    with pytest.raises(autotune.AutotuneError, match="not str"):
        autotune.fuse("a model")
    with pytest.warns(RuntimeWarning, match="Linear holds no language model"):
        autotune.fuse(nn.Linear(2, 2))


def test_a_steps_problems_are_listed_without_changing_the_cache():
    cache = merged(model := build("llama"), [3, 5])
    found = problems(model, tokens(1, batch=2), cache)
    assert {p.m for p in found if isinstance(p, Matmul)} == {2}
    assert [(p.bounded, n) for p, n in found.items() if p.operation == "attention"] == [(True, 2)]
    assert cache[0]._idx == 5
    model = build("llama4")
    model(tokens(3), cache=(cache := make_prompt_cache(model)))
    assert not problems(model, tokens(1), cache)


PROGRAM = """
import autotune

import mlx.core as mx
from mlx_lm.generate import generate_step
from tests.lm.architectures import build
for name in ("llama", "llama4"):
    list(generate_step(mx.arange(20), build(name), max_tokens=5))
print(autotune.stats()["replayed"])
"""


@pytest.mark.slow
def test_run_says_what_was_replayed_and_why_not():
    result = cli("run", "--fuse", "--", sys.executable, "-c", PROGRAM)
    assert (result.returncode, result.stdout) == (0, "6\n"), result.stderr
    assert "6 of 12 model steps" in result.stderr
    assert "6 x replay does not know its kind of cache, ChunkedKVCache" in result.stderr


def test_a_model_that_is_imported_after_patch_is_hooked(db, monkeypatch):
    store(db, raced(build("llama"), stock=2, replay=1))
    autotune.patch()
    monkeypatch.delitem(sys.modules, "mlx_lm.models.llama")
    monkeypatch.setattr("mlx_lm.models.llama", llama)
    model = build("llama")
    assert type(model) is not llama.Model
    twins = Twins(model, fuse=False)
    twins.replays(1, 1)
