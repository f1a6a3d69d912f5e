"""A fingerprint of what a config would run: kernel source, launches, and MLX's own graph."""

import hashlib
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import mlx.core as mx

from autotune.backends import export, sources
from autotune.backends.backend import Backend
from autotune.families.family import Family
from autotune.ops import registry as operations
from autotune.ops.problem import Problem
from autotune.results import Config

# The settings of each launch so far, with its arrays.
_launches: ContextVar[list[dict[str, Any]]] = ContextVar("launches")


@lru_cache(4096)
def of(family: Family, problem: Problem, config: Config, backend: Backend) -> str:
    """The plan is traced with a launcher that only takes notes, so nothing is compiled or run."""
    problem, operation = problem.compiled, operations.of(problem)
    launcher = _metal_kernel if backend.name == "metal" else _launch
    launches: list[dict[str, Any]] = []
    token = _launches.set(launches)

    def traced(*arrays: mx.array) -> list[mx.array]:
        noting = replace(backend, launcher=launcher, poison=False)
        outputs = family.plan(problem, config.params, noting)(operation.unflatten(problem, arrays))
        return [*outputs, *(a for launch in launches for a in launch.pop("arrays"))]

    try:
        graph: object = export.events(traced, operation.inputs(problem, 0, None).arrays)
    except Exception:  # Whatever keeps a plan from being traced, its source can still be read.
        graph = [str(config), *map(sources.read, family.sources)]
    finally:
        _launches.reset(token)
    return hashlib.sha256(repr((launches, _plain(graph))).encode()).hexdigest()[:16]


def _metal_kernel(**source: Any) -> Callable[..., list[mx.array]]:
    return partial(_launch, **source)


def _launch(*, inputs: list[Any], **settings: Any) -> list[mx.array]:
    arrays = [item for item in inputs if isinstance(item, mx.array)]
    values = [None if isinstance(item, mx.array) else item for item in inputs]
    _launches.get().append({**settings, "arrays": arrays, "values": values})
    outputs = zip(settings["output_shapes"], settings["output_dtypes"], strict=True)
    return [mx.zeros(shape, dtype) for shape, dtype in outputs]


def _plain(value: Any) -> Any:
    """Printing an array would cut it short, and round it."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if isinstance(value, mx.array) else value
