"""Provides `autotune.tune`. What tunes is imported only when it is called."""

import os
import re
import time
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from autotune import locations
from autotune.dispatch import dispatcher
from autotune.errors import AutotuneError
from autotune.ops.problem import Problem

_WORKLOAD_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".txt")
# A shape, even a mistyped one, or an operation's own form. No hub name looks like these.
_PROBLEM_TEXT = re.compile(r"[^/]*[:,*\u00d7][^/]*|[\W\dxX]*")


def tune(
    problems: Any, *, budget: float | None = None, trials: int | None = None, retune: bool = False
) -> list[dict[str, Any]]:
    """Search for the fastest kernels, store them, and dispatch through them from now on.

    Args:
        problems: One of these, or a list of them. A loaded mlx-lm model, or a model's hub name or
            folder, which is raced too. The path of a workload, such as `record` writes. A problem,
            as "MxNxK", (m, n, k) in a list, or a mapping with the columns of a workload file.
        budget: Seconds for all of it; with a model, 300 by default. A later call carries on.
        trials: Trials for each problem, in spaces too large to enumerate.
        retune: Search again for problems that are tuned already.

    Returns:
        An entry for each problem, as `mlx-autotune tune --json` prints them.
    """
    began = time.monotonic()
    from autotune.bench import race
    from autotune.bench.plan import ModelPlan
    from autotune.measure import harness
    from autotune.measure.session import Session
    from autotune.search import effort, outcome
    from autotune.store.database import open_store

    limits = effort.Effort(budget, trials, retune)
    named, models = _sort_out(problems)
    plans = [ModelPlan.of(model, note=_warn) for model in models]
    for remark in (remark for plan in plans for remark in plan.notes):
        _warn(remark)
    if plans and budget is None:
        limits = effort.Effort(effort.DEFAULT_BUDGET, trials, retune)
    try:
        with Session(harness.for_backend()) as session, open_store() as store:
            found = race.tune(session, store, named, plans, limits, _warn, began)
            return [outcome.as_record(each) for each in found if not each.between]
    finally:
        dispatcher.reload()


def _sort_out(given: Any) -> tuple[Counter[Problem], list[Any]]:
    """Split what was given into problems with their calls, and models."""
    from mlx.nn import Module

    from autotune.bench.loading import ModelSpec
    from autotune.workloads.files import read_workload
    from autotune.workloads.rows import as_problem

    # A module is a mapping too.
    items: Any = [given] if isinstance(given, str | os.PathLike | Mapping | Problem) else given
    if not isinstance(items, Iterable):
        raise AutotuneError(f"cannot tune {type(given).__name__}; give a model, a path or a list")
    calls, models = Counter[Problem](), list[Any]()
    for item in items:
        if isinstance(item, Module):
            models.append(item)
        elif not _is_name(item):
            calls[as_problem(item)] += 1
        elif (path := locations.expand(item)).name != "config.json" and (
            path.is_file() or (path.suffix.lower() in _WORKLOAD_SUFFIXES and not path.is_dir())
        ):
            calls.update(read_workload(path, note=_warn))
        else:
            models.append(ModelSpec(os.fspath(item)))
    return calls, models


def _is_name(item: object) -> bool:
    if isinstance(item, str):
        return not _PROBLEM_TEXT.fullmatch(item) or os.path.exists(item)  # noqa: PTH110 (no error)
    return isinstance(item, os.PathLike)


def _warn(remark: str) -> None:
    warnings.warn(f"mlx-autotune: {remark}", stacklevel=2)
