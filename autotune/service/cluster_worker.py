"""The part of `tune --scheduler` that runs on each Dask worker."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from distributed import Status, Worker, WorkerPlugin

from autotune import backends
from autotune.backends.device import Device
from autotune.measure import harness
from autotune.measure.session import Session
from autotune.service import tasks

# After this long without a task, the child processes end and give the GPU's memory back.
_IDLE_SECONDS = 20.0
# On Linux those children die with the thread that started them, so one thread starts them all.
_thread = ThreadPoolExecutor(1, "mlx-autotune")
_idle: threading.Timer | None = None


def resource(device: Device) -> str:
    """The Dask resource that a worker has one of, and a task needs: its kind of device."""
    return f"mlx-autotune: {device}"


class Advertiser(WorkerPlugin):
    """Gives every worker its resource, those that join or restart later included."""

    name = "mlx-autotune"
    idempotent = True

    async def setup(self, worker: Worker) -> None:
        await worker.set_resources(**{resource(backends.current().device): 1})
        # The scheduler looks again at tasks that had no worker only when a worker's status changes.
        if worker.status == Status.running:
            worker.status = Status.paused
            worker.status = Status.running


def perform(task: tasks.Task) -> tasks.Findings:
    global _idle
    if _idle:
        _idle.cancel()
    try:
        return _thread.submit(lambda: tasks.perform(_lab(), task)).result()
    finally:
        _idle = threading.Timer(_IDLE_SECONDS, _thread.submit, [_lab().__exit__])
        _idle.daemon = True
        _idle.start()


@cache
def _lab() -> Session:
    return Session(harness.for_backend())
