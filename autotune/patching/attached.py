"""What happens inside a program under `mlx-autotune run`, from its import of MLX to its exit."""

import atexit
import fcntl
import json
import os
import sys
import threading
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from autotune.dispatch import dispatcher, table
from autotune.errors import AutotuneError
from autotune.ops.problem import Problem
from autotune.patching import hooks, recording, summary
from autotune.store.recording import write_recording
from autotune.store.records import problem_from_dict

_VARIABLE = "MLX_AUTOTUNE_RUN"
_STARTUP = Path(__file__).resolve().parent / "startup"
_SAVE_SECONDS = 2.0


@dataclass(frozen=True, slots=True)
class Settings:
    """What `run` asks of the program.

    Attributes:
        recordings: Files to which the program keeps adding its calls.
        follow: Read the database again whenever it changes.
    """

    recordings: tuple[str, ...] = ()
    fuse: bool = False
    follow: bool = False


def environment(settings: Settings) -> dict[str, str]:
    """This process's variables, with those that make any Python call `attach`."""
    path = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, _VARIABLE: json.dumps(asdict(settings))}


_attached = False


def attach() -> None:
    """Patch and count from now on. Later calls find the blocks that were imported since."""
    global _attached
    if not _attached:
        _attached = True
        settings = Settings(**json.loads(os.environ.get(_VARIABLE, "{}")))
        dispatcher.fusing = settings.fuse
        hooks.patcher.add_counters(1, recording=bool(settings.recordings))
        _begin(settings)
    hooks.refresh()


def _begin(settings: Settings) -> None:
    read, process, ending = recording.meter(), os.getpid(), threading.Event()
    saved: dict[str, Counter[Problem]] = {file: Counter() for file in settings.recordings}

    def save(last: bool) -> None:
        calls = recording.problems(read())
        for file, earlier in saved.items():
            try:
                if calls != earlier and (last or Path(file).is_file()):
                    _add(Path(file), calls, earlier)
                    saved[file] = calls
            except (AutotuneError, OSError) as error:
                if last:
                    _tell([f"the recording was not saved: {error}"])

    # A program that a signal ends runs no exit handler, and a handler of ours would delay that end.
    def keep_up(version: object) -> None:
        while not ending.wait(_SAVE_SECONDS):
            save(last=False)
            if settings.follow and version != (version := _database_version()):
                dispatcher.reload()

    keeper = threading.Thread(target=keep_up, args=(_database_version(),), daemon=True)
    if saved or settings.follow:
        keeper.start()

    @atexit.register
    def finish() -> None:
        if os.getpid() == process:
            ending.set()
            if keeper.is_alive():
                keeper.join(_SAVE_SECONDS)
            save(last=True)
            _tell(summary.lines(read(), settings.fuse))


def _add(file: Path, calls: Counter[Problem], earlier: Counter[Problem]) -> None:
    """Replace our earlier share of a recording, to which the command's other processes add too."""
    with ExitStack() as stack:
        present: Counter[Problem] = Counter()
        if file.is_file():
            # The file is replaced at each writing, so the lock is on its folder.
            folder = os.open(file.resolve().parent, os.O_RDONLY)
            stack.callback(os.close, folder)
            with suppress(OSError):
                fcntl.flock(folder, fcntl.LOCK_EX)
            with suppress(ValueError, LookupError, TypeError):
                for entry in json.loads(file.read_bytes())["problems"]:
                    present[problem_from_dict(entry)] += entry["calls"]
        write_recording(file, present - earlier + calls)


def _database_version() -> object:
    try:
        status = table.local_file().stat()
    except (OSError, RuntimeError):
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


def _tell(lines: list[str]) -> None:
    """Write past `sys.stderr`, whose failure at exit would change the program's status."""
    with suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()
    with suppress(OSError):
        if sys.__stderr__ is not None:
            os.write(2, ("mlx-autotune: " + "\n".join(lines) + "\n").encode(errors="replace"))
