"""Patches, records and reports inside a program under `mlx-autotune run`, once it imports MLX."""

import json
import os
import shlex
import sys
import threading
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path

from autotune import stock
from autotune.dispatch import dispatcher, table
from autotune.errors import AutotuneError
from autotune.patching import hooks, process_end, summary
from autotune.patching.recording import Recorder

_VARIABLE = "MLX_AUTOTUNE_RUN"
_STARTUP = Path(__file__).resolve().parent / "startup"
_SAVE_SECONDS = 2.0


@dataclass(frozen=True, slots=True)
class Settings:
    """What `run` asks of the program.

    Attributes:
        recordings: Files to which the program keeps adding its calls.
        follow: Read the database again whenever it changes.
        tune: `run` tunes the recorded problems once the program has ended.
    """

    recordings: tuple[str, ...] = ()
    fuse: bool = False
    follow: bool = False
    tune: bool = False


def environment(settings: Settings) -> dict[str, str]:
    """Give this process's variables, with those that make any Python call `attach`."""
    path = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, _VARIABLE: json.dumps(asdict(settings))}


def attach() -> None:
    """Patch and count from now on. Later calls find the models that were imported since."""
    if stock.TOO_OLD:
        raise AutotuneError(stock.TOO_OLD)
    _begin()
    hooks.refresh()


@cache
def _begin() -> None:
    settings = Settings(**json.loads(os.environ.get(_VARIABLE, "{}")))
    dispatcher.fusing = settings.fuse
    hooks.add_counters(1, recording=bool(settings.recordings))
    watch = _Watch(settings)
    watch.start(forked=False)
    os.register_at_fork(after_in_child=partial(watch.start, forked=True))


class _Watch:
    """Saves this process's calls as it goes, and reports on them at its end."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def start(self, forked: bool) -> None:
        self._forked, self._read, self._steps = forked, dispatcher.meter(), dispatcher.steps.copy()
        self._recorders = [Recorder(Path(file)) for file in self._settings.recordings]
        self._ending = threading.Event()
        process_end.call_at_end(self.finish)
        if self._recorders or self._settings.follow:
            threading.Thread(target=self._keep_up, args=[_database_version()], daemon=True).start()

    def _keep_up(self, version: object) -> None:
        """Save every few seconds, in case the process is killed, and notice a changed database."""
        while not self._ending.wait(_SAVE_SECONDS):
            for recorder in self._recorders:
                with suppress(AutotuneError, OSError):
                    if recorder.file.is_file():
                        recorder.save()
            if self._settings.follow and version != (version := _database_version()):
                dispatcher.reload()

    def finish(self) -> None:
        self._ending.set()
        for recorder in self._recorders:
            try:
                recorder.save()
            except (AutotuneError, OSError) as error:
                _tell([f"the recording was not saved: {error}"])
        counts, steps = self._read(), dispatcher.steps - self._steps
        if counts or steps or not (self._forked or _uses_workers()):
            _tell(summary.lines(counts, steps, dispatcher.verdicts, _advice(self._settings)))


def _advice(settings: Settings) -> str:
    """Say how the untuned problems get tuned from here."""
    if settings.tune:
        return "The untuned problems are tuned next."
    if settings.follow:
        return "The untuned problems were sent to the service."
    if settings.recordings:
        return f"Next: `mlx-autotune tune --workload {shlex.quote(settings.recordings[0])}`."
    return summary.RUN_AND_TUNE


def _uses_workers() -> bool:
    """Tell whether this is one of several processes, of which those with no calls keep quiet."""
    started = any(name.startswith("multiprocessing.popen_") for name in sys.modules.copy())
    return started or "multiprocessing.spawn" in sys.modules


def _database_version() -> object:
    try:
        status = table.local_file().stat()
    except (OSError, RuntimeError):
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


def _tell(lines: list[str]) -> None:
    """Write past `sys.stderr`, whose failure at exit would change the program's status."""
    with suppress(OSError, ValueError, AttributeError):
        if process_end.is_orderly():
            sys.stdout.flush()
    with suppress(OSError):
        if sys.__stderr__ is not None:
            os.write(2, ("mlx-autotune: " + "\n".join(lines) + "\n").encode(errors="replace"))
