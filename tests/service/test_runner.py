import signal
import socket
import time
from dataclasses import replace

import psutil
import pytest

from autotune import backends
from autotune.measure.device_lock import DeviceLock
from autotune.ops.matmul.problem import Epilogue
from autotune.results import Config, Status
from autotune.search.outcome import Outcome, Reason
from autotune.service import contention, protocol
from autotune.service.bodies import Submission
from autotune.service.protocol import is_running
from autotune.service.runner import Runner
from autotune.store import jobs
from autotune.store.database import open_store
from autotune.store.jobs import Job, JobState, Queue
from tests.service.running import EASY, EASY_JOB, ENDLESS_JOB, serving, until
from tests.store.samples import DEVICE, OTHER, trial
from tests.winners import made_up


@pytest.mark.slow
def test_a_job_survives_a_killed_service(tmp_path, db):
    with serving(db, tmp_path) as first:
        number = first.submit(EASY_JOB)
        first.wait(number, "running")
        children = until(psutil.Process(first.process.pid).children)
        first.process.kill()
    until(lambda: not any(is_running(child.pid) for child in children))
    with open_store(db) as store:
        assert Queue(store, backends.current().device).get(number).state is JobState.RUNNING
    with serving(db, tmp_path) as second:
        assert second.wait(number, "done")["results"][0]["state"] == "confirmed"


def test_a_device_that_cannot_be_had_fails_the_job_with_its_cause(tmp_path, db):
    (tmp_path / DeviceLock(backends.current().device).path.name).mkdir()
    with serving(db, tmp_path) as service:
        job = service.wait(service.submit(EASY_JOB), "failed")
    assert "cannot use the lock file" in job["note"]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_every_process_leaves_the_job_queued(tmp_path, db, number):
    with serving(db, tmp_path) as service:
        job, parent = service.submit(ENDLESS_JOB), psutil.Process(service.process.pid)
        until(parent.children)
        for process in (*parent.children(), parent):
            process.send_signal(number)
        service.process.wait(60)
    with open_store(db) as store:
        assert Queue(store, backends.current().device).get(job).state is JobState.QUEUED


def test_only_this_machines_programs_make_the_device_busy(service):
    service.http.post("/activity", json={"seat": "another-host/0"})
    waiting = "waiting for a program to leave the device"
    assert service.http.post("/jobs", json={"problems": ["3x5x7"]}).json()["note"] != waiting
    service.http.post("/activity", json={"seat": protocol.seat()})
    assert service.http.post("/jobs", json={"problems": ["3x5x9"]}).json()["note"] == waiting


@pytest.fixture
def scripted(db, monkeypatch):
    """Runs a job to its end, with each search's outcome made up by the next of `steps`."""
    monkeypatch.setattr("autotune.service.runner._POLL_SECONDS", 0.01)
    monkeypatch.setattr(contention, "_FIRST_RETRY_SECONDS", 0.05)
    monkeypatch.setattr(contention, "_BUSY_SECONDS", 0.05)
    with open_store(db) as store:
        runner = Runner(store, backends.current())

        def run(problem, *steps, **state):
            asked = []

            def search(self, job, turn):
                asked.append(turn.problem)
                return steps[len(asked) - 1](turn.problem, runner)

            monkeypatch.setattr(Runner, "_search", search)
            wanted = Submission(problems=[problem.to_record()]).job(runner.backend)
            number = runner.queue.add(replace(wanted, **state), 1)[0].id
            runner.start()
            until(lambda: not runner.queue.get(number).open)
            runner.stop()
            return runner.queue.get(number), asked, store

        yield run


def found(problem, winner, reason=Reason.TUNED):
    timed = trial(problem, device=backends.current().device)
    wrong = replace(timed, status=Status.WRONG, config=Config("swap"))
    return Outcome(problem, reason, entry=winner, new=winner, trials=(timed, wrong))


def noisy(problem, runner):
    return found(problem, None, Reason.NOISY)


def win(problem, runner):
    return found(problem, made_up(problem, "upcast"))


def while_busy(**figures):
    def step(problem, runner):
        runner.activity.note()
        return found(problem, replace(made_up(problem, "upcast"), **figures))

    return step


def test_spoiled_timings_are_retried_and_not_stored(scripted):
    job, _, store = scripted(EASY, noisy, while_busy(low=1.05), while_busy(low=1.5))
    assert (job.state, job.attempts) == (JobState.DONE, 2)
    assert [winner.low for winner in store.entries()] == [1.5]
    assert [kept.status for kept in store.trials()] == [Status.WRONG]


def test_retries_end(scripted, monkeypatch):
    monkeypatch.setattr(contention, "MOST_ATTEMPTS", 2)
    job, asked, store = scripted(EASY, noisy, noisy)
    assert (job.state, len(asked), store.entries()) == (JobState.FAILED, 2, [])
    assert "busy or noisy" in job.note


def test_a_fused_problem_waits_for_its_spoiled_part(scripted):
    fused = replace(EASY, epilogue=Epilogue(activation="relu"))
    job, asked, store = scripted(fused, noisy, win, win)
    assert (job.state, asked) == (JobState.DONE, [EASY, EASY, fused])
    assert Status.OK in {kept.status for kept in store.trials()}


def test_a_silent_services_job_is_taken_over_when_its_lease_ends(scripted):
    lease = time.time() + 0.5
    elsewhere = f"not-{socket.gethostname()}:1"
    job, _, _ = scripted(EASY, win, state=JobState.RUNNING, runner=elsewhere, due=lease)
    assert job.state is JobState.DONE and time.time() > lease


def test_a_job_of_an_unknown_operation_is_left_for_another_service(db):
    with open_store(db) as store:
        runner = Runner(store, backends.current())
        runner.queue.add(Job({}, {"f": {"op": "fft", "calls": 1}}), 9)
        assert runner._claim() is None
        known = runner.queue.add(Submission(**EASY_JOB).job(runner.backend), 9)[0]
        assert runner._claim().id == known.id


def test_when_a_job_may_start():
    activity, now = contention.Activity(), time.time()
    assert activity.allows(now - 1, 9) and not activity.allows(now + 60, 0)
    activity.note()
    assert not activity.allows(now, 0)
    assert activity.allows(now - 60, 2) and not activity.allows(now - 60, 3)
    assert [contention.retry_seconds(count) for count in (1, 2, 3, 9)] == [5, 10, 20, 900]


def test_old_jobs_are_dropped_and_each_device_has_its_own(db, monkeypatch):
    monkeypatch.setattr(jobs, "KEPT_WHEN_CLOSED", 2)
    with open_store(db) as store:
        ours, theirs = Queue(store, DEVICE), Queue(store, OTHER)
        foreign = theirs.add(Job({}, {"a": {}}, state=JobState.DONE), 9)[0]
        for state in (JobState.QUEUED, *[JobState.DONE] * 4):
            ours.add(Job({"state": state}, {"a": {}}, state=state), 9)
        assert [job.id for job in ours.jobs()] == [2, 5, 6]
        assert (theirs.jobs(), ours.get(foreign.id)) == ([foreign], None)
