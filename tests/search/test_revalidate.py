"""`revalidate` after an upgrade of MLX: its order, its budget, its races and its summary."""

import shlex
from dataclasses import replace

import pytest

from autotune import backends
from autotune.bench import racer, sampling
from autotune.bench.loading import ModelSpec
from autotune.bench.plan import ModelPlan
from autotune.lm.verdicts import SHORT_CONTEXT
from autotune.measure import session as sessions
from autotune.measure.harness import Harness
from autotune.ops.formats import Quantization
from autotune.ops.matmul.problem import Epilogue
from autotune.results import Strategy
from autotune.search import revalidation
from autotune.search.order import Tier
from autotune.search.outcome import Reason
from autotune.search.tuner import Interlude
from autotune.store.database import open_store
from tests.command import here
from tests.models.forcing import folder
from tests.search.faults import PROBLEM, REAL
from tests.search.virtual import Device, VirtualSession
from tests.store.samples import verdict
from tests.winners import made_up

HERE = backends.current()
OLD = replace(HERE.environment, mlx="0.1")
ONE = PROBLEM.at(1)


def upgrade_from(problems, *verdicts):
    old = [replace(made_up(problem, "upcast"), environment=OLD) for problem in problems]
    with open_store() as store:
        store.merge(old, (), verdicts)
    return old


def revalidate(device, end, interludes=()):
    with VirtualSession(Harness(HERE, (REAL["upcast"],)), device) as session, open_store() as store:
        due = revalidation.due(store, HERE)
        return list(revalidation.revalidate(session, store, due, end, interludes))


def test_decoding_and_its_race_come_first_and_the_old_entries_stay():
    fused, device, paused = replace(ONE, epilogue=Epilogue(activation="relu")), Device(), []
    old = upgrade_from([ONE.at(64), fused, ONE.at(4), ONE])
    race = Interlude(Tier.ONE_TOKEN, 0, lambda seconds: paused.extend(device.requests))
    outcomes = revalidate(device, 100, [race])
    assert [outcome.problem for outcome in outcomes] == [ONE, fused, ONE.at(4), ONE.at(64)]
    assert [request[1] for request in paused if request[0] == "baseline"] == [ONE, fused]
    with open_store() as store:
        assert set(store.entries(HERE.device, OLD)) == set(old)


def test_the_budget_is_kept_and_a_second_run_carries_on():
    upgrade_from([replace(ONE, n=16 * size) for size in range(1, 9)])
    device = Device(stock_seconds=lambda problem: 0.4)
    reasons = [outcome.reason for outcome in revalidate(device, 20)]
    assert device.now <= 20 * 1.1 + 5
    assert reasons == [Reason.TUNED] * 2 + [Reason.HURRIED] + [Reason.UNREACHED] * 5
    assert [outcome.reason for outcome in revalidate(Device(), 20)] == [Reason.TUNED] * 6


@pytest.fixture
def quick(monkeypatch):
    """Entries are timed on a virtual device, and models are raced briefly, in this process."""
    pytest.importorskip("mlx_lm")
    monkeypatch.setattr(sessions, "Session", lambda harness: VirtualSession(harness, Device()))
    monkeypatch.setattr(racer, "ChildProcess", lambda *_: None)
    for name, value in {"_WARM_SECONDS": 0, "_MOST_STEPS": 1, "_LONG_SECONDS": 0}.items():
        monkeypatch.setattr(sampling, name, value)


def test_a_verdict_is_restored_by_a_race_in_the_format_that_was_tuned(quick, tmp_path):
    name = str(folder(tmp_path, max_position_embeddings=256))
    plan = ModelPlan.of(ModelSpec(name, "float16", Quantization()), [1])
    old = verdict(device=HERE.device, environment=OLD, model=plan.fingerprint, name=plan.name)
    upgrade_from([next(p for p in plan.trace.calls if p.op == "quantized_matmul")], old)
    said = here("revalidate", "--budget=600").stderr
    assert "Of 1 entry: 1 beat stock, 0 do not, 0 left" in said
    assert f"{plan.name}: 1 verdict restored, 0 left." in said
    with open_store() as store:
        [new] = (each for each in store.all_verdicts() if each != old)
        assert old in store.all_verdicts()
    assert (new.environment, new.model, new.context) == (HERE.environment, old.model, SHORT_CONTEXT)
    assert dict(new.rates)[Strategy.STOCK] != dict(old.rates)[Strategy.STOCK]
    assert here("revalidate").stderr.splitlines()[-1] == "There is nothing to do."


@pytest.mark.parametrize("fate", ["moved", "replaced"])
def test_for_a_model_that_is_gone_the_summary_says_what_to_run(quick, tmp_path, fate):
    name = str(folder(tmp_path) if fate == "replaced" else tmp_path / "my $model")
    old = verdict(
        device=HERE.device, environment=OLD, model="ab/kv8", name=f"{name} (llama, 4-bit)"
    )
    upgrade_from([], old)
    advice = shlex.split(here("revalidate").stderr.splitlines()[-1])
    assert advice == ["mlx-autotune", "tune", "--model", name, "--kv-bits", "8"]
    with open_store() as store:
        assert store.all_verdicts() == [old]
