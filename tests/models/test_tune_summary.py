"""What `tune --model` and `autotune.tune` take, and what they end with."""

import re
from math import inf

import mlx.core as mx
import pytest

import autotune
from autotune.bench import racer, sampling
from autotune.bench.jobs import Job
from autotune.errors import AutotuneError
from autotune.lm.verdicts import fingerprint
from autotune.measure.session import Session
from autotune.patching import hooks
from autotune.search import tuner
from autotune.search.outcome import Outcome, Reason
from autotune.store.database import open_store
from tests.command import here
from tests.models.forcing import folder, tiny
from tests.models.races import HEAD, won

pytest.importorskip("mlx_lm")


@pytest.fixture
def no_search(monkeypatch, db):
    """The search settles the head of the model and nothing else, and then pauses for every race."""

    def tune(session, store, workload, effort, replayed, interludes):
        store.put_entry(entry := won(HEAD))
        for interlude in interludes:
            interlude.run(effort.budget)
        for problem in workload:
            settled = problem == HEAD
            yield Outcome(
                problem,
                Reason.TUNED if settled else Reason.UNREACHED,
                "",
                entry if settled else None,
            )

    monkeypatch.setattr(tuner, "tune", tune)
    monkeypatch.setattr(Session, "launch", lambda session: None)


def test_tune_ends_with_a_few_plain_lines(tmp_path, db, scripted, no_search):
    arguments = "tune", "--model", (name := folder(tmp_path)), "--m=1", "--context=300"
    lines = [" ".join(line.split()) for line in here(*arguments).stdout.splitlines()]
    left = len(here(*arguments, "--dry-run").stdout.splitlines()) - 3
    assert [line for line in lines if any(map(str.isalnum, line))] == [
        f"Tokens a second of {name}",
        "before after speed-up",
        "decode 100 250 2.50x",
        "1 problem has a faster kernel than MLX's.",
        f"Left to do: {left} problems. The same command carries on.",
        "To use the results:",
        f"mlx-autotune run --db {db} -- mlx_lm.generate --model {name} --prompt Hello",
    ]
    verbose = here(*arguments, "--verbose")
    assert "1x320x128" in verbose.stdout and "will run as" in verbose.stdout
    phases = re.findall(r"^\[ *[\d.]+ s\] (.*)", verbose.stderr, re.MULTILINE)
    assert phases[-4:] == [
        "listing the problems",
        "opening the database",
        f"racing {name}, decode",
        "done",
    ]


def test_a_loaded_model_is_raced_in_place_and_left_as_it_was(tmp_path, db, monkeypatch, no_search):
    for name, value in {"_WARM_SECONDS": 0, "_MOST_STEPS": 1, "_LONG_SECONDS": 0}.items():
        monkeypatch.setattr(sampling, name, value)
    monkeypatch.setattr(racer, "_LIKELY_GAIN", inf)
    model, tokens = tiny(tmp_path, max_position_embeddings=1100), mx.array([[1, 2, 3]])
    mx.eval(before := model(tokens))
    autotune.patch()
    assert autotune.tune(model)[0]["op"]
    assert hooks.demand.patched and mx.allclose(model(tokens), before, atol=1e-5)
    with open_store(db) as store:
        verdicts = store.verdicts()
    assert sorted(v.context for v in verdicts) == [64] * 3 + [588] * 3
    assert all(v.model == fingerprint(model) and len(v.rates) == 3 for v in verdicts)


@pytest.mark.filterwarnings("ignore:mlx-autotune")
def test_tune_takes_a_folder_a_recording_and_a_shape(tmp_path, db, scripted, no_search):
    with autotune.record(file := tmp_path / "calls.json"):
        mx.ones((2, 8)) @ mx.ones((8, 4))
    for given in (file, str(file), "2x4x8", [(2, 4, 8)]):
        assert [(e["m"], e["n"], e["k"]) for e in autotune.tune(given)] == [(2, 4, 8)]
    assert not scripted
    assert {e["n"] for e in autotune.tune([folder(tmp_path), file]) if "n" in e} >= {4, 320}
    assert scripted[0] == Job("decode")
    wrong = {
        "4x0": "a shape is",
        tmp_path / "gone.json": "cannot read",
        "./gone": "not a folder",
        7: "int",
    }
    for given, cause in wrong.items():
        with pytest.raises(AutotuneError, match=cause):
            autotune.tune(given)
