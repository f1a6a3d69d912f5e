"""The layout of our JSON files: a named, versioned object whose lists have one entry a line."""

import json
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from autotune.errors import AutotuneError

_encode = json.JSONEncoder(allow_nan=False).encode


def pieces(head: Mapping[str, Any], **lists: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    """Yield the text of an object with the fields of `head`, and lists of one entry a line."""
    yield "{\n"
    yield ",\n".join(f"  {_encode(name)}: {_encode(value)}" for name, value in head.items())
    for name, entries in lists.items():
        yield f",\n  {_encode(name)}: ["
        for index, entry in enumerate(entries):
            yield f"{',' if index else ''}\n    {_encode(entry)}"
        yield "\n  ]"
    yield "\n}\n"


def check_version(version: object, newest: int) -> None:
    if type(version) is not int or version < 1:
        raise AutotuneError(f"version must be a whole number from 1, not {reprlib.repr(version)}")
    if version > newest:
        raise AutotuneError(
            f"its version {reprlib.repr(version)} is newer than {newest}; upgrade mlx-autotune"
        )
