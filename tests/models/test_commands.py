"""What `tune --model` lists, `show --model` and `forget`."""

import json
from dataclasses import replace

import pytest

from autotune import backends
from autotune.bench import sampling
from autotune.bench.loading import ModelSpec
from autotune.bench.plan import ModelPlan
from autotune.lm.caches import Caches
from autotune.lm.verdicts import fingerprint
from autotune.ops.matmul.problem import Matmul
from autotune.results import STOCK, Strategy, Verdict
from autotune.store.database import open_store
from autotune.workloads import models
from tests import winners
from tests.command import command, here
from tests.models.forcing import TINY_EXPERTS, folder

pytest.importorskip("mlx_lm")

HEAD, UP = Matmul(1, 320, 128, "float32"), Matmul(1, 192, 128, "float32")
OTHER = Matmul(4, 64, 64)


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    for name, value in {"_WARM_SECONDS": 0, "_MOST_STEPS": 1, "_LONG_SECONDS": 0}.items():
        monkeypatch.setattr(sampling, name, value)


def data(*arguments):
    return json.loads(here(*arguments, "--json").stdout)


def won(problem):
    return winners.made_up(problem, "split_k", parts=2)


def verdict(name):
    backend, model = backends.current(), fingerprint(models.build(name, None, None)[0])
    rates = ((Strategy.STOCK, 100.0), (Strategy.TUNED, 90.0), (Strategy.REPLAY, 150.0))
    return Verdict(backend.device, backend.environment, model, name, 1, 1, Strategy.REPLAY, rates)


def test_models_and_workloads_add_up(tmp_path):
    named = []
    for index, size in enumerate((320, 384)):
        (parent := tmp_path / str(index)).mkdir()
        (parent / "w.csv").write_text(f"m,n,k,calls\n1,8,8,{size}")
        named += ["--model", folder(parent, vocab_size=size), "--workload", parent / "w.csv"]
    listed = data("tune", *named, "--m=1", "--dry-run")
    calls = {entry["n"]: entry["calls"] for entry in listed if entry["op"] == "matmul"}
    assert (calls[320], calls[384], calls[192], calls[8]) == (1, 1, 8, 704)


def test_a_short_chat_is_listed_however_many_spare_slots_its_buffers_have(tmp_path, monkeypatch):
    monkeypatch.setattr(Caches, "growth", lambda caches, weight_bytes: 2048)
    listed = data("tune", "--model", folder(tmp_path), "--m=1,4", "--dry-run")
    bounded = {(e["rows"], e["keys"]) for e in listed if e["op"] == "attention" and e["bounded"]}
    assert bounded >= {(1, 1024), (4, 1024)}


def test_attention_and_experts_are_listed_and_can_be_named(tmp_path):
    listed = data("tune", "--model", folder(tmp_path, TINY_EXPERTS), "--bits=4", "--dry-run")
    attention = [entry for entry in listed if entry["op"] == "attention"]
    assert {entry["bounded"] for entry in attention} == {False, True}
    assert 3000 < max(entry["keys"] for entry in attention) <= 4096
    assert {(e["experts"], e["n"], e["k"]) for e in listed if e["op"] == "gather_qmm"} == {
        (4, 64, 128),
        (4, 128, 64),
    }
    (tmp_path / "all.json").write_text(json.dumps(listed))
    again = here("tune", "--workload", tmp_path / "all.json", "--dry-run", "--json")
    # A workload is ordered by the time to be saved, and a model by its steps.
    assert sorted(json.loads(again.stdout), key=str) == sorted(listed, key=str) and not again.stderr
    word = "attention:heads=4,kv_heads=2,head_size=64,keys=900"
    [named] = data("tune", word, "--dtype=fp16", "--m=7", "--dry-run")
    assert (named["keys"], named["dtype"]) == (900, "float16")


def test_training_lists_each_product_both_ways_round(tmp_path):
    listed = data(
        "tune", "--model", folder(tmp_path), "--bits=4", "--train", "--m=256", "--dry-run"
    )
    found = {(entry["m"], entry["n"], entry["k"], entry["layout"]) for entry in listed}
    forward = {(128, 128), (64, 128), (192, 128), (128, 192), (320, 128)}
    assert found == {p for n, k in forward for p in ((256, n, k, "nt"), (256, k, n, "nn"))}


