import csv
import json
import signal
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from autotune import locations
from autotune.errors import AutotuneError
from autotune.results import Config, State
from autotune.store import exchange
from autotune.store.database import open_store
from autotune.store.documents import write_text
from autotune.store.exchange import dumps, loads, read_export
from autotune.store.exports import export
from autotune.store.snapshot import read_entries
from tests.store.processes import finish, start
from tests.store.samples import (
    DEVICE,
    LIMITS,
    PROBLEM,
    TRIALS,
    WINNERS,
    every_operation,
    trial,
    verdict,
    winner,
)

# Written by the first release. Never write them again: add a pair for each new format.
FIXTURES = Path(__file__).parent / "fixtures"
SCHEMA = json.loads((locations.DB / "export-3.schema.json").read_text())


def test_export_then_import_is_lossless(filled, location, tmp_path):
    first, second = tmp_path / "out" / "a.json", tmp_path / "b.JSON"
    assert export(filled, first) == len(WINNERS)
    contents = read_export(first)
    assert (set(contents.winners), list(contents.trials)) == (set(WINNERS), TRIALS)
    with open_store(location if isinstance(location, str) else tmp_path / "other.db") as other:
        other.merge(reversed(contents.winners), reversed(contents.trials))
        export(other, second)
    assert first.read_text() == second.read_text() == dumps(reversed(WINNERS), TRIALS)


def test_trials_can_be_left_out(filled, tmp_path):
    export(filled, tmp_path / "out", format="json", trials=False)
    assert read_export(tmp_path / "out") == exchange.Export(tuple(filled.entries()))


def test_the_schema_describes_exports_and_no_more():
    assert exchange.json_schema() == SCHEMA, "write it again from exchange.json_schema()"
    Draft202012Validator.check_schema(SCHEMA)
    validator = Draft202012Validator(SCHEMA)
    document = json.loads(dumps(every_operation(), TRIALS, [verdict(limits=LIMITS)]))
    validator.validate(document)
    validator.validate(json.loads(dumps([])))
    for kind, change in (
        ("winners", {"params": {"parts": "4"}}),
        ("winners", {"device": "a\nb"}),
        ("verdicts", {"limits": {"PATH": 1}}),
    ):
        assert not validator.is_valid(document | {kind: [document[kind][0] | change]})


def test_version_1_files_still_open(db):
    with closing(sqlite3.connect(db)) as connection:
        connection.executescript((FIXTURES / "database-1.sql").read_text(encoding="utf-8"))
    assert winner() in read_entries(db, DEVICE)
    with open_store(db) as store:
        assert (set(store.entries()), store.trials()) == (set(WINNERS), TRIALS)
        # Keys and fingerprints are spelled as they were.
        report = store.merge(WINNERS, TRIALS)
        assert (report.kept, report.trials_added) == (len(WINNERS), 0)
        assert store.entry(DEVICE, PROBLEM) == winner()
    contents = read_export(FIXTURES / "export-1.json")
    assert (set(contents.winners), list(contents.trials)) == (set(WINNERS), TRIALS)


def test_a_winner_whose_point_is_gone_is_exported_as_stale():
    gone = winner(config=Config.of("split_k", {"parts": 3}))
    assert loads(dumps([gone]).encode()).winners == (replace(gone, state=State.STALE),)


def test_csv_has_a_row_for_each_winner(filled, tmp_path):
    export(filled, tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="") as stream:
        table = list(csv.DictReader(stream))
    assert len(table) == len(WINNERS)
    (row,) = (row for row in table if row["activation"] == "swiglu")
    wanted = {"group": "128+128", "params": "parts=4", "speedup": "1.505", "bits": "", "m": "4"}
    assert wanted.items() <= row.items()


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", 'a;"=1', "a,=1"])
def test_no_csv_cell_is_a_formula(db, tmp_path, name):
    with open_store(db) as store:
        store.put_entry(winner(device=replace(DEVICE, name=name), source=name))
        export(store, tmp_path / "out.csv")
    for delimiter in ",;":
        lines = (tmp_path / "out.csv").read_text().splitlines()
        cells = list(csv.reader(lines, delimiter=delimiter))[1]
        assert not any(cell.lstrip(' "').startswith(tuple("=+-@")) for cell in cells)


