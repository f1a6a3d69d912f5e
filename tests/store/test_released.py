"""Files that release 0.1.0 wrote, by `run --record`, `tune`, `export` and a killed `serve`.

Never write them again: add a set for each new format.
"""

import json
import shutil
import signal
import sqlite3
import sys
import warnings
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from autotune import backends
from autotune.dispatch import table
from autotune.store import exchange, schema
from autotune.store.database import open_store
from autotune.store.jobs import Queue
from autotune.store.recording import write_recording
from autotune.store.snapshot import read_entries, read_verdicts
from autotune.workloads.files import read_workload
from tests import postgres
from tests.command import command, data
from tests.service.running import EASY, on_a_cpu, serving
from tests.store.processes import finish, start

FIXTURES = Path(__file__).parent / "fixtures" / "released"
EXPORT = exchange.read_export(FIXTURES / "export-1.json")
DEVICE = EXPORT.winners[0].device
SHAPE = (EASY.shape, "--bits", "4", "--dtype", "float16")


def execute(location, script):
    if isinstance(location, str):
        return postgres.execute(location, script)
    with closing(sqlite3.connect(location)) as connection:
        return connection.executescript(script)


@pytest.fixture
def released(location):
    if isinstance(location, str):
        execute(location, (FIXTURES / "postgres-0001.sql").read_text())
    else:
        shutil.copyfile(FIXTURES / "database-0001.sqlite", location)
    return location


@pytest.fixture
def ours(released):
    """As if this machine had written it, long enough ago for its running job's lease to end."""
    here = backends.current()
    for name, value in (("devices", here.device), ("winners", here.environment)):
        columns = ", ".join(f"{column} = {cell!r}" for column, cell in asdict(value).items())
        execute(released, f"UPDATE {name} SET {columns}")
    execute(released, "UPDATE jobs SET due = 0")
    return released


def contents(store):
    return set(store.entries()), store.trials(), Queue(store, DEVICE).jobs(), store.verdicts()


@pytest.mark.filterwarnings("error")
def test_a_database_reads_whole_before_and_after_its_migration(released):
    with open_store(released, create=False) as reader:
        before = contents(reader)
        assert before[:2] == (set(EXPORT.winners), list(EXPORT.trials))
        assert [job.state for job in before[2]] == ["done", "running", "queued"]
        assert reader.entry(DEVICE, EASY) in EXPORT.winners
        with open_store(released) as writer, writer._engine.connect() as connection:
            assert compare_metadata(MigrationContext.configure(connection), schema.METADATA) == []
            # Keys and fingerprints are spelled as they were.
            report = writer.merge(EXPORT.winners, EXPORT.trials)
            assert (report.kept, report.trials_added) == (2, 0)
        assert contents(reader) == before


@pytest.mark.parametrize("location", ["sqlite"], indirect=True)
def test_dispatch_and_commands_that_only_read_change_no_byte(ours, tmp_path):
    before, device = ours.read_bytes(), backends.current().device
    assert set(read_entries(ours, device)) == {
        replace(entry, device=device, environment=backends.current().environment)
        for entry in EXPORT.winners
    }
    assert read_verdicts(ours, device) == []
    assert sorted(row["kernel"] for row in data("show")) == ["stock", "upcast"]
    assert "upcast" in command("explain", *SHAPE).stdout
    command("export", tmp_path / "out.json")
    command("report", tmp_path / "out.html")
    command("run", "--", sys.executable, "-c", "")
    assert len(exchange.read_export(tmp_path / "out.json").trials) == len(EXPORT.trials)
    assert EASY.shape in (tmp_path / "out.html").read_text()
    assert ours.read_bytes() == before


@on_a_cpu
@pytest.mark.parametrize("location", ["sqlite"], indirect=True)
def test_revalidate_brings_its_winner_back(ours):
    with warnings.catch_warnings(action="ignore"):
        assert "revalidate" in table.load(ours).choose(EASY).reason
    command("revalidate")
    assert table.load(ours).choose(EASY).tuned


@on_a_cpu
@pytest.mark.slow
def test_the_service_finishes_its_open_jobs(ours, tmp_path):
    with serving(ours, tmp_path) as service:
        done = [service.wait(number, "done") for number in (1, 2, 3)]
        assert [job["finished"] for job in done] == [1, 2, 1]
        assert ">3<" in service.http.get("/?job=2").text


@pytest.mark.parametrize("statement", ["UPDATE trials", "CREATE TABLE verdicts"])
def test_a_kill_in_mid_migration_leaves_the_released_format(released, statement):
    code = """
        from sqlalchemy import Engine, event

        @event.listens_for(Engine, "after_cursor_execute")
        def die(connection, cursor, statement, *rest):
            if sys.argv[2] in statement:
                os.kill(os.getpid(), signal.SIGKILL)

        open_store(location)
    """
    with open_store(released, create=False) as reader:
        before = contents(reader)
        finish(start(code, released, statement), -signal.SIGKILL)
        execute(released, "SELECT m, n, k FROM winners")
        assert contents(reader) == before
    with open_store(released) as writer:
        assert contents(writer) == before


@pytest.mark.parametrize(
    "damage", ["winners SET m = 0", "winners SET \"group\" = '['", "jobs SET problems = '['"]
)
def test_a_damaged_row_costs_only_itself_through_the_migration(released, damage):
    execute(released, f"UPDATE {damage} WHERE id = 1")
    for create in (False, True):
        with open_store(released, create=create) as store, pytest.warns(RuntimeWarning) as caught:
            entries, _, jobs, _ = contents(store)
        assert (len(entries) + len(jobs), len(caught)) == (4, 1)


def test_an_export_and_a_recording_are_written_back_as_they_came(tmp_path):
    old = json.loads((FIXTURES / "export-1.json").read_text())
    assert (
        json.loads(exchange.dumps(EXPORT.winners, EXPORT.trials)) | {"spaces": old["spaces"]} == old
    )
    calls = read_workload(FIXTURES / "recording-1.json")
    write_recording(file := tmp_path / "again.json", calls)
    assert file.read_text() == (FIXTURES / "recording-1.json").read_text()
    write_recording(file, calls := calls | {replace(EASY, norm=1e-5): 2})
    assert json.loads(file.read_text())["version"] == 2 and read_workload(file) == calls