def test_show_says_what_a_model_will_get(tmp_path, db):
    name = folder(tmp_path)
    assert "not raced yet" in here("show", "--model", name).stdout
    winners.store(db, won(HEAD), replace(won(UP), config=STOCK, source=""))
    with open_store(db) as store:
        store.put_verdict(verdict(name))
    [found] = data("show", "--model", name)
    decode, verify, *_ = found["steps"]
    assert (decode["way"], decode["tokens_per_second"], verify["way"]) == ("replay", 150, None)
    assert decode["stock_is_best"] / decode["tuned"] == pytest.approx(4 * UP.cost / HEAD.cost)
    assert (verify["left"], found["problems"]["tuned"]) == (1, 1)
    assert sum(found["left"].values()) == found["problems"]["left"]
    replayed = (p for p in ModelPlan.of(ModelSpec(name), [1]).trace.calls if p.as_replayed == p)
    winners.store(db, *(winners.made_up(problem) for problem in replayed))
    assert data("show", "--model", name)[0]["steps"][0]["left"] == 0


@pytest.mark.filterwarnings("ignore:mlx-autotune")
def test_forget_removes_what_matches_and_no_more(tmp_path, db):
    name, backend = folder(tmp_path), backends.current()
    stale = replace(won(OTHER.at(5)), environment=replace(backend.environment, mlx="0.1"))
    chips = [replace(backend.device, name=chip) for chip in ("Apple M2", "Apple M2 Pro")]
    foreign = [replace(won(HEAD), device=chip) for chip in chips]
    winners.store(db, won(HEAD), won(UP.at(100)), won(OTHER), stale, *foreign)
    with open_store(db) as store:
        store.put_verdict(verdict(name))

    def forgotten(*options):
        gone = data("forget", *options)
        return sorted((e["m"], e["n"]) for e in gone["entries"]), len(gone["verdicts"])

    assert "say what to forget" in here("forget", status=2).stderr
    assert "Apple M2 Pro" in here("forget", "--device", "apple", status=2).stderr
    assert (
        "Would remove 6 entries and 1 verdict" in here("forget", "--device=all", "--dry-run").stdout
    )
    assert forgotten("4x64x64", "--state=stale") == ([], 0)
    assert forgotten("--state=stale") == ([(5, 64)], 0)
    assert forgotten("--model", name) == ([(1, 320), (100, 192)], 1)
    assert forgotten("--device", "apple m2") == ([(1, 320)], 0)
    assert "Removed 1 entry" in here("forget", "4x64x64").stdout
    assert [entry["device"] for entry in data("show")] == ["Apple M2 Pro"]


@pytest.mark.slow
def test_tune_ends_with_the_race_and_its_json_stays_a_list(tmp_path, db):
    result = command("tune", "--model", folder(tmp_path), "--m=1", "--budget=40", "--json")
    assert json.loads(result.stdout)[0]["op"] and "Tokens a second of" in result.stderr
    with open_store(db) as store:
        assert {(v.tokens, v.context > 64) for v in store.verdicts()} == {(1, False), (1, True)}
        assert all(v.name.startswith(f"{v.given_name} (llama, ") for v in store.verdicts())


def test_a_model_that_mlx_lm_cannot_batch_is_listed_raced_and_benched(tmp_path):
    # Its caches can be merged, but its RoPE needs a single offset.
    name = folder(tmp_path, rope_scaling={"type": "dynamic", "factor": 2.0})
    listed = data("tune", "--model", name, "--m=1,4", "--dry-run")
    assert {(e["batch"], e["rows"]) for e in listed if e["op"] == "attention"} == {(1, 1), (1, 4)}
    plan = ModelPlan.of(ModelSpec(name), [1, 4])
    assert {job.name for job in plan.jobs} == {"decode", "verify"}
    assert "batches are left out" in plan.notes[0]
    result = here("bench", "--model", name, "--jobs=decode,batch")
    assert "batch is left out: mlx-lm cannot batch this model" in result.stderr
