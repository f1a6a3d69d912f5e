"""Reads the rows of a JSON workload: a recording, an export, or a list of problems."""

import re
import reprlib
from typing import Any

from autotune.errors import AutotuneError
from autotune.store import decoding, documents, exchange
from autotune.workloads import columns
from autotune.workloads.columns import Omissions
from autotune.workloads.values import clean, whole_number

DEEPEST = 32
_LIST_NAMES = ("problems", "shapes", "workload", "winners")
_NEWEST = {
    documents.RECORDING_FORMAT: documents.RECORDING_VERSION,
    exchange.FORMAT: exchange.VERSION,
}
_REMARK = r"(?://|#|```)[^\n]*+|/\*.*?(?:\*/|\Z)"
_START = re.compile(rf"""(?:\s|{_REMARK})*+(\{{\s*+["'}}/]|\[\s*+["\[\]{{/]|[{{[]\s*\n)""", re.S)
_SIGN_OF_HAND = re.compile(r"//|/\*|#|```|,\s*+[\]}]")
_STRING_OR_EXTRA = re.compile(
    rf'("(?:[^"\\]++|\\.)*+"?)|{_REMARK}|,(?=(?:\s|{_REMARK})*+[\]}}])', re.S
)


def matches(text: str) -> bool:
    return _START.match(text) is not None


def rows(text: str, omitted: Omissions) -> columns.Rows:
    document = _document(text)
    _check_depth(document)
    entries = _entries(document, omitted) if isinstance(document, dict) else document
    if len(entries) > columns.MOST_LINES:
        raise decoding.too_many(columns.MOST_LINES)
    for number, entry in enumerate(entries, 1):
        place = f"problem {number}"
        with decoding.within(place):
            row = _row(entry, omitted)
        yield place, row


def _document(text: str) -> Any:
    """Parse JSON or JSON Lines, passing over comments, code fences and trailing commas."""
    if _SIGN_OF_HAND.search(text):
        text = _STRING_OR_EXTRA.sub(lambda found: found[1] or "\n" * found[0].count("\n"), text)
    first, _, rest = text.strip().partition("\n")
    if first.startswith("{") and first.rstrip().endswith("}") and rest.lstrip().startswith("{"):
        if rest.count("\n") > columns.MOST_LINES:
            raise decoding.too_many(columns.MOST_LINES)
        text = "[" + ",\n".join(filter(str.strip, text.split("\n"))) + "]"
    return decoding.parse_json(text, columns.MOST_LINES)


def _check_depth(document: Any) -> None:
    level = [document]
    for _ in range(DEEPEST):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
    if level:
        raise AutotuneError(f"it is nested too deeply, past the limit of {DEEPEST} levels")


def _entries(document: dict[str, Any], omitted: Omissions) -> list[Any]:
    named = {clean(key): value for key, value in document.items()}
    if newest := _NEWEST.get(clean(named.get("format"))):
        documents.check_version(whole_number("version", named.get("version")), newest)
    lists = [name for name in _LIST_NAMES if name in named]
    if not lists and columns.is_complete(columns.pick(document, Omissions())):
        return [document]
    if len(lists) != 1 or not isinstance(named[lists[0]], list):
        raise AutotuneError('it must be a list of problems, or an object with a list "problems"')
    # Passing over "dtype" beside the list would tune the wrong problems without a word.
    beside = {key: value for key, value in document.items() if clean(key) != lists[0]}
    shared, entries = columns.pick(beside, Omissions() if newest else omitted), named[lists[0]]
    return [shared | _row(entry, omitted) for entry in entries] if shared else entries


def _row(entry: Any, omitted: Omissions) -> dict[str, Any]:
    match entry:
        case dict():
            return columns.pick(entry, omitted)
        case str():
            return {"shape": entry}
        case [m, n, k]:
            return {"m": m, "n": n, "k": k}
    raise AutotuneError(f'it must be an object, "MxNxK" or [m, n, k], not {reprlib.repr(entry)}')
