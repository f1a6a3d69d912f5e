"""An operation that the package has never heard of goes through every part of it."""

import json
from contextlib import contextmanager
from functools import partial

import mlx.core as mx
import pytest

import autotune
from autotune import backends
from autotune.families import legality, registry
from autotune.measure import harness, timing
from autotune.measure.session import Session
from autotune.ops.matmul.problem import Matmul
from autotune.report import web_page
from autotune.results import STOCK, Config, State, Status
from autotune.search import importing
from autotune.store import exchange, exports
from autotune.store.database import open_store
from tests import winners
from tests.search import faults


@pytest.fixture
def toy():
    from tests import toy_operation

    toy_operation.register()
    yield toy_operation
    autotune.unpatch()
    toy_operation.unregister()


@contextmanager
def unregistered(toy):
    toy.unregister()
    try:
        yield
    finally:
        toy.register()


def twice_as_fast(inputs, contender):
    """The real chain runs, so that it is shown to take any operation. Its time is not used."""
    assert timing.chain_timer(inputs, contender)() > 0
    return partial(float, 100 if contender.config == STOCK else 50)


def test_from_tune_to_dispatch_on_another_machine(toy, db, tmp_path, monkeypatch):
    problem, every_family = toy.Softmax(6, 40), registry.for_backend(backends.current().name)
    [outcome] = faults.tune(faults.harness(twice_as_fast, *every_family.values()), [problem])
    [entry], trials = faults.stored()
    assert entry == outcome.entry and entry.config == Config.of("by_hand", {"base": 3})
    assert {(str(trial.config), trial.status) for trial in trials} == {
        ("by_hand base=2", Status.WRONG),
        ("by_hand base=3", Status.OK),
    }

    with open_store() as store:
        exports.export(store, file := tmp_path / "results.json")
        assert "6x40" in web_page.render(store, backends.current())
    [record] = json.loads(file.read_text())["winners"]
    assert (record["op"], record["rows"], record["width"]) == ("softmax", 6, 40)

    monkeypatch.setenv("MLX_AUTOTUNE_DB", str(tmp_path / "other.db"))
    with Session(harness.for_backend()) as session, open_store() as store:
        assert importing.adopt(session, store, exchange.read_export(file)).confirmed == 1
        assert [(e.problem, e.state) for e in store.entries()] == [(problem, State.CONFIRMED)]

    x = mx.random.normal((7, 40))
    wanted, gradient = mx.softmax(x, -1), mx.grad(lambda x: mx.softmax(x, -1)[0, 0])
    slope = gradient(x)
    autotune.reload()
    autotune.patch()
    before = autotune.stats()["tuned"]
    assert mx.allclose(mx.softmax(x, -1), wanted) and mx.allclose(gradient(x), slope)
    assert mx.allclose(mx.softmax(x[:2], -1), wanted[:2])
    assert autotune.stats()["tuned"] == before + 2


def test_a_release_without_it_passes_over_its_entries_and_keeps_them(toy, db):
    ours = winners.made_up(Matmul(4, 8, 8))
    winners.store(db, ours, winners.made_up(toy.Softmax(6, 40), "by_hand", base=3))
    with unregistered(toy), open_store() as store:
        assert store.entries() == [ours]
        store.put_entry(ours)
    assert len(faults.stored()[0]) == 2


@pytest.mark.parametrize("backend", registry.BACKENDS)
def test_no_family_takes_an_operation_or_a_feature_that_it_does_not_name(toy, backend):
    for family in registry.serving(backend, "matmul").values():
        why_unsupported = partial(legality.why_unsupported, family, backend=backends.current())
        assert why_unsupported(toy.Softmax(6, 40)) == "it serves matmul, not softmax"
        if "norm" not in family.features:
            assert why_unsupported(Matmul(4, 64, 64, norm=1e-5)) == "it does not fuse norm"
