"""Runs this device's jobs, one at a time, on a thread of the service."""

import logging
import math
import os
import socket
import threading
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from autotune.backends.backend import Backend
from autotune.errors import AutotuneError
from autotune.measure import harness
from autotune.measure.child_process import ChildProcess, Failure
from autotune.measure.session import Session
from autotune.ops.problem import Problem, Record
from autotune.search import tuner
from autotune.search.effort import Effort
from autotune.search.outcome import Outcome, Reason, as_record
from autotune.search.schedule import Schedule, Turn
from autotune.service import contention, protocol
from autotune.store.database import Store
from autotune.store.jobs import Job, JobState, Queue

_POLL_SECONDS = 1.0
# Another service takes over the job of one that has been silent for this long.
_LEASE_SECONDS = 120.0
_SPOILED = "the device was busy or noisy, so these timings were not stored"

_log = logging.getLogger(__name__)


class _Interrupted(Exception):
    """The service is stopping, or the job is no longer ours."""


class Runner:
    """Takes jobs from a store's queue, and tunes them on this machine's device.

    Attributes:
        device_lock: Held while a problem is tuned, so that an upload's check gets in between two.
        writes: Counts the writes of winners, for whoever caches them.
    """

    def __init__(self, store: Store, backend: Backend) -> None:
        self.store, self.backend, self.queue = store, backend, Queue(store, backend.device)
        self.activity, self.device_lock, self.writes = contention.Activity(), threading.Lock(), 0
        self._name = f"{socket.gethostname()}:{os.getpid()}"
        # The search has a process of its own, which never sees the store and can always be killed.
        self._process = ChildProcess(partial(Session, harness.for_backend(backend)), {})
        self._checked = 0.0
        self._woken, self._stopping = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._loop, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        """Put any running job back in the queue."""
        self._stopping.set()
        self.wake()
        self._thread.join(10)

    def note(self, job: Job) -> str:
        """Say what is happening to the job now, or why nothing is."""
        if self._is_ours(job):
            return self._process.progress or "starting"
        if job.state is JobState.QUEUED and self.activity.busy_since(time.time()):
            return "waiting for a program to leave the device"
        return job.explanation

    def _loop(self) -> None:
        while not self._stopping.is_set():
            self._woken.clear()
            try:
                if job := self._claim():
                    self._attempt(job)
                    continue
            except AutotuneError as error:
                # The database may come back, and then the job is claimed again.
                _log.warning("%s", error)
                self._stopping.wait(5 * _POLL_SECONDS)
            self._woken.wait(_POLL_SECONDS)

    def _claim(self) -> Job | None:
        for job in filter(self._is_free, self.queue.jobs(only_open=True)):
            # A service of the release that queued it can run a job that this one cannot read.
            if len(job.rows) < len(job.problems):
                continue
            mine = {"runner": self._name, "due": time.time() + _LEASE_SECONDS}
            if claimed := self.queue.change(job.id, self._is_free, state=JobState.RUNNING, **mine):
                return claimed
        return None

    def _is_free(self, job: Job) -> bool:
        if job.state is not JobState.RUNNING:
            return job.open and self.activity.allows(job.due, job.attempts)
        host, _, pid = job.runner.rpartition(":")
        alive = pid.isdecimal() and protocol.is_running(int(pid))
        died = host == socket.gethostname() and not alive
        return died or job.runner == self._name or job.due < time.time()

    def _is_ours(self, job: Job) -> bool:
        return job.state is JobState.RUNNING and job.runner == self._name

    def _attempt(self, job: Job) -> None:
        _log.info("job %d: running", job.id)
        try:
            ending = _ending(job, self._tune(job))
        except _Interrupted:
            ending = {"state": JobState.QUEUED, "due": time.time()}
        except AutotuneError:
            raise
        except Exception as error:  # One job's fault must not stop every later job.
            _log.exception("job %d failed", job.id)
            ending = {"state": JobState.FAILED, "note": repr(error)}
        finally:
            self._process.stop()
        if ended := self.queue.change(job.id, self._is_ours, **ending):
            said = filter(None, (ended.state, ended.explanation))
            _log.info("job %d: %s", job.id, "; ".join(said))

    def _tune(self, job: Job) -> dict[str, Record]:
        """Make one pass over the job, and return its results. A spoiled problem has none."""
        effort, results = Effort(**job.effort), dict(job.results)
        schedule = Schedule(self.store, self.backend, job.workloads[0], effort)
        for problem in list(schedule.waiting):
            kept = None if effort.retune else schedule.current(problem)
            if kept or problem.key in results:
                schedule.drop(problem)
                known = Outcome(problem, Reason.ALREADY_TUNED, entry=kept)
                results.setdefault(problem.key, _result(known))
        spoiled: set[str] = set()
        while ready := schedule.ready():
            self._update(job, results=results)
            # A fused problem must beat its parts' winners, so it waits with them.
            if not spoiled.isdisjoint(part.key for part in ready.parts):
                schedule.drop(ready)
            elif outcome := self._take_turn(job, schedule, ready):
                results[ready.key] = _result(outcome)
                continue
            spoiled.add(ready.key)
        return results

    def _take_turn(self, job: Job, schedule: Schedule, problem: Problem) -> Outcome | None:
        if isinstance(turn := schedule.take(problem), Outcome):
            return turn
        with self.device_lock:
            began = time.time()
            outcome = self._search(job, turn)
        outcome, again = contention.trustworthy(outcome, self.activity.busy_since(began))
        outcome.save(self.store)
        schedule.finish(outcome, retry=False)
        self.writes += 1
        return None if again else outcome

    def _search(self, job: Job, turn: Turn) -> Outcome:
        self._process.check = partial(self._check, job)
        try:
            return self._process.call(math.inf, tuner.run_turn, turn)
        except (Failure, AutotuneError) as error:
            # A signal for the whole service may reach its child first, and is no fault of the job.
            self._stopping.wait(_POLL_SECONDS)
            self._check(job)
            return Outcome.failure(turn.problem, getattr(error, "detail", error))

    def _check(self, job: Job) -> None:
        """Notice a cancellation, from any service on this store, and keep the lease."""
        if self._stopping.is_set():
            raise _Interrupted
        if self._woken.is_set() or time.monotonic() > self._checked + _POLL_SECONDS:
            self._woken.clear()
            self._checked, present = time.monotonic(), self.queue.get(job.id)
            if not (present and self._is_ours(present)):
                raise _Interrupted
            if present.due < time.time() + _LEASE_SECONDS / 2:
                self._update(job)

    def _update(self, job: Job, **changes: Any) -> None:
        lease = time.time() + _LEASE_SECONDS
        if not self.queue.change(job.id, self._is_ours, due=lease, **changes):
            raise _Interrupted


def _result(outcome: Outcome) -> Record:
    return as_record(outcome) | {"failed": outcome.failed}


def _ending(job: Job, results: Mapping[str, Record]) -> Record:
    """Work out the changes that close a job after a pass, or put it back for another."""
    if missing := len(job.problems.keys() - results.keys()):
        attempts, note = job.attempts + 1, f"{missing} left: {_SPOILED}"
        state = JobState.QUEUED if attempts < contention.MOST_ATTEMPTS else JobState.FAILED
        due = time.time() + contention.retry_seconds(attempts)
        return {"state": state, "results": results, "note": note, "attempts": attempts, "due": due}
    causes = [result["note"] for result in results.values() if result["failed"]]
    state = JobState.FAILED if causes else JobState.DONE
    return {"state": state, "results": results, "note": causes[0] if causes else ""}
