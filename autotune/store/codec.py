"""Converts entries, trials and verdicts to and from records: flat dicts of JSON values.

The structs here state each field and what it may hold. The tables, an export's schema and the
columns of a CSV file follow from them. A problem adds its own fields, from `Problem.to_record`.
"""

import math
import reprlib
import sys
from collections.abc import Mapping
from dataclasses import fields
from datetime import UTC, datetime
from functools import lru_cache
from typing import Annotated, Any, TypeVar, get_args

import msgspec
from msgspec import Meta, Struct

from autotune.backends.device import Device, Environment
from autotune.errors import AutotuneError
from autotune.ops import registry
from autotune.ops.problem import LARGEST_SIZE, Problem, Record
from autotune.results import LIMITS, Config, Entry, Limit, State, Status, Strategy, Trial, Verdict

LONGEST_TEXT = 256
LONGEST_DETAIL = 4000
LARGEST_COUNT = 2**63 - 1
# Control characters but tab and newline, half characters, and marks that reorder a line.
_UNSAFE = r"\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff"


def _whole(least: int, most: int) -> Meta:
    return Meta(ge=least, le=most, description=f"a whole number from {least} to {most}")


def _text(pattern: str, longest: int, description: str) -> Meta:
    described = f"{description}, of at most {longest} characters"
    return Meta(pattern=rf"^{pattern}$(?!\n)", max_length=longest, description=described)


Size = Annotated[int, _whole(1, LARGEST_SIZE)]
Count = Annotated[int, _whole(0, LARGEST_COUNT)]
Amount = Annotated[float, Meta(ge=0, le=sys.float_info.max, description="a finite number from 0")]
Figure = Annotated[Amount | None, Meta(description="null, or a finite number from 0")]
Text = Annotated[str, _text(rf"[^{_UNSAFE}\t\n]*", LONGEST_TEXT, "printable text")]
Name = Annotated[str, _text("[A-Za-z_][A-Za-z0-9_]*", 64, "letters, digits and underscores")]
Params = Annotated[
    dict[Name, Annotated[int, _whole(-LARGEST_COUNT, LARGEST_COUNT)]],
    Meta(max_length=64, description="an object of at most 64 named whole numbers"),
]


# A trial's fingerprint depends on the order of the fields. Keyword-only ones come last.
class Origin(Struct, kw_only=True):
    """The device, software and time of a measurement."""

    backend: Name
    device: Text
    architecture: Text
    cores: Annotated[int, _whole(0, LARGEST_SIZE)]
    mlx: Text
    os: Text
    driver: Text
    tf32: Text
    nax: Text
    blas: Text
    created: Text


class EntryFields(Origin):
    """The best way found to run a problem."""

    m_low: Size
    m_high: Size
    kernel: Name
    params: Params
    source: Text
    state: State
    speedup: Amount
    low: Amount
    high: Amount
    stock_us: Amount
    tuned_us: Amount
    floor_us: Amount
    error: Amount
    scratch_bytes: Count
    bound: Text


class TrialFields(Origin):
    """One candidate tried on one problem."""

    kernel: Name
    params: Params
    source: Text
    status: Status
    time_us: Figure
    stock_us: Figure
    error: Figure
    detail: Annotated[str, _text(f"[^{_UNSAFE}]*", LONGEST_DETAIL, "printable lines")]


class VerdictFields(Origin):
    """The fastest way to run one model's steps of one size."""

    model: Text
    name: Text
    batch: Size
    tokens: Size
    way: Strategy
    rates: Annotated[
        dict[Strategy, Amount], Meta(description="an object of each way's tokens a second")
    ]
    context: Annotated[int, _whole(0, LARGEST_SIZE)] = 0
    limits: Annotated[
        dict[Limit, Annotated[int, _whole(0, LARGEST_SIZE)]],
        Meta(description=f"an object of whole numbers from 0 for {' or '.join(LIMITS)}"),
    ] = msgspec.field(default_factory=dict)


Result = TypeVar("Result", Entry, Trial, Verdict)
Fields = TypeVar("Fields", bound=Origin)

DEVICE = Origin.__struct_fields__[:4]
ENVIRONMENT = tuple(field.name for field in fields(Environment))
# A record states the range of sizes that follows from its problem. No table needs a column for it.
RANGE = ("m_low", "m_high")
# Thousands of records share each of these values.
_device, _environment, _config = lru_cache(Device), lru_cache(Environment), lru_cache(4096)(Config)


def moment(created: str) -> datetime:
    """Parse an ISO 8601 time, in UTC if it names no zone."""
    time = datetime.fromisoformat(created)
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def device_to_record(device: Device) -> Record:
    values = (device.backend, device.name, device.architecture, device.cores)
    return dict(zip(DEVICE, values, strict=True))


