"""`bench --model`: what it runs and counts. How long that takes is for the benchmarks."""

import json
from contextlib import closing
from dataclasses import replace
from itertools import islice

import mlx.core as mx
import pytest

from autotune import backends
from autotune.bench import generators, jobs, loading, sampling, scaling, throughput
from autotune.bench.jobs import Job
from autotune.bench.loading import ModelSpec
from autotune.compiler import check
from autotune.errors import AutotuneError
from autotune.results import Strategy
from autotune.workloads import caches, model_problems, models
from tests.command import here
from tests.models import forcing
from tests.models.commands import data
from tests.models.forcing import TINY_GPT2, folder, force_plain

pytest.importorskip("mlx_lm")

RELEASED_KEYS = {"m", "way", "step_ms", "graph_ms", "speedup", "low", "high", "tuned", "fallback"}
RELEASED_KEYS |= {"logit_error", "logit_largest", "same_top"}
SLIDING = {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 16}
MAMBA = {"model_type": "mamba", "state_size": 4, "conv_kernel": 4, "time_step_rank": 4}
MAMBA |= {"use_bias": False, "use_conv_bias": True}


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(sampling, "_WARM_SECONDS", 0)
    monkeypatch.setattr(sampling, "_MOST_STEPS", 1)
    monkeypatch.setattr(sampling, "_LONG_SECONDS", 0)


def bench(name, text, strategies=(Strategy.STOCK, None)):
    loaded = loading.load(ModelSpec(name))
    return list(throughput.run(loaded, jobs.choose(text, None), strategies, lambda *_: None, print))


def problems(name, m):
    return model_problems.trace(models.build(name, None, None)[0], [m]).calls


def test_jobs_are_chosen_by_name_or_by_m():
    assert [job.name for job in jobs.choose(None, None)] == list(jobs.FULL_SIZES)
    assert jobs.choose(None, [1, 3]) == [Job("decode"), Job("verify", 3)]
    assert jobs.choose("Batch, long=512", [1]) == [Job("decode"), Job("batch"), Job("long", 512)]
    for text in ("", "decod", "decode=2", "long=", "prompt=0"):
        with pytest.raises(AutotuneError):
            jobs.choose(text, None)


@pytest.mark.parametrize("changes", [{}, SLIDING, MAMBA], ids=["full", "sliding", "state-space"])
@pytest.mark.parametrize(
    ("job", "shape"),
    [(Job("decode"), (1, 1)), (Job("verify"), (1, 4)), (Job("batch", 3), (3, 1))],
    ids=str,
)
def test_each_step_is_one_call_of_the_jobs_size(tmp_path, monkeypatch, changes, job, shape):
    loaded = loading.load(ModelSpec(folder(tmp_path, **changes)))
    cache, own, shapes = loading.filled_cache(loaded), type(loaded.model).__call__, []

    def spy(model, tokens, **keywords):
        shapes.append(tokens.shape)
        return own(model, tokens, **keywords)

    monkeypatch.setattr(type(loaded.model), "__call__", spy)
    texts = []
    for _ in range(2):
        with closing(generators.start(loaded, job, cache)) as steps:
            next(steps)
            shapes.clear()
            texts.append(list(islice(steps, 3)))
        assert shapes == [shape] * 3
    assert texts[0] == texts[1]


def test_every_job_reports_its_tokens_and_calls(tmp_path, db, monkeypatch):
    name = folder(tmp_path)
    force_plain(db, monkeypatch, [p for p in problems(name, 4) if p.op == "matmul"])
    before = mx.default_stream(mx.default_device())
    records = bench(name, "decode,verify,batch,prompt=5,long=300")
    assert mx.default_stream(mx.default_device()) == before
    # A step has 15 products and 2 attentions.
    shown = ("job", "m", "cached_tokens", "tuned", "fallback")
    assert [tuple(r[key] for key in shown) for r in records if r["way"] == "tuned"] == [
        ("decode", 1, 64, 0, 17),
        ("verify", 4, 64, 15, 2),
        ("batch", 4, 64, 15, 2),
        ("prompt", 5, 0, 15, 2),
        ("long", 1, 300, 0, 17),
    ]
    for record in records:
        assert record.keys() >= RELEASED_KEYS
        assert record["tokens_per_second"] == pytest.approx(record["m"] / record["step_ms"] * 1e3)
        assert record["low"] <= record["speedup"] <= record["high"]
        assert record["logit_error"] < 1e-3 and record["same_text"]
    replayed = {record["job"] for record in records if record["replayed"]}
    assert replayed >= {"verify", "batch"} and "decode" not in replayed


