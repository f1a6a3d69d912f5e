"""Files that earlier releases wrote: format 1 by commit ccbcf36, and format 2 by 39d4378.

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
from jsonschema import Draft202012Validator

from autotune import backends
from autotune.backends.launch import dry_run
from autotune.dispatch import table
from autotune.families import digest, registry, staleness
from autotune.locations import DB
from autotune.measure.harness import for_backend
from autotune.measure.session import Session
from autotune.ops.attention.problem import Attention
from autotune.results import STOCK, State
from autotune.search import importing, revalidation
from autotune.store import exchange, schema
from autotune.store.database import open_store
from autotune.store.documents import write_recording
from autotune.store.jobs import Queue
from autotune.store.snapshot import read_entries, read_verdicts
from autotune.workloads.files import read_workload
from tests import postgres
from tests.command import command, data
from tests.cuda.cards import H100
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


def restore(location, revision):
    if isinstance(location, str):
        execute(location, (FIXTURES / f"postgres-{revision}.sql").read_text())
    else:
        shutil.copyfile(FIXTURES / f"database-{revision}.sqlite", location)
    return location


@pytest.fixture
def released(location):
    return restore(location, "0001")


@pytest.fixture
def ours(released):
    """As if this machine had written it, long enough ago for its running job's lease to end."""
    here = backends.current()
    for name, value in (("devices", here.device), ("winners", here.environment)):
        columns = ", ".join(f"{column} = {cell!r}" for column, cell in asdict(value).items())
        execute(released, f"UPDATE {name} SET {columns}")
    execute(released, "UPDATE jobs SET due = 0")
    return released


def contents(store, device=DEVICE):
    return set(store.entries()), store.trials(), Queue(store, device).jobs(), store.verdicts()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "version, counts, jobs",
    [(1, (2, 0), ["done", "running", "queued"]), (2, (23, 1), ["queued"])],
)
def test_a_database_reads_whole_before_and_after_its_migration(location, version, counts, jobs):
    export = exchange.read_export(FIXTURES / f"export-{version}.json")
    device = export.winners[0].device
    assert (len(export.winners), len(export.verdicts)) == counts
    with open_store(restore(location, f"000{version}"), create=False) as reader:
        before = contents(reader, device)
        assert before[:2] == (set(export.winners), list(export.trials))
        assert ([job.state for job in before[2]], before[3]) == (jobs, list(export.verdicts))
        assert reader.entry(device, EASY).config.family == "upcast"
        if reader.path:
            assert read_entries(location, device) == reader.entries(device)
            assert read_verdicts(location, device) == before[3]
        with open_store(location) as writer, writer._engine.connect() as connection:
            assert compare_metadata(MigrationContext.configure(connection), schema.METADATA) == []
            # Keys and fingerprints are spelled as they were.
            report = writer.merge(export.winners, export.trials, export.verdicts)
            assert (report.kept, report.trials_added) == (counts[0], 0)
        assert contents(reader, device) == before


def test_an_entry_for_a_part_of_its_range_is_stale_before_and_after_the_migration(location):
    execute(restore(location, "0002"), "UPDATE winners SET m_low = m_high WHERE m_low < m_high")
    for create in (False, True):
        with open_store(location, create=create) as store:
            stale = [entry for entry in store.entries() if entry.state is State.STALE]
            assert stale == [e for e in store.entries() if len(set(e.problem.size_range)) > 1] != []


@pytest.mark.parametrize("way_in", ["dispatch", "migration", "import"])
def test_winners_that_beat_a_handicapped_stock_need_revalidating(db, monkeypatch, way_in):
    export = exchange.read_export(FIXTURES / "export-2.json")
    kernels = {e.config.family: e for e in export.winners if e.config != STOCK}
    append, plain = kernels["cuda_append"], kernels["cuda_attention"]
    card = replace(H100, device=append.device, environment=append.environment, launcher=dry_run)
    # Today's kernels under the old rival, so that an edit to a kernel cannot pass this test.
    with monkeypatch.context() as patch:
        patch.setattr(Attention, "rival", "")
        bounded = replace(plain, problem=plain.problem.as_replayed)
        append, bounded, plain = (
            replace(e, state=State.CONFIRMED, source=_digest(e, card))
            for e in (append, bounded, plain)
        )
    assert staleness.why_stale(bounded, card) == "the source of cuda_attention or its rival changed"
    if way_in == "import":
        monkeypatch.setattr(importing, "_fault", lambda session, entry: None)
        with open_store(db) as store, Session(for_backend(card)) as session:
            importing.adopt(session, store, exchange.Export((append, plain)))
    else:
        restore(db, "0002")
        for entry in (append, plain):
            changes = f"state = 'confirmed', source = '{entry.source}'"
            execute(db, f"UPDATE winners SET {changes} WHERE kernel = '{entry.config.family}'")
    with open_store(db, create=way_in == "migration") as store:
        due = [entry.problem for entry in revalidation.due(store, card)]
    assert append.problem in due and plain.problem not in due
    with pytest.warns(RuntimeWarning, match="revalidate"):
        choice = table.load(db, card).choose(append.problem)
    assert choice.winner and not choice.tuned


def _digest(entry, card):
    family = registry.resolve(entry.config, card.name)
    return digest.of.__wrapped__(family, entry.problem, entry.config, card)


@pytest.mark.parametrize("revision", ["0001", "0002"])
def test_a_full_disk_in_mid_migration_is_named_and_changes_nothing(db, revision):
    code = """
        import alembic.command, pathlib
        before = pathlib.Path(location).read_bytes()
        # The journal may grow further each time, so the disk fills at each step in turn.
        for room in range(4096, 10**6, 8192):
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, -1))
            try:
                open_store(location)
                break
            except AutotuneError as error:
                print(error)
            resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
            read_entries(location, DEVICE)
            assert pathlib.Path(location).read_bytes() == before
    """
    causes = finish(start(code, restore(db, revision))).splitlines()
    assert len(causes) > 2 and [cause for cause in causes if "disk is full" not in cause] == []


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


@pytest.mark.parametrize("statement", ["UPDATE trials", "limits TEXT"])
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


@pytest.mark.parametrize("version", [1, 2])
def test_an_export_and_a_recording_keep_every_field(tmp_path, version):
    old = json.loads((file := FIXTURES / f"export-{version}.json").read_text())
    Draft202012Validator(json.loads((DB / f"export-{version}.schema.json").read_text())).validate(
        old
    )
    export = exchange.read_export(file)
    new = json.loads(exchange.dumps(export.winners, export.trials, export.verdicts))
    assert (new["winners"], new["trials"]) == (old["winners"], old["trials"])
    assert new["verdicts"] == [v | {"context": 0, "limits": {}} for v in old.get("verdicts", [])]
    file = FIXTURES / f"recording-{version}.json"
    write_recording(again := tmp_path / "again.json", read_workload(file))
    assert json.loads(again.read_text()) == json.loads(file.read_text()) | {"version": 2}
