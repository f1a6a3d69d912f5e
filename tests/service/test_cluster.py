import os
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import psutil
import pytest

from autotune import backends
from autotune.errors import AutotuneError
from autotune.measure import device_lock
from autotune.ops.matmul.problem import Epilogue
from autotune.results import Status
from autotune.search.effort import Effort
from autotune.search.outcome import Reason
from autotune.service import cluster, cluster_roster
from autotune.store.database import open_store
from tests.postgres import free_port
from tests.service.running import EASY, command, on_a_cpu, until
from tests.store.processes import finish, start, stopped

distributed = pytest.importorskip("distributed", reason="needs the extra `cluster`")
FUSED = replace(EASY, epilogue=Epilogue(activation="relu"))


def local_cluster(workers):
    return distributed.LocalCluster(
        n_workers=workers,
        threads_per_worker=2,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
    )


def searching(dask):
    """The worker processes that have started a search's child."""
    workers = [psutil.Process(nanny.pid) for nanny in dask.workers.values() if nanny.pid]
    return [worker for worker in workers if worker.children()]


def killing_once(dask, killed):
    def progress(text, done):
        if not killed and "in hand" in text:
            killed.append(until(lambda: searching(dask))[0].pid)
            os.kill(killed[0], signal.SIGKILL)

    return progress


@pytest.mark.slow
def test_two_workers_tune_each_problem_once_though_one_is_killed(db):
    problems, killed = [replace(EASY, m=m) for m in (1, 2)], []
    with local_cluster(2) as dask, open_store(db) as store:
        calls, progress = dict.fromkeys(problems, 1), killing_once(dask, killed)
        outcomes = list(cluster.tune(dask.scheduler_address, store, calls, Effort(), progress))
        assert killed and Counter(outcome.problem for outcome in outcomes) == calls
        assert not any(outcome.failed for outcome in outcomes)
        assert all(outcome.entry or outcome.reason is Reason.NOISY for outcome in outcomes)
        assert {*store.entries()} == {outcome.entry for outcome in outcomes} - {None}
        timed = Counter((t.problem, t.config) for t in store.trials() if t.status is Status.OK)
        assert {problem for problem, _ in timed} == {*problems} and {*timed.values()} == {1}


@pytest.mark.slow
def test_the_command_tunes_nothing_twice(db):
    with local_cluster(2) as dask, open_store(db) as store:
        options = ("--bits=4", "--dtype=float16", "--scheduler", dask.scheduler_address)
        assert EASY.kind in command("tune", EASY.shape, *options)
        first = store.trials()
        command("tune", EASY.shape, *options)
        assert first and store.trials() == first


@pytest.mark.slow
def test_a_lone_worker_that_restarts_carries_on(db):
    killed = []
    with local_cluster(1) as dask, open_store(db) as store:
        progress = killing_once(dask, killed)
        outcomes = list(cluster.tune(dask.scheduler_address, store, {FUSED: 1}, Effort(), progress))
    assert killed and [(o.problem, o.failed) for o in outcomes] == [(EASY, False), (FUSED, False)]


@on_a_cpu
@pytest.mark.slow
def test_each_kind_of_device_tunes_every_problem(db):
    def become_another_kind():
        os.cpu_count = lambda: 999
        backends.current.cache_clear()

    with local_cluster(2) as dask, open_store(db) as store:
        with distributed.Client(dask) as client:
            client.run(become_another_kind, workers=[*client.nthreads()][:1])
        outcomes = list(cluster.tune(dask.scheduler_address, store, {EASY: 1}, Effort()))
        assert {trial.device.cores for trial in store.trials()} == {999, os.cpu_count()}
    assert sorted("999 cores" in outcome.note for outcome in outcomes) == [False, True]


@pytest.mark.slow
def test_a_lost_scheduler_is_one_line(db):
    with local_cluster(1) as dask, open_store(db) as store:
        outcomes = cluster.tune(dask.scheduler_address, store, {FUSED: 1}, Effort())
        next(outcomes)
        dask.close()
        with pytest.raises(AutotuneError, match="was lost"):
            list(outcomes)
        assert store.trials()


def test_no_scheduler_is_one_line(monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 0.2)
    for address in (f"tcp://127.0.0.1:{free_port()}", "smoke://127.0.0.1:1", "127.0.0.1:port"):
        with pytest.raises(AutotuneError, match=r"^cannot reach the Dask scheduler at [^\n]*$"):
            next(cluster.tune(address, None, {EASY: 1}, Effort()))


