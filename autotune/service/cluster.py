"""Spreads `tune --scheduler` over a Dask cluster, where each kind of device tunes each problem.

A turn goes to a worker only when that falls idle, so that it starts from the winners found so far.
"""

import logging
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from autotune.errors import AutotuneError, warn
from autotune.locations import printable
from autotune.measure.device_lock import HolderStoppedError
from autotune.measure.session import Progress, silent
from autotune.ops.problem import Problem
from autotune.search.effort import Effort
from autotune.search.outcome import Outcome, Reason
from autotune.search.schedule import Schedule, Turn
from autotune.service import cluster_roster, cluster_worker, require_extra
from autotune.service.cluster_roster import Roster
from autotune.store.database import Store

_CONNECT_SECONDS, _CLOSE_SECONDS = 10, 2
# How long a kind of device may be without a worker: enough for a dead one to be restarted.
_ABSENT_SECONDS = 60
_POLL_SECONDS = 0.2
# Past the budget, a turn's outcome is awaited for this much of it, and these seconds.
_GRACE_SHARE, _GRACE_SECONDS = 0.1, 5.0
_MOST_LOST_WORKERS = 3


@dataclass
class _Assignment:
    """A turn, and the worker that has it. It has none while it waits to replace a lost one."""

    turn: Turn
    worker: str | None = None
    future: Any = None
    lost_workers: int = 0

    def answer(self) -> Any:
        """Get the worker's outcome or error, or None so far."""
        return cluster_roster.reply(self.future) if self.future and self.future.done() else None


@dataclass
class _DeviceWork:
    """One kind of device: what it has to do, what it has in hand, and when it last had a worker."""

    schedule: Schedule
    in_hand: dict[Problem, _Assignment] = field(default_factory=dict)
    seen: float = field(default_factory=time.monotonic)

    @property
    def unfinished(self) -> int:
        return len(self.in_hand) + len(self.schedule.waiting)


def tune(
    address: str,
    store: Store,
    calls: Mapping[Problem, int],
    effort: Effort,
    progress: Progress = silent,
) -> Iterator[Outcome]:
    """Tune on the cluster.

    Each problem's outcome for each kind of device is stored, then yielded.
    """
    require_extra("cluster", "distributed")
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
        raise AutotuneError(
            f"cannot reach the Dask scheduler at {name}: {cause or 'it does not answer'}"
        ) from None
    try:
        progress("waiting for a worker", 0.0)
        roster = Roster(client)
        kinds = {backend.device: backend for backend in _first_workers(roster, effort).values()}
        works = [
            _DeviceWork(Schedule(store, b, calls, effort, between=True)) for b in kinds.values()
        ]
        yield from _run(client, roster, store, works, effort, progress)
    except (OSError, distributed.client.ClosedClientError):
        raise AutotuneError(
            f"the Dask scheduler at {name} was lost or has stopped; every finished problem is saved"
        ) from None
    finally:
        with suppress(OSError):
            client.close(_CLOSE_SECONDS)


def _first_workers(roster: Roster, effort: Effort) -> Mapping[str, Any]:
    seconds = min(_ABSENT_SECONDS, max(effort.budget or math.inf, cluster_roster.SILENT_SECONDS))
    deadline = time.monotonic() + seconds
    while True:
        workers, late = roster.poll(), time.monotonic() > deadline
        if late or ((workers or roster.rejections) and not roster.asking):
            break
        time.sleep(_POLL_SECONDS)
    if not workers:
        raise AutotuneError(
            "; ".join(roster.rejections[:3]) or f"no worker answered in {seconds:g} s"
        )
    return workers


def _run(
    client: Any,
    roster: Roster,
    store: Store,
    works: list[_DeviceWork],
    effort: Effort,
    progress: Progress,
) -> Iterator[Outcome]:
    total = sum(work.unfinished for work in works)
    grace = _GRACE_SECONDS + _GRACE_SHARE * (effort.budget or 0)
    for work in works:
        work.schedule.start()
    while left := sum(work.unfinished for work in works):
        _retire_blocked(roster, works)
        present = roster.poll()
        roster.report_rejections()
        for work in works:
            device = work.schedule.backend.device
            workers = [address for address, backend in present.items() if backend.device == device]
            for outcome in (
                *_collect(store, work, workers, grace),
                *_assign(client, work, workers),
            ):
                where = f"on {device}" if len(works) > 1 else ""
                yield replace(outcome, detail=": ".join(filter(None, (where, outcome.detail))))
        if in_hand := [problem for work in works for problem in work.in_hand]:
            progress(f"{in_hand[-1]}: {len(in_hand)} in hand", max(0, 1 - left / total))
        time.sleep(_POLL_SECONDS)


def _retire_blocked(roster: Roster, works: list[_DeviceWork]) -> None:
    """Stop using the workers whose card a stopped process holds, and take their turns back."""
    for task in (task for work in works for task in work.in_hand.values()):
        if isinstance(answer := task.answer(), HolderStoppedError) and task.worker:
            roster.reject(task.worker, str(answer))
            task.worker, task.future = None, None


def _collect(store: Store, work: _DeviceWork, workers: list[str], grace: float) -> list[Outcome]:
    """Store what is finished, take turns back from lost workers, and give up what is too late."""
    schedule, now = work.schedule, time.monotonic()
    work.seen = now if workers else work.seen
    absent = now - work.seen > _ABSENT_SECONDS
    outcomes = []
    for problem, task in list(work.in_hand.items()):
        if isinstance(answer := task.answer(), HolderStoppedError):
            continue
        if task.worker and not isinstance(answer, Outcome) and task.worker not in workers:
            warn(f"the worker {task.worker} does not answer, so {problem} goes to another")
            task.worker, task.future, answer = None, None, None
            task.lost_workers += 1
        if isinstance(answer, Outcome):
            outcome = answer
        elif answer is not None:
            outcome = Outcome.failure(problem, f"{type(answer).__name__}: {answer}")
        elif task.lost_workers == _MOST_LOST_WORKERS:
            outcome = Outcome.failure(problem, f"{task.lost_workers} workers were lost over it")
        elif schedule.left < -grace:
            outcome = Outcome(problem, Reason.HURRIED, "its worker did not answer in time")
        elif absent:
            outcome = Outcome.failure(problem, "its kind of device has no worker left")
        else:
            continue
        del work.in_hand[problem]
        outcome.save(store)
        if schedule.finish(outcome):
            outcomes.append(replace(outcome, between=task.turn.between))
    for problem in list(schedule.waiting) if absent or schedule.left <= 0 else ():
        if isinstance(turn := schedule.take(problem), Turn):
            failure = Outcome.failure(problem, "its kind of device has no worker left")
            turn = replace(failure, between=turn.between)
        outcomes.append(turn)
    return outcomes


def _assign(client: Any, work: _DeviceWork, workers: list[str]) -> Iterator[Outcome]:
    """Give each idle worker a turn."""
    busy = {task.worker for task in work.in_hand.values()}
    for worker in (address for address in workers if address not in busy):
        if task := next((task for task in work.in_hand.values() if not task.worker), None):
            left = work.schedule.left
            task.turn = replace(task.turn, left=left, share=min(task.turn.share, left))
        elif problem := work.schedule.ready(work.in_hand):
            if isinstance(turn := work.schedule.take(problem, len(workers)), Outcome):
                yield turn
                continue
            task = work.in_hand[problem] = _Assignment(turn)
        else:
            return
        task.worker = worker
        task.future = client.submit(
            cluster_worker.run_turn, task.turn, workers=[worker], pure=False
        )
