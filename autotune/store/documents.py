"""Writes users' files whole or not at all, and lays out our JSON files and the recording."""

import json
import os
import reprlib
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from autotune.errors import AutotuneError
from autotune.ops import registry
from autotune.ops.problem import Problem

RECORDING_FORMAT, RECORDING_VERSION = "mlx-autotune-workload", 2
_SQLITE_HEADER = b"SQLite format 3\0"
_encode = json.JSONEncoder(allow_nan=False).encode


def dumps(head: Mapping[str, Any], **lists: Iterable[Mapping[str, Any]]) -> str:
    """Write a JSON object with the fields of `head`, and with lists of one entry a line."""
    fields = [f"  {_encode(name)}: {_encode(value)}" for name, value in head.items()]
    for name, entries in lists.items():
        lines = ",".join(f"\n    {_encode(entry)}" for entry in entries)
        fields.append(f"  {_encode(name)}: [{lines}\n  ]")
    return "{\n" + ",\n".join(fields) + "\n}\n"


def check_version(version: object, newest: int) -> None:
    if type(version) is not int or version < 1:
        raise AutotuneError(f"version must be a whole number from 1, not {reprlib.repr(version)}")
    if version > newest:
        raise AutotuneError(
            f"its version {reprlib.repr(version)} is newer than {newest}; upgrade mlx-autotune"
        )


def write_recording(path: str | Path, calls: Mapping[Problem, int]) -> None:
    """Write a workload's problems and call counts, most called first."""
    ordered = sorted(calls.items(), key=lambda item: (-item[1], str(item[0])))
    entries = (problem.to_workload_row(count) for problem, count in ordered)
    head = {"format": RECORDING_FORMAT, "version": RECORDING_VERSION}
    write_text(path, dumps(head, problems=entries))


def read_recording(file: Path) -> Counter[Problem]:
    """Give the calls that a recording holds so far, or none if it cannot be read."""
    present: Counter[Problem] = Counter()
    if file.is_file():
        with suppress(OSError, ValueError, LookupError, TypeError):
            for entry in json.loads(file.read_bytes())["problems"]:
                with suppress(registry.UnknownOperation):
                    present[registry.from_record(entry)] += entry["calls"]
    return present


def write_text(path: str | Path, text: str) -> None:
    """Replace the file with `text`, in UTF-8. Folders are made."""
    data = text.encode()
    try:
        named = Path(path).expanduser()
        if named.exists() and not named.is_file():
            # A pipe or a terminal, such as /dev/stdout, cannot be replaced.
            named.write_bytes(data)
        else:
            _replace(named.resolve(), data)
    except (OSError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise AutotuneError(f"cannot write {path}: {cause}") from None


def _replace(target: Path, data: bytes) -> None:
    with suppress(FileNotFoundError), target.open("rb") as old:
        if old.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER:
            raise AutotuneError(f"cannot write {target}: it is a database")
    target.parent.mkdir(parents=True, exist_ok=True)
    # A temporary file would be its owner's alone. One in a temporary folder follows the umask.
    draft = Path(tempfile.mkdtemp(prefix=".mlx-autotune-", dir=target.parent), "draft")
    try:
        with draft.open("wb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        shutil.rmtree(draft.parent, ignore_errors=True)
