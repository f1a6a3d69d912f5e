"""Other writers that hold the lock, and servers that restart or are set up unusually."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from autotune.errors import AutotuneError
from autotune.ops.matmul.problem import Matmul
from autotune.store import waiting
from autotune.store.database import open_store
from tests.postgres import execute
from tests.store.processes import finish, start, stopped
from tests.store.samples import TRIALS, WINNERS, day, trial, winner


@contextmanager
def locked(store):
    taken, done = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        holding = pool.submit(store.write, lambda _: (taken.set(), done.wait()))
        taken.wait()
        try:
            yield holding
        finally:
            done.set()


def test_a_wait_for_the_lock_is_announced_and_ends(store, monkeypatch, caplog):
    with locked(store):
        monkeypatch.setattr(waiting, "WRITE_SECONDS", 1.5)
        monkeypatch.setattr(waiting, "_QUIET_SECONDS", 0)
        with pytest.raises(AutotuneError, match="kept it locked"):
            store.merge((), [trial()])
    assert any(message.endswith(f"to unlock {store.location}") for message in caplog.messages)


def test_ctrl_c_ends_a_wait_for_the_lock(store, location):
    code = """
        from autotune.store import waiting
        waiting._QUIET_SECONDS = 0.1
        open_store(location)
    """
    with locked(store):
        waiter = start(code, location)
        assert "waiting up to 300 s" in waiter.stderr.readline()
        waiter.send_signal(signal.SIGINT)
        finish(waiter, -signal.SIGINT)


def test_ctrl_c_in_the_middle_of_a_query_lets_go_of_the_lock(store, monkeypatch):
    def work(connection):
        unread = connection.exec_driver_sql("SELECT * FROM trials")
        connection.invalidate()
        raise KeyboardInterrupt(unread)

    store.merge((), TRIALS)
    monkeypatch.setattr(waiting, "WRITE_SECONDS", 0.5)
    # A tuner saves its last trials while the traceback is still alive.
    with pytest.raises(KeyboardInterrupt) as held:
        store.write(work)
    store.put_entry(winner())
    assert held.value.args and len(store.entries()) == 1


def test_a_stopped_writer_loses_its_turn_and_writes_again(postgres_url):
    code = """
        from autotune.store import statements, waiting
        waiting.WRITE_SECONDS, stops = 2, [signal.SIGSTOP]

        def work(connection):
            statements.put(connection, [winner()])
            if stops:
                print(flush=True), os.kill(os.getpid(), stops.pop())

        open_store(location).write(work)
    """
    with open_store(postgres_url) as store:
        writer = start(code, postgres_url)
        try:
            writer.stdout.readline()
            store.merge((), [trial()])
            assert store.entries() == []
        finally:
            writer.send_signal(signal.SIGCONT)
        finish(writer)
        assert store.entries() == [winner()]


def test_an_outage_is_waited_out_for_a_while(postgres_server, postgres_url, monkeypatch):
    admin, name = f"{postgres_server}/postgres", postgres_url.rpartition("/")[2]
    allow = f"ALTER DATABASE {name} ALLOW_CONNECTIONS"
    with open_store(postgres_url) as store:
        execute(admin, f"{allow} false")
        kill = "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname ="
        execute(admin, f"{kill} '{name}'")
        with monkeypatch.context() as patch, pytest.raises(AutotuneError, match="not currently"):
            patch.setattr(waiting, "RECONNECT_SECONDS", 0.1)
            store.merge((), [trial()])
        threading.Timer(1, execute, [admin, f"{allow} true"]).start()
        store.merge((), [trial()])
        assert store.trials() == [trial()]


def backend_of(connection):
    return connection.exec_driver_sql("SELECT pg_backend_pid()").scalar()


@pytest.mark.parametrize("moment", ["query", "batch", "commit", "ping"])
def test_a_frozen_server_is_announced_and_given_up(postgres_url, monkeypatch, caplog, moment):
    with open_store(postgres_url, reconnect=False) as store, ExitStack() as frozen:
        monkeypatch.setattr(waiting, "ANSWER_SECONDS", 1)
        monkeypatch.setattr(waiting, "_QUIET_SECONDS", 0)

        def work(connection):
            frozen.enter_context(stopped(backend_of(connection)))
            if moment == "query":
                backend_of(connection)
            if moment == "batch":
                connection.exec_driver_sql("DELETE FROM trials WHERE id = %s", [(1,), (2,)])

        if moment == "ping":
            frozen.enter_context(stopped(store.write(backend_of)))
        else:
            with pytest.raises(AutotuneError, match=r"the server has not answered for 1 s$"):
                store.write(work)
        assert store.trials() == []
    assert any("for the PostgreSQL server at 127.0.0.1" in text for text in caplog.messages)


def test_a_slow_answer_that_keeps_coming_is_awaited(postgres_url, monkeypatch):
    # The server sends its buffer whenever that fills.
    slow = "SELECT repeat('x', 20000), pg_sleep(0.1) FROM generate_series(1, 15)"
    with open_store(postgres_url, reconnect=False) as store:
        monkeypatch.setattr(waiting, "ANSWER_SECONDS", 1)
        assert len(store.write(lambda connection: connection.exec_driver_sql(slow).all())) == 15


def test_ctrl_c_ends_a_wait_for_a_frozen_server(postgres_url):
    code = """
        from autotune.store import waiting

        def work(connection):
            print(connection.exec_driver_sql("SELECT pg_backend_pid()").scalar(), flush=True)
            input()
            waiting._QUIET_SECONDS = 0.1
            connection.exec_driver_sql("SELECT 1")

        open_store(location).write(work)
    """
    waiter = start(code, postgres_url)
    with stopped(int(waiter.stdout.readline())):
        print(file=waiter.stdin, flush=True)
        assert "waiting up to 120 s" in waiter.stderr.readline()
        waiter.send_signal(signal.SIGINT)
        assert waiter.wait(60) == -signal.SIGINT
    finish(waiter, -signal.SIGINT)


@pytest.mark.parametrize("level", ["repeatable read", "serializable"])
def test_writers_share_a_server_with_a_strict_default(postgres_url, level):
    name = postgres_url.rpartition("/")[2]
    execute(postgres_url, f"ALTER DATABASE {name} SET default_transaction_isolation = '{level}'")
    with open_store(postgres_url) as store, ThreadPoolExecutor(6) as pool:
        entries = [winner(Matmul(1, 8, 8), created=day(number)) for number in range(1, 25)]
        list(pool.map(lambda entry: store.merge([entry], TRIALS), entries))
        assert (store.entries(), store.trials()) == (entries[-1:], TRIALS)


def test_a_database_with_no_encoding(postgres_server):
    execute(
        f"{postgres_server}/postgres", "CREATE DATABASE a ENCODING SQL_ASCII TEMPLATE template0"
    )
    with open_store(f"{postgres_server}/a") as store:
        store.merge(WINNERS, TRIALS)
        assert (set(store.entries()), store.trials()) == (set(WINNERS), TRIALS)
