"""Reports a `run --service` program's untuned shapes, and fetches winners, from beside it."""

import logging
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from logging.handlers import RotatingFileHandler
from pathlib import Path

from autotune import backends, locations
from autotune.dispatch.table import local_file
from autotune.errors import AutotuneError
from autotune.families import staleness
from autotune.ops.problem import Problem
from autotune.results import Entry
from autotune.service import protocol
from autotune.service.client import Client, ServiceError
from autotune.store.documents import read_recording, write_recording
from autotune.store.exchange import Export
from autotune.store.merging import supersedes
from autotune.store.snapshot import read_entries

_PERIOD_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 15.0
_LAST_REPORT_SECONDS = 20.0
_LOG_BYTES = 2**20
# Sending the same problems again would get the same answer.
_FINAL = (HTTPStatus.CONFLICT, HTTPStatus.UNPROCESSABLE_ENTITY)

_log = logging.getLogger(__name__)


def start(url: str) -> Path:
    """Follow this process, even across an exec. Returns the file for its recording."""
    checked = Client(url).url
    recording = Path(tempfile.mkdtemp(prefix="mlx-autotune-"), "recording.json")
    write_recording(recording, {})
    code = f"from {__name__} import main; main()"
    command = [sys.executable, "-P", "-c", code, checked, str(os.getpid()), str(recording)]
    # The shell exits at once, so the program has no child that it did not start and may wait for.
    subprocess.run(
        ["/bin/sh", "-c", '"$@" &', "sh", *command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        check=True,
    )
    return recording


class Follower:
    """Syncs one program with a service, and remembers what was sent and received."""

    def __init__(self, client: Client, recording: Path) -> None:
        self._client, self._recording = client, recording
        self._backend, self._file = backends.current(), local_file()
        self._calls: dict[Problem, int] = {}
        self._sent: set[str] = set()
        self._seen: set[Entry] = set()
        self._tag = ""

    def read(self) -> bool:
        """Read the program's calls again, and say whether they have changed."""
        earlier, self._calls = self._calls, read_recording(self._recording)
        return self._calls != earlier

    def watch(self) -> None:
        """Tell the service that the device is busy, if the program's counts have risen."""
        if self.read():
            self._client.report_activity()

    def submit(self) -> None:
        """Send each problem that has no result here, once."""
        unsent = {p: count for p, count in self._calls.items() if p.key not in self._sent}
        if not unsent:
            return
        tuned = self._local()
        wanted = [p for p in unsent if not self._trusted(tuned, p) and self._fits(p)]
        for start in range(0, len(wanted), protocol.MOST_PROBLEMS):
            batch = {p: unsent[p] for p in wanted[start : start + protocol.MOST_PROBLEMS]}
            try:
                self._client.submit(self._backend.device, batch)
                _log.info("submitted %d problems to %s", len(batch), self._client.url)
            except ServiceError as error:
                if error.status not in _FINAL:
                    raise
                _log.warning("%s", error)
        self._sent.update(problem.key for problem in unsent)

    def fetch(self) -> None:
        """Adopt the winners that would change something here. None is verified twice."""
        export, tag = self._client.winners(self._backend.device, self._tag)
        if export is None:
            return
        local = self._local()
        news = [
            winner
            for winner in export.winners
            if winner not in self._seen
            and winner.device == self._backend.device
            and not staleness.why_stale(winner, self._backend)
            and supersedes(winner, self._trusted(local, winner.problem))
        ]
        if news:
            # Imported here, so that `start` does not delay the program.
            from autotune.search.importing import adopt_into

            adoption = adopt_into(self._file, Export(tuple(news)))
            _log.info("%s", "; ".join([str(adoption), *adoption.refused]))
        self._seen.update(news)
        self._tag = tag

    def _local(self) -> dict[str, Entry]:
        return {w.problem.key: w for w in read_entries(self._file, self._backend.device)}

    def _trusted(self, local: dict[str, Entry], problem: Problem) -> Entry | None:
        return staleness.trusted(local.get(problem.key), self._backend)

    def _fits(self, problem: Problem) -> bool:
        try:
            protocol.check_shape(problem, self._backend)
        except AutotuneError as error:
            _log.warning("%s", error)
            return False
        return True


def main() -> None:
    url, pid, recording = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
    ended = threading.Event()
    threading.Thread(target=_outlive, args=(pid, recording, ended), daemon=True).start()
    _open_log()
    follower = Follower(Client(url), recording)
    # Verifying a winner may wait long for the device, and a full queue makes submitting rare.
    for step in (follower.watch, follower.fetch):
        threading.Thread(target=_repeat, args=(step, ended), daemon=True).start()
    _repeat(follower.submit, ended)
    follower.read()
    _attempt(follower.submit)
    _leave(recording)


def _repeat(step: Callable[[], None], ended: threading.Event) -> None:
    pause = _PERIOD_SECONDS
    while not ended.is_set():
        pause = _PERIOD_SECONDS if _attempt(step) else min(2 * pause, _LONGEST_PAUSE_SECONDS)
        ended.wait(pause)


def _attempt(step: Callable[[], None]) -> bool:
    try:
        step()
    except AutotuneError as error:
        _log.warning("%s", error)
        return False
    except Exception:  # Nobody would see it anywhere else.
        _log.exception("%s failed", step.__name__)
        return False
    return True


def _outlive(pid: int, recording: Path, ended: threading.Event) -> None:
    """End this process soon after the program, however slowly the service answers."""
    while protocol.is_running(pid):
        time.sleep(0.2)
    ended.set()
    time.sleep(_LAST_REPORT_SECONDS)
    _leave(recording)


def _leave(recording: Path) -> None:
    shutil.rmtree(recording.parent, ignore_errors=True)
    os._exit(0)


def _open_log() -> None:
    with suppress(OSError):
        locations.cache().mkdir(parents=True, exist_ok=True)
        handler = RotatingFileHandler(locations.cache() / "follower.log", "a", _LOG_BYTES, 1)
        handler.setFormatter(logging.Formatter("%(asctime)s [%(process)d] %(message)s"))
        _log.addHandler(handler)
        _log.setLevel(logging.INFO)
