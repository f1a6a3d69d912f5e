"""Writes a file so that readers, and a crash, find either all of the old or all of the new."""

import os
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from autotune.errors import AutotuneError

_SQLITE_HEADER = b"SQLite format 3\0"


def write_text(path: str | Path, text: str | Iterable[str]) -> None:
    """Replace the file with `text`, or with its pieces in turn, in UTF-8. Folders are made."""
    # The text is made first, so that the draft exists only while bytes are being written.
    data = (text if isinstance(text, str) else "".join(text)).encode()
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
