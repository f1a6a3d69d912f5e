"""The search, in its real child process, with scripted times."""

from dataclasses import replace

import pytest

import autotune
from autotune import AutotuneError, backends
from autotune.ops.formats import Quantization
from autotune.ops.matmul.problem import Epilogue, Matmul
from autotune.results import STOCK, Config, State, Status
from autotune.search.outcome import Reason
from tests import winners
from tests.dispatch.forcing import counting
from tests.search import faults
from tests.search.faults import PROBLEM, REAL, Script, faulty, harness, stored, tune


def test_the_fastest_candidate_is_confirmed_stored_and_dispatched():
    [outcome] = tune(harness(Script({"upcast": 60.0, "split_k parts=4": 40.0}, noise=0.01)))
    [winner], trials = stored()
    assert winner == outcome.entry
    assert (winner.config, winner.state) == (Config.of("split_k", {"parts": 4}), State.CONFIRMED)
    assert 2.3 < winner.low <= winner.speedup <= winner.high < 2.7
    assert 0 < winner.error < 1e-3
    assert winner.scratch_bytes > 4 * 48 * 512
    assert len({trial.config for trial in trials}) == len(trials) > 5
    autotune.reload()
    x, w = faults.ones(PROBLEM)
    with counting(tuned=1):
        assert autotune.tuned_matmul(x, w.T)[3, 47] == 512


@pytest.mark.parametrize("time_us", [150.0, 100.0, 98.0])
def test_without_a_clear_gain_stock_is_stored(time_us):
    [outcome] = tune(harness(Script({"upcast": time_us}, noise=0.002), REAL["upcast"]))
    assert (outcome.entry.config, outcome.entry.speedup) == (STOCK, 1.0)
    assert stored()[0] == [outcome.entry]


def test_a_problem_with_no_candidate_is_stored_as_stock():
    [outcome] = tune(harness(Script({}), REAL["upcast"]), [replace(PROBLEM, dtype="float32")])
    assert outcome.entry.config == STOCK


def test_a_noisy_machine_stores_nothing_and_says_so():
    # Alternating times give a wide interval however the samples fall.
    [outcome] = tune(harness(faults.erratic, REAL["upcast"]))
    assert (outcome.entry, outcome.reason) == (None, Reason.NOISY)
    assert stored()[0] == []
    [outcome] = tune(harness(Script({"upcast": 50.0}), REAL["upcast"]))
    assert outcome.entry.config.family == "upcast"
    assert len(stored()[1]) == 1


@pytest.mark.parametrize("slow_m", [33, 64])
def test_a_range_winner_must_win_at_both_ends(slow_m):
    script = Script({"upcast": 50.0}, at_m=(slow_m, 120.0))
    [outcome] = tune(harness(script, REAL["upcast"]), [replace(PROBLEM, m=40)])
    assert outcome.entry.config == STOCK
    assert f"M={slow_m}" in outcome.note


def test_a_winner_may_not_lose_when_it_is_called_uncompiled():
    [outcome] = tune(harness(Script({"upcast": 90.0}, uncompiled=30.0), REAL["upcast"]))
    assert outcome.entry.config == STOCK
    assert "host" in outcome.note


def test_a_fused_winner_must_beat_the_winners_of_its_parts():
    fused = replace(PROBLEM, epilogue=Epilogue(activation="relu"))
    part, whole = tune(harness(faults.unfused_is_as_fast, REAL["upcast"]), [fused])
    assert (part.problem, part.entry.config.family) == (PROBLEM, "upcast")
    assert (whole.problem, whole.entry.config) == (fused, STOCK)
    assert "unfused" in whole.note


