"""Tracks which of a Dask cluster's workers answer, and may tune."""

import time
from dataclasses import dataclass, field
from typing import Any

from autotune import backends
from autotune.backends.backend import Backend
from autotune.errors import warn
from autotune.service import cluster_worker

# Workers send a heartbeat every few seconds at most, and a scheduler answers at once.
SILENT_SECONDS = 15.0


@dataclass
class _Worker:
    name: str
    identity: Any
    backend: Backend | None = None
    heartbeat: float = 0.0
    heard: float = field(default_factory=time.monotonic)


class Roster:
    """Asks each worker what it has installed, those that join or restart later included."""

    def __init__(self, client: Any) -> None:
        self._client, self._identify = client, cluster_worker.identifier()
        self._release, here = self._identify(None), backends.current()
        self._software = {here.device: here.environment}
        self._workers: dict[str, _Worker] = {}
        self.rejections: list[str] = []
        self.asking = False

    def poll(self) -> dict[str, Backend]:
        """Find the workers that may tune now, by address."""
        client, now = self._client, time.monotonic()
        if client.status != "running":
            raise ConnectionError
        answer = client.sync(
            client.scheduler.identity, n_workers=-1, callback_timeout=SILENT_SECONDS
        )
        heard = {}
        for address, state in answer["workers"].items():
            if address not in self._workers:
                name = address if state["name"] == address else f"{state['name']} at {address}"
                asked = client.submit(self._identify, self._release, workers=[address], pure=False)
                self._workers[address] = _Worker(name, asked)
            worker = self._workers[address]
            if state["last_seen"] != worker.heartbeat:
                worker.heartbeat, worker.heard = state["last_seen"], now
            if now - worker.heard < SILENT_SECONDS:
                heard[address] = worker
                if worker.identity and worker.identity.done():
                    self._judge(address)
        self.asking = any(worker.identity for worker in heard.values())
        return {address: worker.backend for address, worker in heard.items() if worker.backend}

    def reject(self, address: str, cause: str) -> None:
        """Give this worker no more turns."""
        worker = self._workers[address]
        worker.backend = None
        self.rejections.append(f"the worker {worker.name} is not used: {cause}")

    def _judge(self, address: str) -> None:
        """Accept a worker, unless other source or software would make its winners stale."""
        worker = self._workers[address]
        answer, worker.identity = reply(worker.identity), None
        if isinstance(answer, Backend):
            wanted = self._software.setdefault(answer.device, answer.environment)
            if not (change := answer.environment.change_since(wanted)):
                worker.backend = answer
                return
            cause = f"its software differs from that of its kind of device ({change})"
        elif isinstance(answer, str):
            cause = f"it has mlx-autotune {answer}, and this is {self._release}"
        else:
            cause = f"it cannot tune ({answer!r}); install this mlx-autotune there"
        self.reject(address, cause)

    def report_rejections(self) -> None:
        while self.rejections:
            warn(self.rejections.pop(0))


def reply(future: Any) -> Any:
    """Get a finished future's value, or what was raised in its place."""
    try:
        return future.result(SILENT_SECONDS)
    except Exception as error:  # A worker may raise anything.
        return error
