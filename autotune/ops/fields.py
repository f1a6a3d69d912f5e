"""Declares a problem's fields once, and derives their validation and their JSON record.

A field's annotation carries its check: `heads: Size`, or `Annotated[str, one_of("a", "b")]`.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import MISSING, dataclass, fields
from functools import cache
from typing import Annotated, Any, ClassVar, NamedTuple, Self, get_args

from autotune.errors import AutotuneError

Record = dict[str, Any]
# Takes a field's name and value, and raises `AutotuneError` if the value is bad.
Check = Callable[[str, Any], None]

# MLX holds each dimension in a 32-bit signed integer.
LARGEST_SIZE = 2**31 - 1
# Marks a field that records leave out at its default. Adding such a field changes no old record.
OMIT_DEFAULT = "omit default"


class Spread(NamedTuple):
    """Marks a field that is no JSON value: `write` gives its keys in a record, `read` the value."""

    write: Callable[[Any], Record]
    read: Callable[[Mapping[str, Any]], Any]


def check_size(name: str, value: object) -> None:
    """Raise unless `value` can be the length of an axis."""
    if type(value) is not int or not 1 <= value <= LARGEST_SIZE:
        raise AutotuneError(
            f"{name} must be a whole number from 1 to {LARGEST_SIZE}, not {value!r:.80}"
        )


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        listed = ", ".join(str(choice) for choice in choices)
        raise AutotuneError(f"unknown {name} {value!r:.80}; choose from {listed}")


def one_of(*choices: object, label: str = "{}") -> Check:
    """Make a check for one of these values. `label` words the field's name for an error."""
    return lambda name, value: check_choice(label.format(name), value, choices)


def such_that(holds: Callable[[Any], bool], wanted: str) -> Check:
    """Make a check whose error says that the field must be `wanted`."""

    def check(name: str, value: object) -> None:
        if not holds(value):
            raise AutotuneError(f"{name} must be {wanted}, not {value!r:.80}")

    return check


def unless(absent: object, check: Check) -> Check:
    """Make a check that also lets `absent` pass."""
    return lambda name, v: None if type(v) is type(absent) and v == absent else check(name, v)


_check_epsilon = such_that(lambda v: type(v) is float and 0 < v < 1, "an epsilon between 0 and 1")

Size = Annotated[int, check_size]
SizeOrZero = Annotated[int, unless(0, check_size)]
Flag = Annotated[bool, one_of(False, True, label="{} flag")]
Epsilon = Annotated[float, _check_epsilon]
EpsilonOrNone = Annotated[float | None, unless(None, _check_epsilon)]


@dataclass(frozen=True, slots=True)
class Declared:
    """A frozen value whose fields' annotations say how it is checked, written and read."""

    # A record has its keys in the order of the fields, but for these, which end it. The order
    # gives an export its columns and sorts its rows.
    recorded_last: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        for name, label, check in _table(type(self)).checks:
            check(label, getattr(self, name))
        self.check()

    def check(self) -> None:
        """Raise `AutotuneError` if fields that are each valid do not go together."""

    def to_record(self) -> Record:
        """Give the fields as JSON values, leaving out those that take no part in comparisons."""
        record: Record = {}
        _, spreads, omitted, _, order = _table(type(self))
        for name in order:
            value = getattr(self, name)
            if name in omitted and value == omitted[name]:
                continue
            if name in spreads:
                record |= spreads[name].write(value)
            else:
                record[name] = value
        return record

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        """Read a record, ignoring other keys. Raises `AutotuneError` for a bad or missing value."""
        if missing := [name for name in cls.needed() if name not in record]:
            raise AutotuneError(f"{missing[0]} is missing; it needs {', '.join(cls.needed())}")
        given = {field.name: record[field.name] for field in fields(cls) if field.name in record}
        return cls(**given | {name: s.read(record) for name, s in _table(cls).spreads.items()})

    @classmethod
    def needed(cls) -> list[str]:
        """List the fields that have no default."""
        return _table(cls).needed

    @classmethod
    def always_recorded(cls) -> set[str]:
        """List the fields that no record leaves out."""
        return {*_table(cls).order} - _table(cls).omitted.keys()

    @classmethod
    def record_keys(cls) -> set[str]:
        """List every key that `from_record` reads."""
        spreads = _table(cls).spreads
        keys = (s.write(f.default) if (s := spreads.get(f.name)) else [f.name] for f in fields(cls))
        return set().union(*keys)


class _Table(NamedTuple):
    """A class's annotations, sorted out once."""

    checks: list[tuple[str, str, Any]]
    spreads: dict[str, Spread]
    omitted: dict[str, Any]
    needed: list[str]
    order: list[str]


def _read_annotations(kind: Any) -> _Table:
    own, last = fields(kind), kind.recorded_last
    if plain := [field.name for field in own if not hasattr(field.type, "__metadata__")]:
        raise TypeError(f"{kind.__name__}.{plain[0]} declares no check")
    marks = [(field, mark) for field in own for mark in get_args(field.type)[1:]]
    return _Table(
        # An error writes a one-letter size as M, N or K.
        [(f.name, f.name if f.name[1:] else f.name.upper(), m) for f, m in marks if callable(m)],
        {field.name: mark for field, mark in marks if isinstance(mark, Spread)},
        {field.name: field.default for field, mark in marks if mark is OMIT_DEFAULT},
        [field.name for field in own if field.default is MISSING],
        [*(field.name for field in own if field.compare and field.name not in last), *last],
    )


_table: Callable[[type], _Table] = cache(_read_annotations)