def entry_to_record(entry: Entry) -> Record:
    low, high = entry.problem.size_range
    own = _flatten(entry, EntryFields, **_config_fields(entry), m_low=low, m_high=high)
    return _beside(entry.problem, own)


def trial_to_record(trial: Trial) -> Record:
    """Flatten a trial. A figure that is not finite, such as a NaN output's error, becomes None."""
    own = _flatten(trial, TrialFields, **_config_fields(trial), detail=_tidy(trial.detail))
    for name in ("time_us", "stock_us", "error"):
        own[name] = (
            float(own[name]) if own[name] is not None and 0 <= own[name] < math.inf else None
        )
    return _beside(trial.problem, own)


def verdict_to_record(verdict: Verdict) -> Record:
    name = " ".join(_tidy(verdict.name).split())[-LONGEST_TEXT:]
    rates = {str(way): float(rate) for way, rate in verdict.rates}
    return _flatten(verdict, VerdictFields, name=name, rates=rates, limits=dict(verdict.limits))


def entry_from_record(record: Mapping[str, Any]) -> Entry:
    """Read an entry. One that was confirmed for only a part of its range is stale."""
    problem = _problem(record)
    low, high = problem.size_range
    found = check({"m_low": low, "m_high": high, **record}, EntryFields)
    if not low <= found.m_low <= found.m_high <= high:
        raise AutotuneError(
            f"m_low and m_high must be within {low} and {high} for {problem.size_text}"
        )
    state = found.state if (found.m_low, found.m_high) == (low, high) else State.STALE
    return _build(Entry, found, problem=problem, config=_config_of(found), state=state)


def trial_from_record(record: Mapping[str, Any]) -> Trial:
    problem, found = _problem(record), check(record, TrialFields)
    return _build(Trial, found, problem=problem, config=_config_of(found))


def verdict_from_record(record: Mapping[str, Any]) -> Verdict:
    found = check(record, VerdictFields)
    return _build(
        Verdict, found, rates=tuple(found.rates.items()), limits=tuple(found.limits.items())
    )


def check(record: Mapping[str, Any], kind: type[Fields]) -> Fields:
    """Validate a record's fields, and name the first bad one. Other keys are ignored."""
    try:
        found = msgspec.convert(record, kind)
        # The spelling of `results.now`, so that times can be compared as text.
        found.created = moment(found.created).astimezone(UTC).isoformat(timespec="microseconds")
        return found
    except (msgspec.ValidationError, ValueError, OverflowError):
        pass
    for field in msgspec.structs.fields(kind):
        if field.required and field.name not in record:
            raise AutotuneError(f"{field.name} is missing")
        try:
            if field.name in record:
                msgspec.convert(record[field.name], field.type)
        except (msgspec.ValidationError, ValueError):
            rule = get_args(field.type)
            wanted = rule[-1].description if rule else f"one of {', '.join(field.type)}"
            given = reprlib.repr(record[field.name])
            raise AutotuneError(f"{field.name} must be {wanted}, not {given}") from None
    raise AutotuneError(f"created must be an ISO 8601 time, not {reprlib.repr(record['created'])}")


def _tidy(text: str) -> str:
    """Cut a compiler's or a crash's words to length, and replace control characters."""
    text = text[:LONGEST_DETAIL]
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in "\n\t" else "\ufffd" for c in text)


def _config_fields(result: Entry | Trial) -> Record:
    return {"kernel": result.config.family, "params": result.config.params}


def _config_of(found: EntryFields | TrialFields) -> Config:
    return _config(found.kernel, tuple(sorted(found.params.items())))


def _flatten(result: Result, kind: type[Origin], **given: Any) -> Record:
    """Make a record. A field that is not given is the result's attribute of the same name."""
    given |= device_to_record(result.device)
    given |= {name: getattr(result.environment, name) for name in ENVIRONMENT}
    record = {}
    for name in kind.__struct_fields__:
        value = given[name] if name in given else getattr(result, name)
        if isinstance(value, str):
            value = str(value)
        record[name] = float(value) if kind.__annotations__.get(name) is Amount else value
    return record


def _build(kind: type[Result], found: Origin, **given: Any) -> Result:
    given["device"] = _device(*[getattr(found, name) for name in DEVICE])
    given["environment"] = _environment(*[getattr(found, name) for name in ENVIRONMENT])
    names = kind.__match_args__
    return kind(**{name: given[name] if name in given else getattr(found, name) for name in names})


def _beside(problem: Problem, own: Record) -> Record:
    described = problem.to_record()
    if shared := described.keys() & own.keys():
        raise AutotuneError(f"{problem.operation} cannot name a field {min(shared)}: results do")
    return described | own


def _problem(record: Mapping[str, Any]) -> Problem:
    try:
        return registry.from_record(record)
    except (TypeError, KeyError) as error:
        raise AutotuneError(f"it describes no problem ({error})") from None
