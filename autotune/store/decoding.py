"""Reads bytes, text and JSON from users' files, within limits on their size."""

import json
import reprlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import charset_normalizer

from autotune.errors import AutotuneError

_MIB = 2**20
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
# A repeated byte-order mark, padding, and the Ctrl-Z with which old Windows programs end a file.
_MARKS = "\ufeff\0\x1a"
_OTHER_KINDS = {
    b"PK\3\4": "it is a workbook or a zip archive, not text; save it as CSV or unpack it",
    b"\xd0\xcf\x11\xe0": "it is a workbook, not text; save it as CSV",
    b"\x1f\x8b": "it is compressed; unpack it",
    b"SQLite format 3\0": "it is a database; export it first",
}
# An entry has 3 objects or lists and about 50 values; the rest is room for punctuation in text.
_CONTAINERS_AN_ENTRY = 8
_VALUES_AN_ENTRY = 80


@contextmanager
def within(place: object) -> Iterator[None]:
    """Put `place` in front of any AutotuneError."""
    try:
        yield
    except AutotuneError as error:
        raise AutotuneError(f"{place}: {error}") from None


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise AutotuneError(f"it is larger than the limit of {limit // _MIB} MiB")


def read_bytes(path: str | Path, limit: int) -> bytes:
    try:
        named = Path(path).expanduser()
        check_size(named.stat().st_size, limit)
        with named.open("rb") as stream:
            # A pipe has no size to ask for.
            data = stream.read() if named.is_file() else stream.read(limit + 1)
    except (OSError, RuntimeError) as error:
        raise AutotuneError(getattr(error, "strerror", None) or str(error)) from None
    check_size(len(data), limit)
    return data


def decode(data: bytes) -> str:
    """Turn a text file's bytes into text. Raises for a file of another kind, or an empty one."""
    for magic, cause in _OTHER_KINDS.items():
        if data.startswith(magic):
            raise AutotuneError(cause)
    # The highest threshold, since columns of numbers look nothing like prose.
    match = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=1).best()
    text = str(match).strip(_MARKS)
    if match is None or "\0" in text:
        raise AutotuneError("it is not a text file")
    if not text or text.isspace():
        raise AutotuneError("it is empty")
    return text


def parse_json(text: str, most_entries: int) -> Any:
    """Parse JSON, unless it has far more parts than that many entries need."""
    containers = text.count("{") + text.count("[")
    if (
        containers > most_entries * _CONTAINERS_AN_ENTRY
        or text.count(",") > most_entries * _VALUES_AN_ENTRY
    ):
        raise too_many(most_entries)
    try:
        return json.loads(text, object_pairs_hook=_object, parse_float=_number)
    except json.JSONDecodeError as error:
        raise AutotuneError(
            f"line {error.lineno}, column {error.colno}: it is not valid JSON ({error.msg})"
        ) from None
    except RecursionError:
        raise AutotuneError("it is nested too deeply") from None
    except AutotuneError:
        raise
    except ValueError:
        raise AutotuneError("it holds a number with too many digits") from None


def too_many(most_entries: int) -> AutotuneError:
    return AutotuneError(f"it has more than the limit of {most_entries:,} entries")


def _number(text: str) -> float:
    """Parse a number, so that 4096.0 is a whole one."""
    number = float(text)
    return int(number) if number.is_integer() else number


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    # Entries repeat most of their text, and sharing it nearly halves their memory.
    found = {key: sys.intern(value) if type(value) is str else value for key, value in pairs}
    if len(found) < len(pairs):
        repeated = next(a for a, b in zip(pairs, [*found, None], strict=False) if a[0] != b)
        raise AutotuneError(f"an object has the key {reprlib.repr(repeated[0])} twice")
    return found
