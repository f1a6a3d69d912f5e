"""Writes the JSON export, and checks all of one before anything is stored."""

import hashlib
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import msgspec

from autotune.errors import AutotuneError, warn
from autotune.families import registry
from autotune.ops.problem import Record
from autotune.ops.registry import UnknownOperation
from autotune.results import STOCK, Config, Entry, State, Trial, Verdict
from autotune.store import codec, decoding, documents, rows

FORMAT = "mlx-autotune-export"
VERSION = 3
MOST_BYTES = 512 * 2**20
MOST_ENTRIES = 500_000
_LISTS: dict[str, type[codec.Origin]] = {
    "winners": codec.EntryFields,
    "trials": codec.TrialFields,
    "verdicts": codec.VerdictFields,
}
_KEYS = {"$schema", "format", "version", "spaces", *_LISTS}


@dataclass(frozen=True, slots=True)
class Export:
    """The contents of a file. The config of every entry that is not stale is a known one."""

    winners: tuple[Entry, ...]
    trials: tuple[Trial, ...] = ()
    verdicts: tuple[Verdict, ...] = ()


def dumps(
    entries: Iterable[Entry], trials: Iterable[Trial] = (), verdicts: Iterable[Verdict] = ()
) -> str:
    return documents.dumps(
        {"format": FORMAT, "version": VERSION, "spaces": spaces()},
        winners=map(entry_record, sorted(entries, key=rows.entry_order)),
        trials=map(codec.trial_to_record, sorted(trials, key=rows.trial_order)),
        verdicts=map(codec.verdict_to_record, sorted(verdicts, key=rows.verdict_order)),
    )


def entry_record(entry: Entry) -> Record:
    """Flatten an entry, and mark it stale if its config no longer exists."""
    unknown = _why_unknown(entry.config, entry.device.backend)
    return codec.entry_to_record(replace(entry, state=State.STALE) if unknown else entry)


def read_export(path: str | Path) -> Export:
    with decoding.within(f"cannot import {path}"):
        return _export(_document(decoding.decode(decoding.read_bytes(path, MOST_BYTES))))


def loads(data: bytes) -> Export:
    with decoding.within("cannot import the data"):
        decoding.check_size(len(data), MOST_BYTES)
        return _export(_document(decoding.decode(data)))


def json_schema() -> Record:
    """Build the newest version's schema. A record may have other keys, for its problem."""
    lists, definitions = msgspec.json.schema_components(_LISTS.values())
    head = {"format": {"const": FORMAT}, "version": {"const": VERSION}}
    arrays = {name: {"type": "array", "items": of} for name, of in zip(_LISTS, lists, strict=True)}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"mlx-autotune export, version {VERSION}",
        "type": "object",
        "required": ["format", "version", "winners"],
        "properties": head | {name: {"type": "string"} for name in ("$schema", "spaces")} | arrays,
        "additionalProperties": False,
        "$defs": definitions,
    }


@cache
def spaces() -> str:
    """Digest every family's name and space. An export records its writer's digest."""
    every = sorted(
        (backend, name, sorted(family.space.items()))
        for backend in registry.BACKENDS
        for name, family in registry.for_backend(backend).items()
    )
    return hashlib.sha256(repr(every).encode()).hexdigest()[:16]


def _why_unknown(config: Config, backend: str) -> str | None:
    try:
        registry.for_backend(backend)
        if config != STOCK:
            registry.resolve(config, backend)
    except AutotuneError as error:
        return str(error)
    return None


def _document(text: str) -> dict[str, Any]:
    if text.count('"kernel":') > MOST_ENTRIES:
        raise decoding.too_many(MOST_ENTRIES)
    document = decoding.parse_json(text, MOST_ENTRIES) if "{" in text else None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise AutotuneError(f'it is not a JSON export, which has "format": "{FORMAT}"')
    documents.check_version(document.get("version"), VERSION)
    _check_keys(document, _KEYS)
    document = {"trials": [], "verdicts": []} | document
    for name, kind in (*((name, list) for name in _LISTS), ("spaces", str), ("$schema", str)):
        if not isinstance(document.get(name, ""), kind):
            raise AutotuneError(f"{name} must be {'a list' if kind is list else 'text'}")
    if sum(len(document[name]) for name in _LISTS) > MOST_ENTRIES:
        raise decoding.too_many(MOST_ENTRIES)
    return document


def _export(document: dict[str, Any]) -> Export:
    why_unknown = lru_cache(4096)(_why_unknown)
    passed_over: list[object] = []

    def known_entry(record: Mapping[str, Any]) -> Entry:
        entry = codec.entry_from_record(record)
        reason = why_unknown(entry.config, entry.device.backend)
        if reason is None or entry.state is State.STALE:
            return entry
        # A writer with our spaces marks an unknown config stale, so this file was altered.
        if document.get("spaces", spaces()) == spaces():
            raise AutotuneError(reason)
        return replace(entry, state=State.STALE)

    def each(name: str, build: Callable[[Record], Any]) -> tuple:
        """Decode one list in place, so that its records and values are never both in memory."""
        found = document[name]
        for index, record in enumerate(found):
            try:
                found[index] = _read(record, _LISTS[name], build)
            except AutotuneError as error:
                if not (isinstance(error, UnknownOperation) and isinstance(record["op"], str)):
                    raise AutotuneError(f"{name[:-1]} {index + 1}: {error}") from None
                found[index] = None
                passed_over.append(record["op"])
        return tuple(filter(None, found))

    contents = Export(
        each("winners", known_entry),
        each("trials", codec.trial_from_record),
        each("verdicts", codec.verdict_from_record),
    )
    if passed_over:
        warn(
            f"passed over {len(passed_over)} of the export's records, of operations that this "
            f"release lacks, such as {reprlib.repr(passed_over[0])}"
        )
    return contents


def _read(record: Any, kind: type[codec.Origin], build: Callable[[Record], Any]) -> Any:
    if not isinstance(record, dict):
        raise AutotuneError(f"it must be an object, not {reprlib.repr(record)}")
    result = build(record)
    described = {} if isinstance(result, Verdict) else result.problem.to_record()
    if missing := described.keys() - record.keys():
        raise AutotuneError(f"{min(missing)} is missing")
    _check_keys(record, {*described, *kind.__struct_fields__})
    return result


def _check_keys(record: Mapping[str, Any], keys: Collection[str]) -> None:
    """Refuse an unknown key, since it may be an attribute that changes the problem."""
    for key in record:
        if key not in keys:
            raise AutotuneError(f"the key {reprlib.repr(key)} is not part of the format")
