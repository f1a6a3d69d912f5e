import sqlite3
from contextlib import closing

from autotune.store import records, snapshot
from autotune.store.snapshot import read_entries
from tests.store.processes import finish, start
from tests.store.samples import DEVICE, OTHER


def test_it_reads_what_the_store_holds(filled, db):
    for device in (DEVICE, OTHER):
        assert read_entries(db, device) == filled.entries(device) != []


def test_a_missing_or_empty_file_has_no_winners(db):
    assert read_entries(db, DEVICE) == []
    assert not db.exists()
    db.touch()
    assert read_entries(db, DEVICE) == []
    assert db.read_bytes() == b""


def test_it_scans_no_table(filled, db):
    with closing(sqlite3.connect(db)) as connection:
        query = f"EXPLAIN QUERY PLAN {snapshot.QUERY}"
        steps = connection.execute(query, records.device_to_dict(DEVICE)).fetchall()
    assert [step[-1].split()[0] for step in steps] == ["SEARCH", "SEARCH"]


def test_what_dispatch_needs_loads_no_database_library():
    code = """
        import sys
        from autotune.store import location, recording, snapshot
        print(sorted({"sqlalchemy", "alembic"} & sys.modules.keys()))
    """
    assert finish(start(code, prelude="")) == "[]\n"
