"""Entries from other software or other machines: `import` and `revalidate`."""

from dataclasses import replace

import pytest

from autotune import backends
from autotune.families import staleness
from autotune.measure.session import Session
from autotune.results import STOCK, Config, State, Status
from autotune.search import importing, revalidation
from autotune.store.database import open_store
from autotune.store.exchange import Export
from tests.search import faults
from tests.search.faults import PROBLEM, REAL, Script, harness, stored
from tests.winners import made_up

OLD = replace(backends.current().environment, mlx="0.1")
UPCAST = made_up(PROBLEM, "upcast")
# The family's name is that of a real one, as an entry's must be; its code is wrong.
BROKEN = replace(REAL["upcast"], plan=faults.wrong_plan)


def adopt(*winners, families=()):
    with Session(harness(Script({}), *families)) as session, open_store() as store:
        return importing.adopt(session, store, Export(winners, ()))


def revalidate(made, *winners):
    with Session(made) as session, open_store() as store:
        for winner in winners:
            store.put_entry(winner)
        return list(revalidation.revalidate(session, store, revalidation.due(store, made.backend)))


def test_only_verified_entries_of_this_device_and_software_are_confirmed():
    elsewhere = replace(UPCAST, device=replace(UPCAST.device, cores=9999))
    relayed = replace(made_up(replace(PROBLEM, n=2), "upcast"), state=State.UNCONFIRMED)
    old = replace(UPCAST, problem=replace(PROBLEM, n=3), environment=OLD)
    illegal = made_up(replace(PROBLEM, n=4), "split_k", parts=16)
    huge = made_up(replace(PROBLEM, m=2**30, n=5), "upcast")
    result = adopt(UPCAST, elsewhere, relayed, old, illegal, huge)
    assert (result.confirmed, result.waiting, len(result.refused)) == (2, 4, 2)
    states = {(w.device.cores == 9999, w.problem.n): w.state.value for w in stored()[0]}
    assert states == {
        (False, 48): "confirmed",
        (True, 48): "unconfirmed",
        (False, 2): "confirmed",
        (False, 3): "unconfirmed",
        (False, 4): "unconfirmed",
        (False, 5): "unconfirmed",
    }
    [waiting] = (entry for entry in stored()[0] if entry.environment == OLD)
    assert staleness.state_of(waiting, backends.current()) is State.STALE


def test_an_entry_that_computes_wrongly_here_is_kept_unconfirmed():
    [why_unsupported] = adopt(UPCAST, families=[BROKEN]).refused
    assert "wrong" in why_unsupported
    assert [winner.state for winner in stored()[0]] == [State.UNCONFIRMED]


def test_a_fresh_import_replaces_a_newer_entry_that_is_stale_here(db):
    with open_store() as store:
        store.put_entry(replace(made_up(PROBLEM), environment=OLD))
    assert adopt(UPCAST).confirmed == 1
    assert stored()[0] == [UPCAST]


@pytest.mark.parametrize(
    "change", [{"environment": OLD}, {"source": "0" * 16}, {"state": State.UNCONFIRMED}], ids=str
)
def test_revalidate_times_an_entry_again_without_a_search(change):
    made = harness(Script({"upcast": 25.0, "swap": 5.0}))
    [outcome] = revalidate(made, replace(UPCAST, **change))
    fresh = outcome.entry
    assert (fresh.config, fresh.speedup, fresh.state) == (UPCAST.config, 4.0, State.CONFIRMED)
    assert (fresh.environment, fresh.source) == (UPCAST.environment, UPCAST.source)
    assert stored() == ([fresh], [])
    assert revalidate(made) == []


def test_an_entry_that_stock_has_caught_up_with_becomes_stock():
    [outcome] = revalidate(harness(Script({"upcast": 110.0})), replace(UPCAST, environment=OLD))
    assert outcome.entry.config == STOCK


def test_an_entry_that_has_gone_wrong_is_dropped_with_its_cause():
    [outcome] = revalidate(
        harness(Script({"upcast": 9.0}), BROKEN), replace(UPCAST, environment=OLD)
    )
    assert outcome.entry.config == STOCK
    assert "wrong" in outcome.note
    assert [trial.status for trial in stored()[1]] == [Status.WRONG]


def test_an_entry_whose_family_is_gone_is_left_for_tune():
    gone = replace(UPCAST, config=Config.of("retired", {}))
    [outcome] = revalidate(harness(Script({})), gone)
    assert "tune it again" in outcome.note
    assert stored()[0] == [gone]


def test_a_stale_stock_entry_is_raced_against_its_closest_rival():
    [first] = faults.tune(harness(Script({"upcast": 101.0}), REAL["upcast"], REAL["swap"]))
    with open_store() as store:
        store.delete([first.entry])
    [second] = revalidate(harness(Script({"upcast": 50.0})), replace(first.entry, environment=OLD))
    assert (first.entry.config, second.entry.config) == (STOCK, UPCAST.config)


def test_import_says_that_a_similar_chips_winners_are_hints():
    similar = replace(UPCAST, device=replace(UPCAST.device, cores=9999))
    foreign = replace(made_up(PROBLEM), device=replace(UPCAST.device, backend="metal"))
    text = str(adopt(similar, foreign))
    assert "1 from similar chips, which `tune` will try first as hints, 1 kept for other" in text
    assert "revalidate" not in text
