"""Reads an export, and checks all of it before anything is stored."""

import reprlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from autotune.errors import AutotuneError
from autotune.results import Entry, State, Trial
from autotune.store import decoding, documents, fields, records, spaces
from autotune.store.rows import Stored

FORMAT = "mlx-autotune-export"
VERSION = 1
MOST_BYTES = 512 * 2**20
MOST_ENTRIES = 500_000
_KEYS = {"$schema", "format", "version", "spaces", "winners", "trials"}


@dataclass(frozen=True, slots=True)
class Export:
    """The contents of a file. The config of every winner that is not stale is a known one."""

    winners: tuple[Entry, ...]
    trials: tuple[Trial, ...] = ()


def read_export(path: str | Path) -> Export:
    with decoding.within(f"cannot import {path}"):
        return _export(_document(decoding.decode(decoding.read_bytes(path, MOST_BYTES))))


def loads(data: bytes) -> Export:
    with decoding.within("cannot import the data"):
        decoding.check_size(len(data), MOST_BYTES)
        return _export(_document(decoding.decode(data)))


def _document(text: str) -> dict[str, Any]:
    if text.count('"kernel":') > MOST_ENTRIES:
        raise decoding.too_many(MOST_ENTRIES)
    document = decoding.parse_json(text, MOST_ENTRIES) if "{" in text else None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise AutotuneError(f'it is not a JSON export, which has "format": "{FORMAT}"')
    documents.check_version(document.get("version"), VERSION)
    _check_keys(document, _KEYS)
    document.setdefault("trials", [])
    for name, kind in (("winners", list), ("trials", list), ("spaces", str), ("$schema", str)):
        if not isinstance(document.get(name, ""), kind):
            raise AutotuneError(f"{name} must be {'a list' if kind is list else 'text'}")
    if len(document["winners"]) + len(document["trials"]) > MOST_ENTRIES:
        raise decoding.too_many(MOST_ENTRIES)
    return document


def _export(document: dict[str, Any]) -> Export:
    # A writer with our spaces marks an unknown config stale, so one that is not was tampered with.
    same_spaces = document.get("spaces", spaces.fingerprint()) == spaces.fingerprint()

    def known_winner(record: Mapping[str, Any]) -> Entry:
        winner = records.winner_from_dict(record)
        reason = spaces.why_unknown(winner.config, winner.device.backend)
        if reason is None or winner.state is State.STALE:
            return winner
        if same_spaces:
            raise AutotuneError(reason)
        return replace(winner, state=State.STALE)

    return Export(
        _entries("winner", document["winners"], fields.WINNER, known_winner),
        _entries("trial", document["trials"], fields.TRIAL, records.trial_from_dict),
    )


def _entries(
    kind: str, found: list[Any], keys: Collection[str], build: Callable[[Mapping[str, Any]], Stored]
) -> tuple[Stored, ...]:
    """Each record gives way to its value, so that the two lists are never both in memory."""
    for index, record in enumerate(found):
        try:
            if not isinstance(record, dict):
                raise AutotuneError(f"it must be an object, not {reprlib.repr(record)}")
            found[index] = build(record)
            if len(record) > len(keys):
                _check_keys(record, keys)
        except AutotuneError as error:
            raise AutotuneError(f"{kind} {index + 1}: {error}") from None
    return tuple(found)


def _check_keys(record: Mapping[str, Any], keys: Collection[str]) -> None:
    """An unknown key may be an attribute that changes the product, so it is never passed over."""
    for key in record:
        if key not in keys:
            raise AutotuneError(f"the key {reprlib.repr(key)} is not part of the format")
