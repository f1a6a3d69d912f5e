"""Keeps the service's queue in the store, where it outlasts a service and can be shared."""

import json
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any

import msgspec
from sqlalchemy import Connection, delete, insert, select, update

from autotune.backends.device import Device
from autotune.errors import AutotuneError
from autotune.ops import registry
from autotune.ops.problem import Problem, Record
from autotune.results import now
from autotune.store import codec
from autotune.store.database import Store
from autotune.store.rows import Row
from autotune.store.schema import DEVICES, JOBS
from autotune.store.statements import device_id_of, fetch

KEPT_WHEN_CLOSED = 200
_MOST_WORKLOADS = 16
_JSON = ("effort", "problems", "results")


class QueueFull(AutotuneError):
    """No job can be added until another closes."""


class JobState(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"


_OPEN = (JobState.QUEUED.value, JobState.RUNNING.value)


@dataclass(frozen=True, slots=True)
class Job:
    """A workload for one kind of device.

    Attributes:
        problems, results: Records by `Problem.key`. A problem with a result is finished. Beside
            its `calls`, it has `merged_calls` if other workloads were merged into the job.
        runner: The process that runs it, or last did.
        attempts: How often it was put back because timings were spoiled.
        due: In seconds since 1970, when a queued job may start, or a running one's lease ends.
    """

    effort: Record
    problems: Mapping[str, Record]
    results: Mapping[str, Record] = field(default_factory=dict)
    state: JobState = JobState.QUEUED
    note: str = ""
    runner: str = ""
    attempts: int = 0
    due: float = field(default_factory=time.time)
    created: str = field(default_factory=now)
    id: int = 0

    @property
    def open(self) -> bool:
        return self.state in _OPEN

    @property
    def rows(self) -> list[tuple[Problem, Record | None]]:
        """Each problem with its result, but for any that this release cannot read."""
        found = []
        for key, record in self.problems.items():
            with suppress(AutotuneError):
                if (problem := registry.from_record(record)).key == key:
                    found.append((problem, self.results.get(key)))
        return found

    @property
    def workloads(self) -> list[dict[Problem, int]]:
        """What was submitted, first and merged. A fused problem's parts have no calls."""
        counts = {problem: _calls(self.problems[problem.key]) for problem, _ in self.rows}
        return [
            {problem: calls for problem, calls in zip(counts, column, strict=True) if calls}
            for column in zip(*counts.values(), strict=True)
        ]

    @property
    def tuned(self) -> int:
        """How many problems have an entry, be it "stock is best"."""
        return sum(result.get("kernel") is not None for result in self.results.values())

    @property
    def explanation(self) -> str:
        """Its note, or else why finished problems were not tuned."""
        untuned = Counter(r["note"] for r in self.results.values() if r.get("kernel") is None)
        causes = (f"{count} not tuned: {cause}" for cause, count in untuned.most_common(3))
        return self.note or "; ".join(causes)

    @property
    def retry_at(self) -> str | None:
        retrying = self.state is JobState.QUEUED and self.attempts
        return datetime.fromtimestamp(self.due, UTC).isoformat("T", "seconds") if retrying else None

    def merged_with(self, other: "Job") -> "Job | None":
        """Add `other`'s calls to this job, or return None unless it does all that `other` asks."""
        if self.effort != other.effort or not self.problems.keys() >= other.problems.keys():
            return None
        ours = {key: _calls(record) for key, record in self.problems.items()}
        theirs = {key: other.problems.get(key, {}).get("calls", 0) for key in ours}
        known = list(zip(*ours.values(), strict=True))
        if tuple(theirs.values()) in known:
            return self
        if len(known) >= _MOST_WORKLOADS:
            return None
        problems = {
            key: record | {"merged_calls": [*ours[key][1:], theirs[key]]}
            for key, record in self.problems.items()
        }
        return replace(self, problems=problems)


def _calls(record: Record) -> list[int]:
    return [record.get("calls", 0), *record.get("merged_calls", ())]


class Queue:
    """Holds one kind of device's jobs. Each method is one transaction."""

    def __init__(self, store: Store, device: Device) -> None:
        self._store, self._device = store, device
        self._all = select(JOBS).join(DEVICES).filter_by(**asdict(device))
        self._open = self._all.where(JOBS.c.state.in_(_OPEN))

    def jobs(self, *, only_open: bool = False) -> list[Job]:
        """List the jobs, oldest first."""
        return self._jobs(self._store.read("jobs", self._open if only_open else self._all))

    def get(self, number: int) -> Job | None:
        found = self._store.read("jobs", self._all.where(JOBS.c.id == number))
        return next(iter(self._jobs(found)), None)

    def add(self, job: Job, most_open: int) -> tuple[Job, bool]:
        """Queue the job, or merge it into an open one. Returns the job, and whether it is new."""

        def work(connection: Connection) -> tuple[Job, bool]:
            waiting = self._jobs(fetch(connection, self._open))
            for other in waiting:
                if merged := other.merged_with(job):
                    return _update(connection, merged), False
            if len(waiting) >= most_open:
                raise QueueFull(f"the queue is full, at its limit of {most_open} jobs")
            device_id = device_id_of(connection, self._device)
            added = insert(JOBS).values(**_columns(job), device_id=device_id).returning(JOBS.c.id)
            number = connection.scalars(added).one()
            closed = (JOBS.c.device_id == device_id, JOBS.c.state.not_in(_OPEN))
            kept = select(JOBS.c.id).where(*closed).order_by(JOBS.c.id.desc())
            old = JOBS.c.id.not_in(kept.limit(KEPT_WHEN_CLOSED))
            connection.execute(delete(JOBS).where(*closed, old))
            return replace(job, id=number), True

        return self._store.write(work)

    def change(self, number: int, when: Callable[[Job], bool], **changes: Any) -> Job | None:
        """Change a job and return it, or None if `when` no longer holds for it."""

        def work(connection: Connection) -> Job | None:
            found = self._jobs(fetch(connection, self._all.where(JOBS.c.id == number)))
            for job in filter(when, found):
                return _update(connection, replace(job, **changes))
            return None

        return self._store.write(work)

    def _jobs(self, found: list[Row]) -> list[Job]:
        return self._store.reader.each("jobs", found, _job)


def _update(connection: Connection, job: Job) -> Job:
    connection.execute(update(JOBS).filter_by(id=job.id).values(_columns(job)))
    return job


def _job(row: Row) -> Job:
    try:
        job = msgspec.convert({**row, **{name: json.loads(row[name]) for name in _JSON}}, Job)
    except msgspec.ValidationError as error:
        raise AutotuneError(str(error)) from None
    codec.moment(job.created)
    return job


def _columns(job: Job) -> Record:
    columns = msgspec.to_builtins(job)
    del columns["id"]
    return {name: json.dumps(value) if name in _JSON else value for name, value in columns.items()}
