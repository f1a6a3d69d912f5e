"""MLX's limits on a command buffer, from their race in child processes to a program under `run`."""

import json
import os
import sys
from dataclasses import replace
from math import inf

import pytest

from autotune import backends
from autotune.bench import buffer_limits, race
from autotune.bench.buffer_limits import CANDIDATES, MLX_OWN
from autotune.bench.jobs import Job
from autotune.bench.loading import ModelSpec
from autotune.bench.plan import ModelPlan
from autotune.bench.racer import Racer
from autotune.measure import harness
from autotune.measure.session import Session
from autotune.ops.formats import Quantization
from autotune.patching.buffer_limits import for_command
from autotune.results import LIMITS, Strategy
from autotune.search.order import Tier
from autotune.store.database import open_store
from tests.models.commands import cli
from tests.models.forcing import folder

pytest.importorskip("mlx_lm")

SMALL, LARGE = CANDIDATES
GB = 10**9
REAL_SAMPLE = Racer.sample


def variables(limits):
    return {name: str(value) for name, value in limits}


def store_verdict(db, name, limits=(), model="a", **changes):
    verdict = race.decide(model, f"{name} (llama, 4-bit)", Job("decode"), {Strategy.STOCK: [1.0]})
    with open_store(db) as store:
        store.put_verdict(replace(verdict, limits=limits, **changes))


def scripted_sample(racer):
    """Really takes the steps, and then reports a time that depends on the child's own limits."""
    seconds, peak = REAL_SAMPLE(racer)
    assert seconds > 0 and peak > 0
    return {None: 1.0, "200": 0.7, "1000": 0.99}[os.environ.get(LIMITS[0])], peak


@pytest.mark.slow
def test_limits_that_win_in_their_own_process_reach_a_program_that_names_the_model(
    tmp_path, db, monkeypatch
):
    monkeypatch.setattr(buffer_limits, "BACKENDS", ("cpu", *buffer_limits.BACKENDS))
    monkeypatch.setattr(buffer_limits, "_PROMPT", Job("prompt", 20))
    monkeypatch.setattr(buffer_limits, "_DECODE_ROUNDS", 6)
    monkeypatch.setattr(Racer, "sample", scripted_sample)
    plan, notes = ModelPlan.of(ModelSpec(name := folder(tmp_path)), [1]), []
    store_verdict(db, name, model=plan.fingerprint)
    with Session(harness.for_backend()) as session, open_store(db) as store:
        pauses = race.Races(session, store, {}, [plan], notes.append).interludes(600)
        for pause in pauses:
            pause.run(600)
            [verdict] = store.verdicts()
            assert verdict.limits == (SMALL if pause.after >= Tier.LONGEST_PROMPT else ())
        assert buffer_limits.unraced(plan, [verdict]) is None
    assert len(notes) == 1 and "1.43x as fast" in notes[0]
    program = "import json, os; print(json.dumps(dict(os.environ)))"
    result = cli("run", "--", sys.executable, "-c", program, "--model", name)
    assert json.loads(result.stdout).items() >= variables(SMALL).items()


class ScriptedProcess:
    """Stands in for a child. `script` gives a job's seconds and peak bytes under its limits."""

    def __init__(self, script, loads, limits):
        self.script, self.loads, self.limits = script, loads, tuple((limits or {}).items())

        self.job = None

    def start(self):
        pass

    def stop(self):
        self.loads.append((self.limits, 0))

    def call(self, deadline, method, *arguments):
        if method is Racer.load:
            self.loads.append((self.limits, arguments[1]))
        elif method is Racer.begin:
            self.job = arguments[0].name
        return self.script.get((self.limits, self.job), (1.0, 5 * GB))


@pytest.mark.parametrize("weights", [4 * GB, 20 * GB], ids=["all at once", "two at a time"])
@pytest.mark.parametrize(
    ("script", "kept", "remark"),
    [
        ({}, MLX_OWN, None),
        ({(SMALL, "decode"): (0.97, 0)}, MLX_OWN, None),
        ({(SMALL, "decode"): (0.8, 0), (LARGE, "decode"): (0.5, 0)}, LARGE, "2.00x"),
        ({(SMALL, "decode"): (0.5, 0), (LARGE, "decode"): (0.8, 0)}, SMALL, "2.00x"),
        ({(SMALL, "decode"): (0.8, 0), (SMALL, "verify"): (1.1, 0)}, MLX_OWN, "verify 4"),
        ({(SMALL, "decode"): (0.8, 0), (SMALL, "prompt"): (1, 8 * GB)}, MLX_OWN, "more memory"),
        (
            {(SMALL, "decode"): (0.8, 0), (LARGE, "decode"): (0.5, 0), (LARGE, "batch"): (2, 0)},
            SMALL,
            "1.25x",
        ),
    ],
)
def test_limits_are_kept_only_if_they_gain_and_harm_nothing(
    monkeypatch, weights, script, kept, remark
):
    loads = []
    monkeypatch.setattr(
        buffer_limits, "RacerProcess", lambda limits=None: ScriptedProcess(script, loads, limits)
    )
    backend = backends.current()
    backend = replace(backend, limits=replace(backend.limits, memory_bytes=32 * GB))
    jobs = Job("decode"), Job("verify", 4), Job("batch", 4)
    plan = ModelPlan(None, "name", True, "a", weights, None, jobs, ())
    result = buffer_limits.race(backend, plan, None, inf)
    assert result.limits == kept
    assert remark in result.remark if remark else result.remark is None
    held = {}
    for limits, room in loads:
        held[limits] = min(room, weights)
        assert sum(held.values()) < 32 * GB
    assert not any(held.values())


def test_limits_are_not_raced_where_run_could_not_use_them(tmp_path, db, monkeypatch):
    plan = ModelPlan.of(ModelSpec(folder(tmp_path)), [1])
    assert not ModelPlan.of(ModelSpec(plan.name, packing=Quantization()), [1]).as_named
    known = [race.decide(plan.fingerprint, plan.name, Job("decode"), {Strategy.STOCK: [1.0]})]
    monkeypatch.setattr(buffer_limits, "BACKENDS", (backends.current().name,))
    assert buffer_limits.unraced(plan, known) == known[0]
    assert not buffer_limits.unraced(plan, [replace(known[0], limits=MLX_OWN)])
    assert not buffer_limits.unraced(replace(plan, as_named=False), known)
    monkeypatch.setenv(LIMITS[1], "7")
    assert not buffer_limits.unraced(plan, known)


def test_run_sets_limits_only_for_the_models_that_they_won_for(tmp_path, db, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    assert for_command(["generate", "--model", "mine"]) == {}
    store_verdict(db, "mine/", SMALL)
    store_verdict(db, "mine/", context=16384)
    store_verdict(db, "mine/", model="a/kv4")
    store_verdict(db, "org/lost", MLX_OWN, "b")
    store_verdict(db, "org/unraced", (), "c")
    store_verdict(
        db, "org/old", LARGE, "d", environment=replace(backends.current().environment, mlx="0")
    )
    for words in (["--model", "mine"], [f"--model={tmp_path}/mine", "", "~no-such-user/x"]):
        assert for_command(["generate", *words]) == variables(SMALL)
    others = ([], ["org/lost"], ["org/old"], ["mine", "org/lost"], ["mine", "org/unraced"])
    for words in (*others, ["mine", "--train"]):
        assert for_command(["generate", *words]) == {}
    for name in (LIMITS[0], "MLX_AUTOTUNE_DISABLE"):
        with monkeypatch.context() as patch:
            patch.setenv(name, "1")
            assert for_command(["generate", "mine"]) == {}
