"""Two environments, such as two versions of MLX, that share one database."""

import json
from dataclasses import replace

import pytest

from autotune import backends
from autotune.dispatch import table
from autotune.results import STOCK, State, Strategy
from autotune.service import client
from autotune.store.database import open_store
from autotune.store.exchange import read_export
from tests.command import here
from tests.store.samples import (
    DEVICE,
    ENVIRONMENT,
    PROBLEM,
    UPGRADED,
    day,
    trial,
    verdict,
    winner,
)
from tests.winners import made_up

OURS = backends.current()
THEIRS = replace(OURS, environment=replace(OURS.environment, mlx="0.1"))


@pytest.fixture
def shared(db):
    """Our winner and verdict, and the other environment's later ones."""
    results = []
    with open_store(db) as store:
        for backend, family, way in ((OURS, "upcast", "replay"), (THEIRS, "stock", "stock")):
            origin = {"device": backend.device, "environment": backend.environment}
            results.append(
                (made_up(PROBLEM, family, backend), verdict(way=Strategy(way), **origin))
            )
            store.merge([results[-1][0]], [trial(**origin)], [results[-1][1]])
    return results


def test_each_environment_sees_its_own_and_a_third_starts_from_the_best(store):
    old, new = winner(), winner(environment=UPGRADED, config=STOCK, created=day(11))
    raced = [verdict(), verdict(environment=UPGRADED, created=day(11))]
    for entry, each in zip((old, new), raced, strict=True):
        store.put_entry(entry)
        store.put_verdict(each)
    third = replace(UPGRADED, mlx="0.34.0")
    for environment, index in ((ENVIRONMENT, 0), (UPGRADED, 1), (third, 1)):
        assert store.entries(DEVICE, environment) == [(old, new)[index]]
        assert store.verdicts(DEVICE, environment) == [raced[index]]
    assert store.merge([old, new], (), raced).kept == 2
    store.put_entry(stale := replace(new, state=State.STALE))
    assert [store.entry(DEVICE, PROBLEM, e) for e in (UPGRADED, third)] == [stale, old]


@pytest.mark.filterwarnings("error")
def test_dispatch_uses_its_own_and_warns_of_nothing(shared, db):
    for backend, (entry, raced) in zip((OURS, THEIRS), shared, strict=True):
        loaded = table.load(db, backend)
        assert (loaded.choose(PROBLEM).winner, loaded.verdicts) == (entry, (raced,))


def test_show_lists_ours_and_an_export_carries_both(shared, tmp_path):
    [shown] = json.loads(here("show", "--json").stdout)
    assert (shown["kernel"], shown["state"]) == ("upcast", "confirmed")
    here("export", file := tmp_path / "both.json")
    export = read_export(file)
    assert {*export.winners, *export.verdicts} == {*shared[0], *shared[1]}
    here("import", file)
    with open_store(create=False) as store:
        assert set(store.all_entries()) == set(export.winners)


def test_forget_spares_the_other_environment_unless_asked(shared):
    assert "Kept 2 results" in here("forget", "--state", "stale").stderr
    assert "Kept 1 result" in here("forget", PROBLEM.shape).stderr
    with open_store(create=False) as store:
        assert store.all_entries() == [shared[1][0]]
        assert [each.environment for each in store.trials()] == [THEIRS.environment]
        here("forget", "--state", "stale", "--all-environments")
        assert (store.all_entries(), store.trials()) == ([], [])
        assert store.all_verdicts() == [shared[0][1]]


def test_pull_takes_this_environments_winner(shared, postgres_url):
    with open_store(postgres_url) as server:
        server.merge(entry for entry, _ in shared)
    assert client.fetch(postgres_url, OURS.device).winners == (shared[0][0],)
