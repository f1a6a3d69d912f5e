"""Finds the operations, and reads a problem of any of them."""

import pkgutil
from collections.abc import Mapping
from functools import cache
from importlib import import_module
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
    """The operations, by name."""
    folders = [entry.name for entry in pkgutil.iter_modules(ops.__path__) if entry.ispkg]
    folders.sort(key=lambda name: name != _DEFAULT)
    return {name: import_module(f"{ops.__name__}.{name}.operation").OPERATION for name in folders}


def register(operation: Operation[Any, Any]) -> None:
    """Add an operation from outside the package. Call it where its problem type is defined."""
    every()[operation.name] = operation


def of(problem: Problem) -> Operation[Any, Any]:
    return every()[problem.operation]


def from_record(record: Mapping[str, Any]) -> Problem:
    """The problem that a record describes. Keys that are not its fields are ignored."""
    op = record.get("op") or _DEFAULT
    for operation in every().values():
        if isinstance(op, str) and op in operation.ops:
            problem: Problem = operation.from_record(record)
            return problem
    known = ", ".join(sorted(op for operation in every().values() for op in operation.ops))
    raise UnknownOperation(f"unknown op {op!r:.80}; choose from {known}")


def from_text(text: str, options: Mapping[str, Any]) -> Problem | None:
    """The problem that a word names in some operation's own form, or None."""
    found = (operation.from_text(text, options) for operation in every().values())
    return next(filter(None, found), None)
