"""The command line's form of a problem: an operation's name, a colon, and its record's fields."""

import re
from collections.abc import Collection, Mapping
from math import isfinite
from typing import Any

from autotune.errors import AutotuneError
from autotune.ops.problem import Record


def to_record(
    text: str, options: Mapping[str, Any], names: Collection[str], example: str
) -> Record | None:
    """The options with the listed fields, where a bare name stands for true.

    It is None if the text names another operation than `example` does.
    """
    operation, _, listed = text.partition(":")
    if operation != example.partition(":")[0]:
        return None
    record = {name: value for name, value in options.items() if value is not None}
    for name, equals, value in (item.partition("=") for item in listed.split(",")):
        if name not in names:
            raise AutotuneError(f"{operation} has no field {name!r:.80}; try {example}")
        record[name] = _value(value) if equals else True
    return record


def _value(text: str) -> Any:
    if re.fullmatch(r"[0-9]{1,18}", text):
        return int(text)
    try:
        return number if isfinite(number := float(text)) else text
    except ValueError:
        return {"true": True, "false": False, "none": None}.get(text, text)
