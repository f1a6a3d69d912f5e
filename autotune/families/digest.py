"""Fingerprints what a config would run: its kernels' source, its launches and MLX's graph."""

import hashlib
from dataclasses import replace
from functools import lru_cache
from typing import Any

import mlx.core as mx

from autotune import stock
from autotune.backends import launch, sources
from autotune.backends.backend import Backend
from autotune.families.family import Family
from autotune.ops import registry as operations
from autotune.ops.problem import Problem
from autotune.results import Config


@lru_cache(4096)
def of(family: Family, problem: Problem, config: Config, backend: Backend) -> str:
    """Return the digest that an entry stores. Nothing is compiled or evaluated."""
    with launch.collecting() as launches:
        try:
            graph: object = _graph(family, problem.compiled, config, backend, launches)
        except Exception:  # Whatever keeps a plan from being traced, its source can still be read.
            graph = [str(config), *map(sources.read, family.sources)]
    described = [_described(each) for each, _ in launches]
    text = repr((described, _plain(graph))) + problem.rival
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _graph(
    family: Family, problem: Problem, config: Config, backend: Backend, launches: launch.Collected
) -> list[dict[str, Any]]:
    """Export the operations that lead to the plan's outputs and to each launch's inputs."""
    operation, events = operations.of(problem), list[dict[str, Any]]()
    dry = replace(backend, launcher=launch.dry_run, poison=False)

    def traced(*arrays: mx.array) -> list[mx.array]:
        outputs = family.plan(problem, config.params, dry)(operation.unflatten(problem, arrays))
        return [*outputs, *(array for each, _ in launches for array in each.inputs)]

    stock.export_function(events.append, traced, *operation.signature.zeros(problem))
    return events


def _described(each: launch.Launch) -> dict[str, Any]:
    """Return a launch's arguments without their arrays. Stored digests depend on this form."""
    arguments = each.kernel.arguments(each)
    values = [None if isinstance(item, mx.array) else item for item in arguments.pop("inputs")]
    return {**arguments, "values": values}


def _plain(value: Any) -> Any:
    """Replace arrays with lists, since printing an array would shorten and round it."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if isinstance(value, mx.array) else value
