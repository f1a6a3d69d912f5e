"""The service's queue. It lives in the store, so it outlasts a service and several can share it."""

import json
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from typing import Any

from sqlalchemy import Connection, delete, insert, select, update

from autotune.backends.device import Device
from autotune.errors import AutotuneError
from autotune.results import now
from autotune.store.database import Query, Store, device_id_of, fetch
from autotune.store.models import DeviceRow, JobRow
from autotune.store.records import Record

KEPT_WHEN_CLOSED = 200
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
        problems, results: Records by `rows.problem_key`. A problem with a result is finished.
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


class Queue:
    """One kind of device's jobs. Each method is one transaction."""

    def __init__(self, store: Store, device: Device) -> None:
        self._store, self._device = store, device
        self._all = select(JobRow).join(DeviceRow).filter_by(**asdict(device)).order_by(JobRow.id)
        self._open = self._all.where(JobRow.state.in_(_OPEN))

    def jobs(self, *, only_open: bool = False) -> list[Job]:
        """Oldest first."""
        return self._read(self._open if only_open else self._all)

    def get(self, number: int) -> Job | None:
        return next(iter(self._read(self._all.where(JobRow.id == number))), None)

    def add(self, job: Job, most_open: int) -> tuple[Job, bool]:
        """The job and True; or an open one that already has all its problems, and False."""
        with self._store.writing() as connection:
            waiting = _jobs(connection, self._open)
            for other in waiting:
                if other.effort == job.effort and other.problems.keys() >= job.problems.keys():
                    return other, False
            if len(waiting) >= most_open:
                raise QueueFull(f"the queue is full, at its limit of {most_open} jobs")
            device_id = device_id_of(connection, self._device)
            added = insert(JobRow).values(**_columns(job), device_id=device_id).returning(JobRow.id)
            job = replace(job, id=connection.scalars(added).one())
            closed = (JobRow.device_id == device_id, JobRow.state.not_in(_OPEN))
            kept = select(JobRow.id).where(*closed).order_by(JobRow.id.desc())
            old = JobRow.id.not_in(kept.limit(KEPT_WHEN_CLOSED))
            connection.execute(delete(JobRow).where(*closed, old))
        return job, True

    def change(self, number: int, when: Callable[[Job], bool], **changes: Any) -> Job | None:
        """The job with the changes, or None if `when` no longer holds for it."""
        with self._store.writing() as connection:
            for job in filter(when, _jobs(connection, self._all.where(JobRow.id == number))):
                changed = replace(job, **changes)
                connection.execute(update(JobRow).filter_by(id=number).values(_columns(changed)))
                return changed
        return None

    def _read(self, query: Query) -> list[Job]:
        with self._store.reading(query) as found:
            return list(map(_job, found))


def _jobs(connection: Connection, query: Query) -> list[Job]:
    return list(map(_job, fetch(connection, query)))


def _job(row: Record) -> Job:
    decoded: Record = {name: json.loads(row[name]) for name in _JSON}
    decoded["state"] = JobState(row["state"])
    return Job(**{name: value for name, value in (row | decoded).items() if name != "device_id"})


def _columns(job: Job) -> Record:
    plain = {name: getattr(job, name) for name in ("note", "runner", "attempts", "due", "created")}
    encoded = {name: json.dumps(getattr(job, name)) for name in _JSON}
    return plain | encoded | {"state": job.state.value}