@pytest.mark.slow
def test_a_stopped_worker_does_not_outlast_the_budget(db, monkeypatch):
    monkeypatch.setattr(cluster, "_GRACE_SECONDS", 0.5)
    with local_cluster(1) as dask, open_store(db) as store, ExitStack() as stack:
        (pid,) = (nanny.pid for nanny in dask.workers.values())

        def progress(text, done):
            if "in hand" in text:
                stack.enter_context(stopped(pid))

        calls = {EASY: 1, replace(EASY, n=512): 1}
        outcomes = list(cluster.tune(dask.scheduler_address, store, calls, Effort(1), progress))
    assert {outcome.reason for outcome in outcomes} == {Reason.HURRIED, Reason.UNREACHED}


@pytest.mark.slow
def test_a_stopped_workers_problem_goes_to_another(db, monkeypatch, tmp_path):
    monkeypatch.setattr(cluster_roster, "SILENT_SECONDS", 5)
    halted = []

    def lock_a_device_of_its_own():
        tempfile.tempdir = tempfile.mkdtemp(dir=tmp_path)

    with local_cluster(2) as dask, open_store(db) as store, ExitStack() as stack:
        with distributed.Client(dask) as client:
            client.run(lock_a_device_of_its_own)

        def progress(text, done):
            if not halted and "in hand" in text:
                halted.append(stack.enter_context(stopped(until(lambda: searching(dask))[0].pid)))

        with pytest.warns(RuntimeWarning, match="does not answer"):
            (outcome,) = cluster.tune(dask.scheduler_address, store, {EASY: 1}, Effort(), progress)
    assert halted and outcome.trials and not outcome.failed


@contextmanager
def stopped_tuner(folder):
    code = """
        import tempfile
        from autotune import backends
        from autotune.measure.device_lock import DeviceLock
        tempfile.tempdir = location
        with DeviceLock(backends.current().device).held(print):
            print(flush=True), sys.stdin.read()
    """
    holder = start(code, folder)
    holder.stdout.readline()
    with stopped(holder.pid):
        yield holder.pid
    finish(holder)


@pytest.mark.slow
def test_a_worker_whose_card_a_stopped_process_holds_is_retired(db, tmp_path):
    def be_impatient(folder):
        tempfile.tempdir, device_lock._STOPPED_SECONDS = folder, 0.5

    with local_cluster(2) as dask, open_store(db) as store, stopped_tuner(tmp_path) as pid:
        with distributed.Client(dask) as client:
            folders = str(tmp_path), tempfile.mkdtemp(dir=tmp_path)
            for worker, folder in zip(client.nthreads(), folders, strict=True):
                client.run(be_impatient, folder, workers=[worker])
        calls = {EASY: 1, replace(EASY, n=512): 1}
        with pytest.warns(RuntimeWarning, match=f"is not used: process {pid} holds the device"):
            outcomes = list(cluster.tune(dask.scheduler_address, store, calls, Effort(trials=1)))
    assert [bool(outcome.trials) and not outcome.failed for outcome in outcomes] == [True] * 2


@pytest.mark.slow
def test_a_stopped_scheduler_is_one_line(db, monkeypatch):
    monkeypatch.setattr(cluster_roster, "SILENT_SECONDS", 3)
    port = free_port()
    options = f"--host 127.0.0.1 --port {port} --no-dashboard --dashboard-address 127.0.0.1:0"
    command = [sys.executable, "-m", "distributed.cli.dask_scheduler", *options.split()]
    monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 120)
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as scheduler:
        try:
            with pytest.raises(AutotuneError, match="was lost or has stopped"):
                stop = lambda *_: scheduler.send_signal(signal.SIGSTOP)  # noqa: E731
                next(cluster.tune(f"tcp://127.0.0.1:{port}", None, {EASY: 1}, Effort(), stop))
        finally:
            scheduler.kill()


def test_a_worker_with_another_release_is_refused_by_name(db, tmp_path):
    def change_kernels():
        from autotune import locations

        locations.KERNELS = tmp_path

    with local_cluster(1) as dask, open_store(db) as store:
        with distributed.Client(dask) as client:
            (address,) = client.run(change_kernels)
        with pytest.raises(AutotuneError, match=f"{address} is not used: it has mlx-autotune"):
            next(cluster.tune(dask.scheduler_address, store, {EASY: 1}, Effort()))
        assert store.trials() == []
