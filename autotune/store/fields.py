"""What each field of a stored record may hold. Files and databases are held to the same rules."""

import re
import reprlib
import sys
from collections.abc import Callable, Collection, Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

from autotune.errors import AutotuneError
from autotune.ops.matmul.problem import LARGEST_GROUP
from autotune.ops.problem import LARGEST_SIZE
from autotune.results import State, Status

LONGEST_TEXT = 256
LONGEST_DETAIL = 4000
MOST_PARAMS = 64
LARGEST_COUNT = 2**63 - 1

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")


class Rule(NamedTuple):
    wanted: str
    allows: Callable[[Any], bool]


def check(record: Mapping[str, Any], rules: Mapping[str, Rule]) -> None:
    """Raise unless `record` has every field of `rules`, each as its rule wants."""
    for name, (wanted, allows) in rules.items():
        if name not in record:
            raise AutotuneError(f"{name} is missing")
        if not allows(record[name]):
            raise AutotuneError(f"{name} must be {wanted}, not {reprlib.repr(record[name])}")


def moment(created: str) -> datetime:
    """The time that an ISO 8601 text names; UTC if it names no zone."""
    time = datetime.fromisoformat(created)
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def tidy_detail(detail: str) -> str:
    """A compiler's or a crash's words, cut to length and rid of control characters."""
    detail = detail[:LONGEST_DETAIL]
    if detail.isprintable():
        return detail
    return "".join(c if c.isprintable() or c in "\n\t" else "\ufffd" for c in detail)


def _is_text(value: Any) -> bool:
    return type(value) is str and len(value) <= LONGEST_TEXT and value.isprintable()


def _is_name(value: Any) -> bool:
    return type(value) is str and _NAME.fullmatch(value) is not None


def _is_time(value: Any) -> bool:
    try:
        return _is_text(value) and bool(moment(value))
    except ValueError:
        return False


def _is_params(value: Any) -> bool:
    return (
        type(value) is dict
        and len(value) <= MOST_PARAMS
        and all(
            _is_name(name) and type(number) is int and abs(number) <= LARGEST_COUNT
            for name, number in value.items()
        )
    )


def _whole(least: int, most: int) -> Rule:
    return Rule(
        f"a whole number from {least} to {most}",
        lambda value: type(value) is int and least <= value <= most,
    )


def _one_of(choices: Collection[str]) -> Rule:
    return Rule(f"one of {', '.join(choices)}", lambda value: value in choices)


def _optional(rule: Rule) -> Rule:
    return Rule(f"null or {rule.wanted}", lambda value: value is None or rule.allows(value))


_TEXT = Rule(f"printable text of at most {LONGEST_TEXT} characters", _is_text)
_WORD = Rule("a name of letters, digits and underscores", _is_name)
_SIZE = _whole(1, LARGEST_SIZE)
_FLAG = Rule("true or false", lambda value: type(value) is bool)
_AMOUNT = Rule(
    "a finite number from 0 up",
    lambda value: type(value) in (float, int) and 0 <= value <= sys.float_info.max,
)

PROBLEM = {
    "m": _SIZE,
    "n": _SIZE,
    "k": _SIZE,
    "dtype": _WORD,
    "layout": _WORD,
    "bits": _optional(_SIZE),
    "group_size": _optional(_SIZE),
    "mode": _optional(_WORD),
    "batch": _SIZE,
    "op": _optional(_WORD),
    "bias": _FLAG,
    "activation": _optional(_WORD),
    "residual": _FLAG,
    "group": Rule(
        f"a list of at most {LARGEST_GROUP} widths",
        lambda value: (
            type(value) is list and len(value) <= LARGEST_GROUP and all(map(_SIZE.allows, value))
        ),
    ),
    "precision": _WORD,
}
DEVICE = {
    "backend": _WORD,
    "device": _TEXT,
    "architecture": _TEXT,
    "cores": _whole(0, LARGEST_SIZE),
}
ENVIRONMENT = dict.fromkeys(("mlx", "os", "driver", "tf32", "nax", "blas"), _TEXT)
_CONFIG = {
    "kernel": _WORD,
    "params": Rule(f"an object of at most {MOST_PARAMS} named whole numbers", _is_params),
    "source": _TEXT,
}
_ORIGIN = {**DEVICE, **ENVIRONMENT, "created": Rule("an ISO 8601 time", _is_time)}
CALLS = {"calls": _whole(1, LARGEST_COUNT)}
WINNER_AMOUNTS = ("speedup", "low", "high", "stock_us", "tuned_us", "floor_us", "error")
WINNER = {
    **PROBLEM,
    "m_low": _SIZE,
    "m_high": _SIZE,
    **_CONFIG,
    "state": _one_of(tuple(State)),
    **dict.fromkeys(WINNER_AMOUNTS, _AMOUNT),
    "scratch_bytes": _whole(0, LARGEST_COUNT),
    "bound": _TEXT,
    **_ORIGIN,
}
TRIAL_AMOUNTS = ("time_us", "stock_us", "error")
TRIAL = {
    **PROBLEM,
    **_CONFIG,
    "status": _one_of(tuple(Status)),
    **dict.fromkeys(TRIAL_AMOUNTS, _optional(_AMOUNT)),
    "detail": Rule(
        f"printable lines of at most {LONGEST_DETAIL} characters in all",
        lambda value: type(value) is str and tidy_detail(value) == value,
    ),
    **_ORIGIN,
}
