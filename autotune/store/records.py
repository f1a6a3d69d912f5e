"""Problems, winners and trials as flat dicts of JSON values: the form that every format shares."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from autotune.backends.device import Device, Environment
from autotune.errors import AutotuneError
from autotune.ops.formats import Quantization
from autotune.ops.matmul.problem import Epilogue, Matmul
from autotune.ops.problem import Problem
from autotune.results import Config, Entry, State, Status, Trial
from autotune.store import fields

Record = dict[str, Any]

# Thousands of entries share each of these values.
_device = lru_cache(Device)
_environment = lru_cache(Environment)
_epilogue = lru_cache(Epilogue)
_quantization = lru_cache(Quantization.of)
_config = lru_cache(4096)(Config)


def problem_to_dict(problem: Problem) -> Record:
    return problem.to_record()


def problem_from_dict(data: Mapping[str, Any]) -> Problem:
    """The problem that `data` describes. Only m, n and k are needed; other keys are ignored."""
    record = {**_PROBLEM_DEFAULTS, **data}
    fields.check(record, fields.PROBLEM)
    return _problem(record)


_PROBLEM_DEFAULTS = {
    name: value for name, value in problem_to_dict(Matmul(1, 1, 1)).items() if len(name) > 1
} | {"op": None}


def device_to_dict(device: Device) -> Record:
    values = (device.backend, device.name, device.architecture, device.cores)
    return dict(zip(fields.DEVICE, values, strict=True))


def winner_to_dict(winner: Entry) -> Record:
    m_low, m_high = winner.problem.size_range
    return {
        **problem_to_dict(winner.problem),
        "m_low": m_low,
        "m_high": m_high,
        **_config_to_dict(winner),
        "state": str(winner.state),
        **{name: float(getattr(winner, name)) for name in fields.WINNER_AMOUNTS},
        "scratch_bytes": int(winner.scratch_bytes),
        "bound": str(winner.bound),
        **_origin_to_dict(winner),
    }


def winner_from_dict(record: Mapping[str, Any]) -> Entry:
    fields.check(record, fields.WINNER)
    shared = _shared(record)
    low, high = shared["problem"].size_range
    if (record["m_low"], record["m_high"]) != (low, high):
        raise AutotuneError(f"m_low and m_high must be {low} and {high} for m={record['m']}")
    amounts: Record = {name: float(record[name]) for name in fields.WINNER_AMOUNTS}
    return Entry(
        **shared,
        **amounts,
        state=State(record["state"]),
        scratch_bytes=record["scratch_bytes"],
        bound=record["bound"],
    )


def trial_to_dict(trial: Trial) -> Record:
    """A figure that is not finite, such as the error of a NaN output, becomes None."""
    return {
        **problem_to_dict(trial.problem),
        **_config_to_dict(trial),
        "status": str(trial.status),
        **{name: _amount(getattr(trial, name)) for name in fields.TRIAL_AMOUNTS},
        "detail": fields.tidy_detail(trial.detail),
        **_origin_to_dict(trial),
    }


def trial_from_dict(record: Mapping[str, Any]) -> Trial:
    fields.check(record, fields.TRIAL)
    amounts: Record = {name: _amount(record[name]) for name in fields.TRIAL_AMOUNTS}
    return Trial(
        **_shared(record), **amounts, status=Status(record["status"]), detail=record["detail"]
    )


def _amount(value: float | None) -> float | None:
    return float(value) if value is not None and 0 <= value < math.inf else None


def _config_to_dict(entry: Entry | Trial) -> Record:
    return {"kernel": entry.config.family, "params": entry.config.params, "source": entry.source}


def _origin_to_dict(entry: Entry | Trial) -> Record:
    return {
        **device_to_dict(entry.device),
        **{name: getattr(entry.environment, name) for name in fields.ENVIRONMENT},
        "created": entry.created,
    }


def _shared(record: Mapping[str, Any]) -> Record:
    """What winners and trials both have, from a checked record."""
    return {
        "device": _device(*[record[name] for name in fields.DEVICE]),
        "environment": _environment(*[record[name] for name in fields.ENVIRONMENT]),
        "problem": _problem(record),
        "config": _config(record["kernel"], tuple(sorted(record["params"].items()))),
        "source": record["source"],
        "created": record["created"],
    }


def _problem(record: Mapping[str, Any]) -> Problem:
    bits, group_size, mode = record["bits"], record["group_size"], record["mode"]
    problem = Matmul(
        record["m"],
        record["n"],
        record["k"],
        record["dtype"],
        record["layout"],
        _quantization(bits, group_size, mode or "affine") if bits or group_size or mode else None,
        record["batch"],
        _epilogue(record["bias"], record["activation"], record["residual"]),
        tuple(record["group"]),
        record["precision"],
    )
    if record["op"] not in (None, problem.op):
        raise AutotuneError(f"op is {record['op']!r}, but the other fields describe {problem.op}")
    return problem
