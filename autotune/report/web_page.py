"""Writes the report's pages from templates. Jinja escapes every value but the plots."""

import base64
import hashlib
import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from math import log2
from typing import Any

import jinja2

from autotune.backends.backend import Backend
from autotune.errors import AutotuneError
from autotune.ops.problem import Problem
from autotune.report import plots, summary, wording
from autotune.results import now
from autotune.store.codec import entry_from_record
from autotune.store.database import Store
from autotune.store.jobs import Job

_BUSY_REFRESH_SECONDS, _IDLE_REFRESH_SECONDS = 5, 30


@dataclass(frozen=True, slots=True)
class Service:
    """What only a service's pages have. With `live`, they reload by themselves."""

    url: str
    needs_token: bool
    jobs: Sequence[Job]
    live: bool = True

    @property
    def refresh_seconds(self) -> int:
        busy = any(job.open for job in self.jobs)
        return _BUSY_REFRESH_SECONDS if busy else _IDLE_REFRESH_SECONDS

    def link(self, job: Job | None = None) -> str:
        """Give the address of a job's page or of the report, which reloads only if this does."""
        query = ([f"job={job.id}"] if job else []) + ([] if self.live else ["live=false"])
        return f"?{'&'.join(query)}" if query else "./"


def render(
    store: Store,
    backend: Backend,
    workload: Mapping[Problem, int] | None = None,
    service: Service | None = None,
) -> str:
    """Write the report, as `backend`'s machine sees it."""
    devices = summary.summarise(store.entries(), store.failures(), store.verdicts(), backend)
    return _fill("report", _name(store), service, devices=devices, workload=workload)


def render_job(store: Store, service: Service) -> str:
    """Write the page of `service`'s one job, from its own record and not from today's entries."""
    (job,) = service.jobs
    entries = []
    for result in job.results.values():
        with suppress(AutotuneError):  # A problem that was not tuned has no entry.
            entries.append(entry_from_record(result))
    estimates = [summary.estimate(entries, workload) for workload in job.workloads]
    return _fill("job", _name(store), service, job=job, estimates=estimates)


def render_error(status: int, detail: str) -> str:
    return _fill("error", "", None, status=status, detail=detail)


def _name(store: Store) -> str:
    """Name the database without its folder or server, since a page gets passed around."""
    return store.path.name if store.path else "a shared database"


def _fill(template: str, source: str, service: Service | None, **values: Any) -> str:
    found = _templates().get_template(f"{template}.html")
    return found.render(source=source, service=service, now=now(), **values)


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= dict(inspect.getmembers(wording, inspect.isfunction))
    environment.filters |= {"best": summary.best_of, "longest": summary.longest}
    environment.filters |= {"ways": summary.ways, "log2": log2}
    # The page's policy lets this script run, by its digest, and no other.
    script = (files(__package__) / "templates/folds.js").read_text()
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment.globals |= {"plots": plots, "script": script, "script_digest": digest}
    return environment
