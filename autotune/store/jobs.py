"""The service's queue. It lives in the store, so it outlasts a service and several can share it."""

import json
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from typing import Any

import msgspec
from sqlalchemy import Connection, delete, insert, select, update

from autotune.backends.device import Device
from autotune.errors import AutotuneError
from autotune.ops.problem import Record
from autotune.results import now
from autotune.store.database import Store
from autotune.store.rows import Row
from autotune.store.schema import DEVICES, JOBS
from autotune.store.statements import device_id_of, fetch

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
        problems, results: Records by `Problem.key`. A problem with a result is finished.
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
        self._all = select(JOBS).join(DEVICES).filter_by(**asdict(device))
        self._open = self._all.where(JOBS.c.state.in_(_OPEN))

    def jobs(self, *, only_open: bool = False) -> list[Job]:
        """Oldest first."""
        return self._jobs(self._store.read("jobs", self._open if only_open else self._all))

    def get(self, number: int) -> Job | None:
        found = self._store.read("jobs", self._all.where(JOBS.c.id == number))
        return next(iter(self._jobs(found)), None)

    def add(self, job: Job, most_open: int) -> tuple[Job, bool]:
        """The job and True; or an open one that asks for just the same, and False."""

        def work(connection: Connection) -> tuple[Job, bool]:
            waiting = self._jobs(fetch(connection, self._open))
            for other in waiting:
                if other.effort == job.effort and other.problems.keys() >= job.problems.keys():
                    return other, False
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
        """The job with the changes, or None if `when` no longer holds for it."""

        def work(connection: Connection) -> Job | None:
            found = self._jobs(fetch(connection, self._all.where(JOBS.c.id == number)))
            for job in filter(when, found):
                changed = replace(job, **changes)
                connection.execute(update(JOBS).filter_by(id=number).values(_columns(changed)))
                return changed
            return None

        return self._store.write(work)

    def _jobs(self, found: list[Row]) -> list[Job]:
        return self._store.reader.each("jobs", found, _job)


def _job(row: Row) -> Job:
    try:
        return msgspec.convert({**row, **{name: json.loads(row[name]) for name in _JSON}}, Job)
    except msgspec.ValidationError as error:
        raise AutotuneError(str(error)) from None


def _columns(job: Job) -> Record:
    columns = msgspec.to_builtins(job)
    del columns["id"]
    return {name: json.dumps(value) if name in _JSON else value for name, value in columns.items()}
