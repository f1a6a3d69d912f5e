import sqlite3
from contextlib import closing

from autotune.store import codec, rows
from autotune.store.snapshot import read_entries, read_verdicts
from tests.store.processes import finish, start
from tests.store.samples import DEVICE, OTHER, verdict


def test_it_reads_what_the_store_holds(filled, db):
    for device in (DEVICE, OTHER):
        assert read_entries(db, device) == filled.entries(device) != []
    filled.put_verdict(verdict())
    assert (read_verdicts(db, DEVICE), read_verdicts(db, OTHER)) == ([verdict()], [])


def test_a_missing_or_empty_file_has_no_winners(db):
    assert read_entries(db, DEVICE) == []
    assert not db.exists()
    db.touch()
    assert read_entries(db, DEVICE) == []
    assert db.read_bytes() == b""


def test_it_scans_no_table(filled, db):
    with closing(sqlite3.connect(db)) as connection:
        query = f"EXPLAIN QUERY PLAN {rows.query('winners', rows.OF_DEVICE)}"
        steps = connection.execute(query, codec.device_to_record(DEVICE)).fetchall()
    assert [step[-1].split()[0] for step in steps] == ["SEARCH", "SEARCH"]


def test_what_dispatch_needs_loads_no_database_library():
    code = """
        import sys
        from autotune.store import documents, snapshot
        print(sorted({"sqlalchemy", "alembic", "optuna"} & sys.modules.keys()))
    """
    assert finish(start(code, prelude="")) == "[]\n"