@pytest.mark.parametrize(("factor", "error", "same"), [(1.25, 0.25, True), (-1, 2, False)])
def test_a_kernel_that_is_off_shows(tmp_path, db, monkeypatch, factor, error, same):
    def plan(problem, params, backend):
        plain = forcing._plan(problem, params, backend)
        return lambda operands: [y * factor for y in plain(operands)]

    name = folder(tmp_path)
    # A replay's own check would leave the kernel out.
    monkeypatch.setattr(check, "_judge", lambda comparisons: set())
    monkeypatch.setattr(forcing, "PLAIN", replace(forcing.PLAIN, plan=plan))
    force_plain(db, monkeypatch, [p for p in problems(name, 1) if getattr(p, "n", 0) == 320])
    _, tuned = bench(name, "decode")
    assert tuned["logit_error"] == pytest.approx(error, abs=1e-3)
    assert tuned["same_text"] is same and tuned["same_top"] == same


@pytest.mark.parametrize("changes", [{}, SLIDING], ids=["full", "sliding"])
def test_verifying_meets_one_number_of_keys(tmp_path, monkeypatch, changes):
    loaded = loading.load(ModelSpec(folder(tmp_path, **changes)))
    cache, own, offsets = loading.filled_cache(loaded), type(loaded.model).__call__, []

    def spy(model, tokens, cache):
        offsets.append(cache[0].offset)
        return own(model, tokens, cache=cache)

    monkeypatch.setattr(type(loaded.model), "__call__", spy)
    with closing(generators.start(loaded, Job("verify"), cache)) as steps:
        list(islice(steps, 5))
    assert offsets == [64] * 5


def test_a_long_context_has_its_length_and_leaves_the_first_cache_alone(tmp_path):
    loaded = loading.load(ModelSpec(folder(tmp_path, **SLIDING)))
    cache = loading.filled_cache(loaded)
    assert [layer.offset for layer in loading.lengthened(cache, 1000)] == [1000, 1000]
    assert [layer.offset for layer in cache] == [64, 64]


def test_large_jobs_are_cut_to_the_machine_and_the_model(tmp_path, monkeypatch):
    loaded = loading.load(ModelSpec(folder(tmp_path)))
    cache = loading.filled_cache(loaded)
    monkeypatch.setattr(scaling, "_within", lambda loaded, job, cache, seconds: job.m < 100)
    assert scaling.fit(loaded, Job("prompt"), cache, 2) == Job("prompt", 128)
    assert scaling.fit(loaded, Job("prompt", 4096), cache, 2) == Job("prompt", 4096)
    assert scaling.fit(loaded, Job("long"), cache, 2) == Job("long", 16384)
    backend, room = backends.current(), 4 * caches.bytes_at(cache, 5000)
    limits = replace(backend.limits, memory_bytes=loading.weight_bytes(loaded.model) + room)
    monkeypatch.setattr(backends, "current", lambda: replace(backend, limits=limits))
    assert scaling.fit(loaded, Job("long"), cache, 2) == Job("long", 4096)
    assert scaling.fit(loaded, Job("long", 262144), cache, 2) == Job("long", 4096)
    gpt2 = loading.load(ModelSpec(folder(tmp_path, TINY_GPT2)))
    assert scaling.fit(gpt2, Job("long"), loading.filled_cache(gpt2), 2).size < 4096
    with pytest.raises(AutotuneError, match="4,096 positions"):
        scaling.fit(gpt2, Job("long", 4096), cache, 2)


def test_a_quantized_cache_is_what_every_job_runs_over(tmp_path, monkeypatch):
    from mlx_lm.models.llama import Model

    own, seen = Model.__call__, set()

    def spy(model, tokens, cache):
        seen.add((getattr(cache[0], "bits", None), cache[0].offset))
        return own(model, tokens, cache=cache)

    monkeypatch.setattr(Model, "__call__", spy)
    options = "--kv-bits=8", "--context=700", "--jobs=decode,batch,prompt=5", "--json"
    result = here("bench", "--model", folder(tmp_path, head_dim=64), *options)
    found = {(r["job"], r["cached_tokens"]) for r in json.loads(result.stdout)["results"]}
    assert found == {("decode", 64), ("prompt", 0), ("long", 700)}
    assert seen >= {(8, 0), (8, 64), (8, 700)}
    # Only the steps that fill the first cache run over a plain one.
    assert {at for bits, at in seen if not bits} == {0, 1, 2}
    assert "batch is left out: mlx-lm cannot batch a quantized cache" in result.stderr


@pytest.mark.parametrize(
    "option", ["--kv-bits=7", "--kv-bits=0", "--context=0", "--context=262145"]
)
def test_a_bad_cache_or_context_is_named(option):
    for command in ("tune", "bench"):
        assert (
            f"{option.split('=')[0]} must be" in here(command, "--model=x", option, status=2).stderr
        )
    assert "--adapter-path needs --model" in here("tune", "--adapter-path=x", status=2).stderr


def test_a_step_that_fails_gets_one_line(tmp_path):
    with pytest.raises(AutotuneError, match="step failed"):
        bench(folder(tmp_path, num_attention_heads=3), "decode")


@pytest.mark.slow
def test_json_from_a_config_alone(tmp_path):
    report = data("bench", "--model", folder(tmp_path), "--bits", "4", "--m", "2")
    assert (report["weights"], report["cached_tokens"]) == ("random", 64)
    assert [(r["m"], r["way"]) for r in report["results"]] == [(2, "stock"), (2, "tuned")]