def test_t4_holds_the_trials(filled, tmp_path):
    assert export(filled, tmp_path / "out.t4.json") == len(TRIALS)
    document = json.loads((tmp_path / "out.t4.json").read_text())
    assert document["schema_version"] == "1.0.0"
    results = document["results"]
    assert [result["invalidity"] for result in results] == [
        *("correct", "correctness", "compile", "runtime", "runtime", "runtime", "timeout"),
        *("runtime", "correct"),
    ]
    assert [result["correctness"] for result in results] == [1, *[0] * 7, 1]
    assert results[0]["configuration"] == {"kernel": "split_k", "parts": 4}
    assert results[0]["times"] == {"runtimes": [0.02]}
    assert results[0]["measurements"][0] == {"name": "time", "value": 0.02, "unit": "ms"}


def test_no_database_is_overwritten(filled, db, tmp_path):
    (tmp_path / "link.json").symlink_to(db)
    (tmp_path / "copy.json").write_bytes(before := db.read_bytes())
    for path in (db, tmp_path / "link.json", tmp_path / "copy.json"):
        with pytest.raises(AutotuneError, match="database"):
            export(filled, path, format="json")
        assert path.read_bytes() == before


def test_bad_targets(filled, db, tmp_path, monkeypatch):
    for path, format, cause in (
        (tmp_path / "out.txt", None, "cannot tell the format"),
        (tmp_path / "out.json", "xml", "unknown export format"),
        (tmp_path, "csv", "Is a directory"),
        (db / "out.json", None, "cannot write"),
    ):
        with pytest.raises(AutotuneError, match=cause):
            export(filled, path, format=format)
    monkeypatch.setattr(exchange, "MOST_ENTRIES", len(WINNERS))
    with pytest.raises(AutotuneError, match="limits of import"):
        export(filled, tmp_path / "out.json")
    assert list(tmp_path.iterdir()) == [db]


def test_a_full_disk_leaves_the_old_export(filled, db, tmp_path):
    old = tmp_path / "out.json"
    old.write_text("old")
    code = """
        from autotune.store.exports import export
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        try:
            export(open_store(location, create=False), sys.argv[2])
        except AutotuneError as error:
            print(error)
    """
    assert "cannot write" in finish(start(code, db, old))
    assert old.read_text() == "old" and set(tmp_path.iterdir()) == {db, old}


def test_replacing_a_file_keeps_its_link_and_mode(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.touch(0o600)
    link.symlink_to(real)
    write_text(link, "é\n")
    assert link.is_symlink() and real.read_bytes() == "é\n".encode()
    assert real.stat().st_mode & 0o777 == 0o600


def test_a_new_file_follows_the_umask(tmp_path):
    write_text(tmp_path / "new", "")
    (tmp_path / "plain").touch()
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_a_killed_export_leaves_the_old_file(filled, db, tmp_path):
    code = """
        from autotune.store import exports
        os.fsync = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        exports.export(open_store(location, create=False), sys.argv[2])
    """
    (tmp_path / "out.json").write_text("old")
    finish(start(code, db, tmp_path / "out.json"), -signal.SIGKILL)
    assert (tmp_path / "out.json").read_text() == "old"


def test_every_operation_goes_through_every_format(db, tmp_path):
    entries = every_operation()
    with open_store(db) as store:
        store.merge(entries, [trial(entry.problem) for entry in entries], [verdict()])
        counts = [export(store, tmp_path / f"out.{end}") for end in ("json", "csv", "t4.json")]
    assert counts == [len(entries)] * 3
    contents = read_export(tmp_path / "out.json")
    assert (set(contents.winners), contents.verdicts) == (set(entries), (verdict(),))
    with (tmp_path / "out.csv").open(newline="") as stream:
        assert {row["op"] for row in csv.DictReader(stream)} == {e.problem.op for e in entries}
