"""Writes a file so that readers, and a crash, find either all of the old or all of the new."""

import fcntl
import os
import secrets
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from autotune.errors import AutotuneError

_SQLITE_HEADER = b"SQLite format 3\0"
_DRAFT = ".mlx-autotune-"
_DESCRIPTORS = Path("/proc/self/fd")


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
        unnamed = _unnamed(target.parent)
        with unnamed or draft.open("x", encoding="utf-8", newline="") as stream:
            with suppress(OSError):
                fcntl.flock(stream, fcntl.LOCK_EX)
            with suppress(FileNotFoundError):
                os.fchmod(stream.fileno(), stat.S_IMODE(target.stat().st_mode))
            stream.writelines(pieces)
            stream.flush()
            os.fsync(stream.fileno())
            if not unnamed:
                draft.replace(target)
            elif not _link(unnamed, target):
                # No call replaces a file with an unnamed one, so it has a name for a moment.
                _link(unnamed, draft)
                draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _unnamed(folder: Path) -> TextIO | None:
    """A file that ends with this process unless it is linked, if the file system has those."""
    if hasattr(os, "O_TMPFILE") and _DESCRIPTORS.is_dir():
        with suppress(OSError):
            file = os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
            return os.fdopen(file, "w", encoding="utf-8", newline="")
    return None


def _link(unnamed: TextIO, name: Path) -> bool:
    """Give the file this name, unless that is taken."""
    try:
        # Python follows the source's link only if it is given a descriptor, here an unused one.
        os.link(_DESCRIPTORS / str(unnamed.fileno()), name, src_dir_fd=unnamed.fileno())
    except FileExistsError:
        return False
    return True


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
