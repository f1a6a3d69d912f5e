import sys
import traceback

import pytest

from autotune.errors import AutotuneError
from autotune.locations import is_url, printable
from autotune.store.database import open_store
from tests.postgres import execute, free_port
from tests.store.samples import trial


def refusal(url, **options):
    with pytest.raises(AutotuneError) as raised:
        open_store(url, **options)
    shown = "".join(traceback.format_exception(raised.value.with_traceback(None)))
    assert "s3cret" not in shown and shown.count("\n") == 1
    return str(raised.value)


@pytest.mark.parametrize(
    "text, shown",
    [
        ("postgresql://me:s3cret@host:5432/db", "postgresql://me:***@host:5432/db"),
        ("postgres://me:s3@c/r:e?t@host/db", "postgres://me:***@host/db"),
        ("postgresql://host/db?user=me&password=a&b", "postgresql://host/db?user=me&password=***"),
        ("postgresql://host:1/db?password=s3@cret", "postgresql://host:***"),
        ("postgresql://me@host:5432/db", "postgresql://me@host:5432/db"),
        ("data/a:b@c.db", "data/a:b@c.db"),
    ],
)
def test_printable(text, shown):
    assert printable(text) == shown
    assert is_url(text) == text.startswith("postgres")


@pytest.mark.parametrize(
    "url, cause",
    [
        ("mysql://me:s3cret@127.0.0.1:{port}/db", "starts with postgresql://"),
        ("postgresql:/me:s3cret@127.0.0.1:{port}/db", "starts with postgresql://"),
        ("postgresql://me:a@s3cret@127.0.0.1:{port}/db", "%40"),
        ("postgresql://me:s3cret@127.0.0.1:port/db", "the URL is not"),
        ("postgresql://me:s3cret@127.0.0.1:{port}/db", "connection"),
        ("postgresql://127.0.0.1:{port}/db?password=s3cret", "connection"),
    ],
)
def test_bad_urls_and_absent_servers(url, cause):
    pytest.importorskip("psycopg")
    assert cause in refusal(url.format(port=free_port()))


def test_a_missing_driver_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    assert "extra `postgres`" in refusal(f"postgresql://me:s3cret@127.0.0.1:{free_port()}/db")


def test_a_wrong_password_or_name(postgres_url):
    assert "authentication failed" in refusal(postgres_url.replace("word@", "wrong@"))
    assert "does not exist" in refusal(postgres_url + "x", create=False)


def test_the_password_is_not_shown(postgres_url):
    with open_store(postgres_url) as store:
        assert "s3cret" not in repr(store) + store.location
        assert store.path is None


def test_foreign_and_newer_databases_are_refused(postgres_url):
    execute(postgres_url, "CREATE TABLE notes (text text)")
    assert "another program" in refusal(postgres_url)
    execute(postgres_url, "CREATE SCHEMA tuning")
    own_schema = postgres_url + "?options=-csearch_path%3Dtuning"
    open_store(own_schema).close()
    execute(postgres_url, "UPDATE tuning.alembic_version SET version_num = '0099'")
    assert "is newer" in refusal(own_schema)


def test_a_server_that_forbids_writing(postgres_url):
    open_store(postgres_url).close()
    read_only = postgres_url + "?options=-cdefault_transaction_read_only%3Don"
    assert "read-only" in refusal(read_only)
    with open_store(read_only, create=False) as store:
        assert store.entries() == []


def test_a_dropped_connection_is_made_again(postgres_url):
    with open_store(postgres_url) as store:
        execute(
            postgres_url,
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
            "WHERE datname = current_database() AND pid <> pg_backend_pid()",
        )
        store.merge((), [trial()])
        assert store.trials() == [trial()]
