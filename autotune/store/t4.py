"""Trials in T4 1.0.0, the results format that Kernel Tuner and other autotuners share."""

from collections.abc import Iterable, Iterator

from autotune.results import Status, Trial
from autotune.store import documents, fields, records

_INVALIDITY = {
    Status.OK: "correct",
    Status.WRONG: "correctness",
    Status.COMPILE: "compile",
    Status.TIMEOUT: "timeout",
}
_CONTEXT = (*fields.PROBLEM, *fields.DEVICE, *fields.ENVIRONMENT, "source", "status", "detail")


def pieces(trials: Iterable[Trial]) -> Iterator[str]:
    head = {"schema_version": "1.0.0", "metadata": {"timeunit": "milliseconds"}}
    return documents.pieces(head, results=map(_result, trials))


def _result(trial: Trial) -> records.Record:
    record = records.trial_to_dict(trial)
    time, stock = (None if us is None else us / 1000 for us in (trial.time_us, trial.stock_us))
    measured = (("time", time, "ms"), ("stock_time", stock, "ms"), ("error", trial.error, ""))
    return {
        "timestamp": trial.created,
        "configuration": {**record["params"], "kernel": record["kernel"]},
        "times": {"runtimes": [] if time is None else [time]},
        "invalidity": _INVALIDITY.get(trial.status, "runtime"),
        "correctness": int(trial.status is Status.OK),
        "objectives": ["time"],
        "measurements": [
            {"name": name, "value": value, "unit": unit}
            for name, value, unit in measured
            if value is not None
        ],
        "context": {name: record[name] for name in _CONTEXT},
    }
