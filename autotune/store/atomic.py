"""Writes a file so that readers, and a crash, find either all of the old or all of the new."""

import fcntl
import os
import secrets
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from autotune.errors import AutotuneError

_SQLITE_HEADER = b"SQLite format 3\0"
_DRAFT = ".mlx-autotune-"


def write_text(path: str | Path, text: str | Iterable[str]) -> None:
    """Replace the file with `text`, or with its pieces in turn, in UTF-8. Folders are made."""
    pieces = [text] if isinstance(text, str) else text
    try:
        named = Path(path).expanduser()
        if named.exists() and not named.is_file():
            # A pipe or a terminal, such as /dev/stdout, cannot be replaced.
            with named.open("w", encoding="utf-8", newline="") as stream:
                stream.writelines(pieces)
        else:
            _replace(named.resolve(), pieces)
    except (OSError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise AutotuneError(f"cannot write {path}: {cause}") from None


def _replace(target: Path, pieces: Iterable[str]) -> None:
    with suppress(FileNotFoundError), target.open("rb") as old:
        if old.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER:
            raise AutotuneError(f"cannot write {target}: it is a database")
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(target.parent)
    # The text is made first, so that the draft exists only while bytes are being written.
    pieces = list(pieces)
    draft = target.with_name(f"{_DRAFT}{secrets.token_hex(8)}.part")
    try:
        with draft.open("x", encoding="utf-8", newline="") as stream:
            with suppress(OSError):
                fcntl.flock(stream, fcntl.LOCK_EX)
            with suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            stream.writelines(pieces)
            stream.flush()
            os.fsync(stream.fileno())
            draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _remove_abandoned(folder: Path) -> None:
    """A draft that has contents but no lock was left by a writer that was killed."""
    with suppress(OSError):
        for draft in folder.glob(f"{_DRAFT}{'?' * 16}.part"):
            with suppress(OSError), open(draft, "rb", opener=_without_waiting) as stream:
                if os.fstat(stream.fileno()).st_size:
                    fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    draft.unlink()


def _without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)
