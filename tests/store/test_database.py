import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import permutations

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from autotune import locations
from autotune.errors import AutotuneError
from autotune.ops.matmul.problem import Matmul
from autotune.results import STOCK, State, Status, Strategy
from autotune.store import codec, rows, schema
from autotune.store.database import open_store
from autotune.store.merging import MergeReport, supersedes
from tests.store.samples import (
    DEVICE,
    LIMITS,
    OTHER,
    PROBLEM,
    PROBLEMS,
    TRIALS,
    WINNERS,
    day,
    trial,
    verdict,
    winner,
)


def layout(connection):
    """Describe every table by all that a later migration could name."""
    seen = sa.inspect(connection)
    return {
        table: (
            {(c["name"], str(c["type"]), c["nullable"]) for c in seen.get_columns(table)},
            seen.get_pk_constraint(table),
            seen.get_foreign_keys(table),
            seen.get_unique_constraints(table),
            seen.get_indexes(table),
        )
        for table in seen.get_table_names()
    }


def test_a_new_database_is_what_the_migrations_would_make(store):
    with store._engine.connect() as connection:
        created = layout(connection)
        schema.METADATA.drop_all(connection)
        connection.exec_driver_sql("DROP TABLE alembic_version")
        schema.upgrade(connection)
        assert layout(connection) == created
        assert compare_metadata(MigrationContext.configure(connection), schema.METADATA) == []
    scripts = ScriptDirectory(str(locations.DB / "migrations")).walk_revisions()
    assert tuple(script.revision for script in scripts)[::-1] == rows.REVISIONS


def test_everything_comes_back_after_reopening(store, location):
    for entry in WINNERS:
        store.put_entry(entry)
    for attempt in reversed(TRIALS):
        store.merge((), [attempt])
    with open_store(location, create=False) as again:
        assert again.entries() == sorted(WINNERS, key=rows.entry_order)
        assert again.trials() == TRIALS
        assert [again.entry(DEVICE, problem).problem for problem in PROBLEMS] == PROBLEMS
        assert set(again.entries(OTHER)) == set(WINNERS[-2:])
        assert again.entry(replace(DEVICE, cores=3), PROBLEM) is None
        assert again.trials(OTHER) == TRIALS[-1:]
        assert again.trials(problem=PROBLEM) == [TRIALS[0], TRIALS[-1]]


def test_a_range_of_m_has_one_winner_which_keeps_its_own_m(store):
    store.put_entry(winner(Matmul(100, 8, 8)))
    older = winner(Matmul(65, 8, 8), config=STOCK, state=State.STALE, created=day(1))
    store.put_entry(older)
    store.merge((), [trial(Matmul(100, 8, 8))])
    assert store.entries() == [older]
    found = [store.entry(DEVICE, Matmul(m, 8, 8)) for m in (64, 65, 128, 129)]
    assert found == [None, older, older, None]
    assert [len(store.trials(DEVICE, Matmul(m, 8, 8))) for m in (64, 65, 128)] == [0, 1, 1]


@pytest.mark.parametrize("error", [math.nan, math.inf])
def test_a_trial_is_kept_whatever_its_failure_printed(store, error):
    detail = "a\0b\x1b[0m\udc80\n" + "x" * 10_000
    store.merge((), [trial(status=Status.WRONG, error=error, detail=detail)])
    (kept,) = store.trials()
    assert (kept.status, kept.error) == (Status.WRONG, None)
    assert kept.detail.startswith("a\ufffdb\ufffd[0m\ufffd\nxx")
    assert len(kept.detail) == codec.LONGEST_DETAIL


def test_a_model_has_one_verdict_for_each_size_of_step(store):
    long = verdict(context=4096, limits=LIMITS)
    others = [long, verdict(tokens=4), verdict(batch=4), verdict(device=OTHER)]
    older = verdict(way=Strategy.STOCK, name="renamed", created=day(1))
    for each in (verdict(), *others, older):
        store.put_verdict(each)
    assert set(store.verdicts()) == {older, *others} and store.verdicts(OTHER) == others[3:]
    store.merge((), (), [verdict(), verdict(created=day(5))])
    assert store.verdicts(DEVICE) == [verdict(), *others[:3]]


