"""Finds the operations, and reads a problem of any of them."""

import pkgutil
import re
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from math import isfinite
from typing import Any

from autotune import ops
from autotune.errors import AutotuneError
from autotune.ops.operation import Operation
from autotune.ops.problem import Problem

# A record with no `op` is of this operation.
_DEFAULT = "matmul"


class UnknownOperation(AutotuneError):
    """A record of an operation that this release lacks."""


@cache
def every() -> dict[str, Operation[Any, Any]]:
    """Give the operations, by name."""
    folders = [entry.name for entry in pkgutil.iter_modules(ops.__path__) if entry.ispkg]
    folders.sort(key=lambda name: name != _DEFAULT)
    return {name: import_module(f"{ops.__name__}.{name}.operation").OPERATION for name in folders}


def register(operation: Operation[Any, Any]) -> None:
    """Add an operation from outside the package. Call it where its problem type is defined."""
    every()[operation.name] = operation


def of(problem: Problem) -> Operation[Any, Any]:
    return every()[problem.operation]


def from_record(record: Mapping[str, Any]) -> Problem:
    """Read the problem that a record describes. Keys that are not its fields are ignored."""
    op = record.get("op") or _DEFAULT
    kinds = {op: each.problem for each in every().values() for op in each.ops or [each.name]}
    if not isinstance(op, str) or op not in kinds:
        raise UnknownOperation(f"unknown op {op!r:.80}; choose from {', '.join(sorted(kinds))}")
    problem: Problem = kinds[op].from_record(record)
    return problem


def from_text(text: str, options: Mapping[str, Any]) -> Problem | None:
    """Read `OPERATION:field=value,...`, or give None if the text names no operation.

    A bare field means true. `options` hold the `dtype` and format, unless the text gives them.
    """
    name, _, listed = text.partition(":")
    if (operation := every().get(name)) is None:
        return None
    record = {key: value for key, value in options.items() if value is not None}
    for key, equals, value in (item.partition("=") for item in listed.split(",")):
        if key not in operation.problem.record_keys():
            example = operation.examples[0]
            needed = ",".join(f"{each}={getattr(example, each)}" for each in example.needed())
            raise AutotuneError(f"{name} has no field {key!r:.80}; try {name}:{needed}")
        record[key] = _value(value) if equals else True
    problem: Problem = operation.problem.from_record(record)
    return problem


def _value(text: str) -> Any:
    if re.fullmatch(r"[0-9]{1,18}", text):
        return int(text)
    if re.fullmatch(r"[0-9]{1,18}(\+[0-9]{1,18})+", text):
        return [int(number) for number in text.split("+")]
    try:
        return number if isfinite(number := float(text)) else text
    except ValueError:
        return {"true": True, "false": False, "none": None}.get(text, text)
