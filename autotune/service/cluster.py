"""`tune --scheduler`: each kind of device in a Dask cluster tunes each problem once.

Dask places the tasks, and runs one again when its worker dies. They are handed over only as
workers fall idle, so that each starts from the winners found so far.
"""

import logging
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from autotune import backends
from autotune.backends.backend import Backend
from autotune.errors import AutotuneError
from autotune.measure.session import Progress, silent
from autotune.ops.problem import Problem
from autotune.search.confirming import Outcome
from autotune.search.schedule import Effort, Schedule
from autotune.service import extras, tasks
from autotune.service.tasks import Findings
from autotune.store.database import Store
from autotune.store.location import printable

_CONNECT_SECONDS = 10
# How long a kind of device may be without a worker: enough for a dead one to be restarted.
_ABSENT_SECONDS = 60
_POLL_SECONDS = 0.2


@dataclass
class _Kind:
    """One kind of device: what it has to do, what it has in hand, and when it was last seen."""

    agenda: Schedule
    resource: str
    futures: dict[Problem, Any] = field(default_factory=dict)
    seen: float = field(default_factory=time.monotonic)

    @property
    def unfinished(self) -> list[Problem]:
        return [*self.futures, *self.agenda.waiting]


def tune(
    address: str,
    store: Store,
    calls: Mapping[Problem, int],
    effort: Effort,
    progress: Progress = silent,
) -> Iterator[Outcome]:
    """An outcome for each problem and kind of device. Each is in the store before it is given."""
    extras.require("cluster")
    import distributed

    # Dask would log, with a traceback, each fault that is reported here in a line.
    logging.getLogger("distributed.client").setLevel(logging.CRITICAL + 1)
    name = printable(address)
    if not address.strip():
        raise AutotuneError("a scheduler's address is tcp://HOST:PORT")
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        cause = str(error.__cause__ or error).rpartition(": ")[2].replace(address, name)
        raise AutotuneError(f"cannot reach the Dask scheduler at {name}: {cause}") from None
    with client:
        try:
            progress("waiting for a worker", 0.0)
            yield from _run(client, store, _kinds(client, store, calls, effort), progress)
        except (OSError, distributed.client.ClosedClientError):
            raise AutotuneError(
                f"the Dask scheduler at {name} was lost; every finished problem is saved"
            ) from None


def _kinds(client: Any, store: Store, calls: Mapping[Problem, int], effort: Effort) -> list[_Kind]:
    from autotune.service import cluster_worker

    try:
        client.wait_for_workers(1, timeout=_ABSENT_SECONDS)
    except TimeoutError:
        raise AutotuneError(f"no worker joined the cluster in {_ABSENT_SECONDS} s") from None
    found = client.run(backends.current, on_error="return")
    for worker, answer in found.items():
        if not isinstance(answer, Backend):
            raise AutotuneError(
                f"the worker {worker} cannot tune ({answer}); install mlx-autotune there"
            )
    client.register_plugin(cluster_worker.Advertiser())
    return [
        _Kind(Schedule(store, backend, calls, effort), cluster_worker.resource(device))
        for device, backend in {backend.device: backend for backend in found.values()}.items()
    ]


def _run(client: Any, store: Store, kinds: list[_Kind], progress: Progress) -> Iterator[Outcome]:
    total = sum(len(kind.unfinished) for kind in kinds)
    while left := sum(len(kind.unfinished) for kind in kinds):
        workers = _workers(client)
        for kind in kinds:
            device = kind.agenda.backend.device
            for outcome in _advance(client, store, kind, workers[kind.resource]):
                where = f"on {device}" if len(kinds) > 1 else ""
                yield replace(outcome, note=": ".join(filter(None, (where, outcome.note))))
        if in_hand := [problem for kind in kinds for problem in kind.futures]:
            progress(f"{in_hand[-1]}: {len(in_hand)} in hand", 1 - left / total)
        time.sleep(_POLL_SECONDS)


def _workers(client: Any) -> Counter[str]:
    """How many workers have each resource."""
    if client.status != "running":
        raise ConnectionError
    workers = client.sync(client.scheduler.identity, n_workers=-1)["workers"].values()
    return Counter(name for worker in workers for name in worker["resources"])


def _advance(client: Any, store: Store, kind: _Kind, workers: int) -> Iterator[Outcome]:
    """Collect what one kind has finished, and give each of its idle workers a problem."""
    from autotune.service import cluster_worker

    for problem in [problem for problem, future in kind.futures.items() if future.done()]:
        findings = _findings(problem, kind.futures.pop(problem))
        findings.save(store)
        yield findings.outcome
    if workers:
        kind.seen = time.monotonic()
    elif time.monotonic() - kind.seen > _ABSENT_SECONDS:
        for problem in kind.unfinished:
            yield Findings.failure(problem, "its kind of device has no worker left").outcome
        kind.futures.clear()
        kind.agenda.waiting.clear()
    while len(kind.futures) < workers and (ready := kind.agenda.ready(kind.futures)):
        task = tasks.take(kind.agenda, ready, workers)
        if isinstance(task, Outcome):
            yield task
        else:
            kind.futures[ready] = client.submit(
                cluster_worker.perform, task, resources={kind.resource: 1}, pure=False
            )


def _findings(problem: Problem, future: Any) -> Findings:
    if future.cancelled():
        raise ConnectionError
    # Such as Dask's KilledWorker, for a task that has cost several workers their lives.
    if error := future.exception():
        return Findings.failure(problem, f"{type(error).__name__}: {error}")
    findings: Findings = future.result()
    return findings
