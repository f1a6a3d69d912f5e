"""Remembers on disk which checks have passed, so that a later process need not repeat them.

A receipt is an empty file, named for a digest of all the facts that its check depended on.
"""

import hashlib
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from autotune import locations
from autotune.errors import AutotuneError

# Those of this process, which hold even if the cache folder cannot be written.
_kept: set[str] = set()


def name(*facts: object) -> str:
    """Digest some facts. Each must have the same `repr` in every process."""
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def exists(receipt: str) -> bool:
    with suppress(OSError, AutotuneError):
        return receipt in _kept or (folder() / receipt).exists()
    return False


def keep(receipt: str) -> None:
    _kept.add(receipt)
    with suppress(OSError, AutotuneError):
        folder().mkdir(parents=True, exist_ok=True)
        (folder() / receipt).touch()


def folder() -> Path:
    return locations.cache() / "proved"


@cache
def of_our_code() -> str:
    """Name this copy of the code that captures and fuses, as Python does: by sizes and times."""
    package = Path(__file__).parents[1]
    folders = (os.scandir(package / each) for each in ("compiler", "compiler/passes", "lm"))
    files = (file for entries in folders for file in entries if file.name.endswith(".py"))
    return name(sorted((f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in files))
