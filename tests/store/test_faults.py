"""Damaged files, killed writers, full disks and crowds, all injected for real."""

import os
import random
import signal
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pytest

from autotune.errors import AutotuneError
from autotune.store.database import open_store
from autotune.store.snapshot import read_entries
from tests.store.processes import finish, start
from tests.store.samples import DEVICE, PROBLEMS, TRIALS, WINNERS, trial


def sql(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def stranger(script):
    return lambda path: (path.unlink(), sql(path, script))


DAMAGE = {
    "text": (lambda path: path.write_text("m,n,k\n" * 50), "not a database"),
    "one byte": (lambda path: path.write_text("\n"), "not a database"),
    "cut short": (lambda path: os.truncate(path, 10_000), "corrupt"),
    "zeroed": (lambda p: p.write_bytes(p.read_bytes()[:12288].ljust(p.stat().st_size)), "corrupt"),
    "foreign": (stranger("CREATE TABLE notes (text)"), "another program"),
    "foreign with Alembic": (
        stranger("CREATE TABLE alembic_version AS SELECT '0001' AS version_num"),
        "another program",
    ),
    "newer": (lambda p: sql(p, "UPDATE alembic_version SET version_num = '0099'"), "is newer"),
}
READERS = {
    "writer": lambda path: open_store(path),
    "reader": lambda path: open_store(path, create=False).entries(),
    "snapshot": lambda path: read_entries(path, DEVICE),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("damage", DAMAGE)
def test_an_unusable_file_is_named_and_left_alone(filled, db, damage, reader):
    spoil, cause = DAMAGE[damage]
    spoil(db)
    before = db.read_bytes()
    with pytest.raises(AutotuneError, match=cause) as raised:
        READERS[reader](db)
    assert str(db) in str(raised.value) and "\n" not in str(raised.value)
    assert db.read_bytes() == before
    assert list(db.parent.iterdir()) == [db]


@pytest.mark.parametrize("reader", READERS)
def test_paths_that_cannot_be_a_database(tmp_path, reader):
    os.mkfifo(tmp_path / "pipe")
    for name, cause in (("", "a directory"), ("pipe", "regular file"), ("pipe/db", "Not a dir")):
        with pytest.raises(AutotuneError, match=cause):
            READERS[reader](tmp_path / name)


SPOILED = [
    "params = '['",
    "kernel = x'ff'",
    "source = CAST(x'ff' AS TEXT)",
    "state = 'best'",
    "problem = '[]'",
    "problem = replace(problem, '256', '0')",
    "problem = replace(problem, '256', '512')",
]


@pytest.mark.parametrize("change", SPOILED)
@pytest.mark.parametrize("reader", ["reader", "snapshot"])
def test_a_spoiled_row_costs_that_row_and_one_warning(filled, db, change, reader):
    whole = READERS[reader](db)
    sql(db, f"UPDATE winners SET {change} WHERE id = 1")
    with pytest.warns(RuntimeWarning, match="row 1 of winners cannot be read") as caught:
        assert READERS[reader](db) == [entry for entry in whole if entry != WINNERS[0]]
    assert len(caught) == 1 and str(caught[0].message).isprintable()


def test_a_spoiled_row_is_named_once_and_tuning_replaces_it(filled, db):
    sql(db, "UPDATE winners SET low = 'x' WHERE id = 1; UPDATE trials SET status = '' WHERE id = 1")
    with pytest.warns(RuntimeWarning) as caught:
        for _ in range(2):
            assert filled.entry(DEVICE, PROBLEMS[0]) is None
            assert filled.trials() == TRIALS[1:]
        assert filled.merge(WINNERS).added == 1
    assert len(caught) == 2 and set(filled.entries()) == set(WINNERS)


@pytest.mark.filterwarnings("error")
def test_an_unknown_operation_is_passed_over_and_kept(filled, db):
    sql(db, "UPDATE winners SET operation = 'fft', problem = '{}', problem_key = 'f' WHERE id = 1")
    assert set(filled.entries()) == set(WINNERS[1:])
    assert len(read_entries(db, DEVICE)) == len(PROBLEMS) - 1
    filled.delete(filled.entries())
    assert filled.operations() == {"fft"}


def test_an_open_store_notices_a_newer_format(filled, db):
    DAMAGE["newer"][0](db)
    with pytest.raises(AutotuneError, match="is newer"):
        filled.merge((), [trial(time_us=1.0)])


def test_opening_changes_no_byte(filled, db):
    before = db.read_bytes()
    open_store(db).close()
    assert db.read_bytes() == before


@pytest.mark.parametrize("file_mode, folder_mode", [(0o444, 0o555), (0o666, 0o555), (0o444, 0o777)])
def test_without_the_right_to_write_it_still_reads(filled, db, file_mode, folder_mode):
    # Not pytest's folder, which only its owner may enter.
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "tuning.db")
        copy.write_bytes(db.read_bytes())
        copy.chmod(file_mode)
        copy.parent.chmod(folder_mode)
        code = """
            open_store(sys.argv[2]).entries()  # Load every module while they can be read.
            if os.geteuid() == 0:
                os.setuid(65534)
            print(len(read_entries(location, DEVICE)))
            print(len(open_store(location, create=False).trials()))
            try:
                open_store(location)
            except AutotuneError as error:
                print(error)
        """
        winners, trials, error = finish(start(code, copy, db)).splitlines()
        assert (int(winners), int(trials)) == (len(PROBLEMS), len(TRIALS))
        assert "not writable" in error
        assert list(copy.parent.iterdir()) == [copy] and copy.read_bytes() == db.read_bytes()


@pytest.mark.parametrize(
    ("writers", "readers"), [(2, 1), pytest.param(8, 2, marks=pytest.mark.slow)]
)
def test_writers_create_and_fill_one_store_beside_readers(location, writers, readers):
    writer = """
        k = int(sys.argv[2])
        print(flush=True), input()
        with open_store(location) as store:
            for n in range(1, 16):
                store.merge((), [trial(Matmul(1, n, k))])
                store.put_entry(winner(Matmul(1, n, k)))
                store.merge([winner(Matmul(2, n, 1), created=day(k))], TRIALS)
    """
    reader = """
        print(flush=True), input()
        seen = 0
        while seen < int(sys.argv[2]):
            with open_store(location, create=False) as store:
                found = read_entries(store.path, DEVICE) if store.path else store.entries()
            assert len(found) >= seen
            seen = len(found)
    """
    entries = (writers + 1) * 15
    crowd = [start(writer, location, k) for k in range(1, writers + 1)]
    crowd += [start(reader, location, entries) for _ in range(readers)]
    try:
        for process in crowd:
            process.stdout.readline()
        for process in crowd:
            print(file=process.stdin, flush=True)
        for process in crowd:
            finish(process)
    finally:
        for process in crowd:
            process.kill()
    with open_store(location) as store:
        assert len(store.trials()) == writers * 15 + len(TRIALS)
        assert len(store.entries()) == entries
        assert {w.created[:10] for w in store.entries() if w.problem.m == 2} == {
            f"2026-01-0{writers}"
        }


def test_a_kill_while_the_tables_are_made_leaves_an_empty_store(location):
    code = """
        from sqlalchemy import Engine, event

        @event.listens_for(Engine, "before_cursor_execute")
        def die(connection, cursor, statement, *rest):
            if "CREATE TABLE trials" in statement:
                os.kill(os.getpid(), signal.SIGKILL)

        open_store(location)
    """
    finish(start(code, location), -signal.SIGKILL)
    assert open_store(location, create=False).entries() == []
    with open_store(location) as store:
        assert store.merge(WINNERS).added == len(WINNERS)


@pytest.mark.parametrize("reader", READERS)
def test_a_kill_in_mid_commit_is_undone_by_whoever_comes_next(filled, db, reader):
    before = db.read_bytes()
    code = """
        store = open_store(location)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize(location) + 8192,) * 2)
        store.merge(winner(Matmul(1, n, 8)) for n in range(1, 2000))
    """
    finish(start(code, db), -signal.SIGXFSZ)
    assert db.read_bytes() != before
    READERS[reader](db)
    assert db.read_bytes() == before


@pytest.mark.parametrize(
    "seed", [0, 1, 2, *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 20))]
)
def test_a_kill_at_any_moment_keeps_every_finished_write(db, seed):
    code = """
        with open_store(location) as store:
            for k in range(1, 10**6):
                problems = [Matmul(m, 8, k) for m in (1, 2, 3)]
                store.merge(map(winner, problems), [trial(problems[0])])
                print(k, flush=True)
    """
    process = start(code, db)
    process.stdout.readline()
    time.sleep(random.Random(seed).uniform(0, 0.2))
    process.kill()
    finished = 1 + len(process.stdout.readlines())
    finish(process, -signal.SIGKILL)
    winners = read_entries(db, DEVICE)
    with open_store(db) as store:
        assert len(store.trials()) in (finished, finished + 1)
        assert len(winners) == 3 * len(store.trials())


@pytest.mark.parametrize("room", [0, 20_000, 100_000])
def test_a_full_disk_is_one_line_and_loses_nothing(db, room):
    code = """
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]),) * 2)
        stored = 0
        try:
            with open_store(location) as store:
                while True:
                    store.merge((), [trial(Matmul(1, 8, stored + 1), detail="x" * 2000)])
                    stored += 1
        except AutotuneError as error:
            print(stored, error, sep="\\n")
    """
    stored, error = finish(start(code, db, room)).splitlines()
    assert "disk is full" in error
    assert (int(stored) > 0) == (room == 100_000)
    with open_store(db) as store:
        assert len(store.trials()) == int(stored)
        store.merge((), [trial()])