def test_delete_removes_only_what_is_named(store):
    store.merge(WINNERS, TRIALS, [verdict(), verdict(tokens=4)])
    store.delete(WINNERS[1:2], [verdict()])
    assert (store.trials(), store.verdicts()) == (TRIALS, [verdict(tokens=4)])
    store.delete(WINNERS[:1], trials=True)
    assert (set(store.entries()), store.trials()) == (set(WINNERS[2:]), TRIALS[1:])


def test_text_stays_text(store):
    odd = winner(device=replace(DEVICE, name="x'); DROP TABLE winners; -- %s :name"))
    store.put_entry(odd)
    assert store.entries(odd.device) == [odd]


def test_merge_reports_what_it_did_and_can_be_repeated(store):
    a, b, c = PROBLEMS[:3]
    store.merge([winner(a), winner(b)], TRIALS[:2])
    incoming = [
        winner(a, created=day(11)),
        winner(b, created=day(11), state=State.UNCONFIRMED),
        winner(c, state=State.UNCONFIRMED),
    ]
    report = store.merge(incoming, TRIALS[:3] * 2)
    assert str(report) == "winners: 1 added, 1 replaced, 1 kept; trials: 1 added"
    assert store.merge(incoming, TRIALS[:3]) == MergeReport(kept=3)
    assert set(store.entries()) == {incoming[0], winner(b), incoming[2]}
    assert store.trials() == TRIALS[:3]


@pytest.mark.parametrize(
    "bad", [{"winners": [winner(high=math.inf)]}, {"trials": [trial(source="\0")]}]
)
def test_merge_is_all_or_nothing(store, bad):
    many = [winner(Matmul(1, n, 8)) for n in range(1, 1000)]
    with pytest.raises(AutotuneError, match="cannot store the result for 4x256x1024"):
        store.merge(many + bad.get("winners", []), TRIALS + bad.get("trials", []))
    assert (store.entries(), store.trials()) == ([], [])


def test_the_merge_rule_is_one_order():
    ladder = [
        winner(state=State.UNCONFIRMED, created=day(20)),
        winner(state=State.STALE, created=day(21)),
        winner(created="2026-01-02T05:00:00+05:30"),
        winner(created=day(2)),
    ]
    for (i, incoming), (j, existing) in permutations(enumerate(ladder), 2):
        assert supersedes(incoming, existing) == (i > j)
    assert not supersedes(winner(speedup=9.0), winner())


def test_duplicates_within_one_merge_follow_the_rule(store):
    store.merge([winner(created=day(number)) for number in (2, 3, 1)])
    assert store.entries() == [winner(created=day(3))]


def test_threads_share_a_store(store):
    def work(n):
        store.merge((), [trial(Matmul(1, n, 8))])
        store.put_entry(winner(Matmul(1, n, 8)))
        return store.entry(DEVICE, Matmul(1, n, 8)).problem.n

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(1, 41))) == list(range(1, 41))
    assert len(store.trials()) == 40


def test_a_reader_of_nothing_is_empty_until_someone_writes(location, db):
    with open_store(location, create=False) as reader:
        assert (reader.entries(), reader.trials(), reader.entry(DEVICE, PROBLEM)) == ([], [], None)
        with pytest.raises(AutotuneError, match="only for reading"):
            reader.put_entry(winner())
        assert not db.exists()
        with open_store(location) as writer:
            writer.put_entry(winner())
        assert reader.entries() == [winner()]


def test_locations(db, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with open_store() as default, open_store("~/new/a b?#%41.db") as named:
        assert default.location == str(db)
        assert named.path == tmp_path / "new" / "a b?#%41.db"
    assert db.stat().st_size and named.path.stat().st_size