@pytest.mark.parametrize(
    "planted",
    [
        {"crash": (Status.CRASH, "Segmentation"), "hang": (Status.TIMEOUT, "more than")},
        {"memory": (Status.MEMORY, "MemoryError"), "killed": (Status.MEMORY, "killed")},
        {"wrong": (Status.WRONG, "error"), "nan": (Status.WRONG, "nan")},
        {"raise": (Status.ERROR, "illegal address"), "compile": (Status.COMPILE, "semicolon")},
    ],
    ids="-".join,
)
def test_a_bad_candidate_costs_one_trial_and_is_not_tried_again(planted):
    script = Script({"faulty": 10.0, "upcast": 50.0})
    seconds = 8.0 if "hang" in planted else 60.0
    made = harness(script, faulty(*planted), REAL["upcast"], trial_seconds=seconds)
    [outcome] = tune(made)
    assert outcome.entry.config.family == "upcast"
    trials = {faults.FAULTS[t.config.params["fault"]]: t for t in stored()[1] if t.config.items}
    for fault, (status, cause) in planted.items():
        assert trials[fault].status is status
        assert cause in trials[fault].detail
    tune(made, retune=True)
    assert [trial.config.family for trial in stored()[1]].count("faulty") == len(planted)


def test_a_time_under_the_memory_floor_is_a_fault():
    backend = backends.current()
    small_cache = replace(backend, limits=replace(backend.limits, cache_bytes=2**16))
    [outcome] = tune(harness(Script({"upcast": 0.5}), REAL["upcast"], backend=small_cache))
    assert outcome.entry.config == STOCK
    assert [trial.status for trial in stored()[1]] == [Status.UNDER_FLOOR]


def test_a_tuned_problem_is_not_searched_again_until_asked():
    made = harness(Script({"upcast": 50.0}), REAL["upcast"], REAL["swap"])
    [first], [second] = tune(made), tune(made)
    assert (second.entry, second.note) == (first.entry, "already tuned")
    assert len(stored()[1]) == 3
    [third] = tune(replace(made, timer=Script({"swap": 20.0})), retune=True)
    assert third.entry.config.family == "swap"


def test_a_shipped_winner_is_only_confirmed(monkeypatch):
    shipped = winners.made_up(PROBLEM, "split_k", parts=2)
    winners.ship(monkeypatch, shipped)
    [outcome] = tune(harness(Script({"split_k": 50.0, "upcast": 10.0})))
    assert [trial.config for trial in stored()[1]] == [outcome.entry.config] == [shipped.config]


def test_a_shipped_winner_that_loses_here_starts_the_search(monkeypatch):
    shipped = winners.made_up(PROBLEM, "split_k", parts=2)
    winners.ship(monkeypatch, shipped)
    [outcome] = tune(harness(Script({"upcast": 10.0})))
    assert outcome.entry.config.family == "upcast"


def test_a_shipped_winner_that_loses_to_slow_launches_starts_no_search(monkeypatch):
    shipped = winners.made_up(PROBLEM, "split_k", parts=2)
    winners.ship(monkeypatch, shipped)
    [outcome] = tune(harness(Script({}), ceilings=faults.slow_launches))
    assert (outcome.entry.config, outcome.entry.bound) == (STOCK, "launch")
    assert len(stored()[1]) == 1


def test_where_stock_was_shipped_only_a_neighbours_winner_is_tried(monkeypatch):
    neighbour = winners.made_up(replace(PROBLEM, m=8), "split_k", parts=2)
    shipped = winners.made_up(PROBLEM), neighbour
    winners.ship(monkeypatch, *shipped)
    [outcome] = tune(harness(Script({})))
    assert outcome.entry.config == STOCK
    assert [trial.config for trial in stored()[1]] == [neighbour.config]


def test_tune_from_python_with_the_real_timer():
    [entry] = autotune.tune([{"m": 1, "n": 256, "k": 256, "dtype": "fp16", "bits": 4}], budget=20)
    assert (entry["m"], entry["bits"], entry["region"]) == (1, 4, "gemv")
    trials = stored()[1]
    assert {t.problem for t in trials} == {Matmul(1, 256, 256, "float16", "nt", Quantization())}
    assert all(t.status is Status.OK and t.time_us > 0 and t.stock_us > 0 for t in trials)
    assert (entry["kernel"] is None) == (entry["note"] == Reason.NOISY.value)


@pytest.mark.parametrize(
    ("problems", "options", "cause"),
    [(["4x0"], {}, "MxNxK"), (7, {}, "a path or a list"), (["1x2x3"], {"budget": -1}, "budget")],
)
def test_tune_names_bad_input(db, problems, options, cause):
    with pytest.raises(AutotuneError, match=cause):
        autotune.tune(problems, **options)
    assert not db.exists()
