"""The end of `tune --model`: races the ways to run each model, and stores the verdicts."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Self

from autotune import backends
from autotune.bench import race, subject, ways
from autotune.bench.jobs import Job
from autotune.cli import output
from autotune.cli.selection import Selection
from autotune.dispatch import dispatcher
from autotune.errors import AutotuneError
from autotune.replay.verdicts import fingerprint
from autotune.results import Entry, Verdict, Way
from autotune.store.database import Store
from autotune.workloads import tracing

# Of the budget, at most.
_SHARE = 0.25


@dataclass(frozen=True, slots=True)
class Traced:
    """A model that the user named, with its verdicts' key and its problems."""

    name: str
    fingerprint: str
    trace: tracing.Trace

    @classmethod
    def of(cls, name: str, selection: Selection) -> Self:
        model = selection.kind.build(name)
        return cls(name, fingerprint(model), tracing.trace(model, selection.ms))


def reserve(budget: float, models: int, ms: Sequence[int] | None) -> float:
    """The seconds that the search leaves for the races."""
    return min(budget * _SHARE, race.SECONDS * models) if race.jobs(ms) else 0.0


def settle(store: Store, model: Traced, selection: Selection, deadline: float) -> None:
    """Race whatever has no verdict that is newer than the model's entries, and print them all."""
    backend = backends.current()
    keys = {problem.key for problem in model.trace.calls}
    entries = {
        entry.problem.key: entry
        for entry in store.entries()
        if entry.device == backend.device and entry.problem.key in keys
    }
    latest = max((e.created for e in entries.values() if e.problem.step_tokens <= 16), default="")
    standing = [
        verdict
        for verdict in store.verdicts(backend.device)
        if verdict.model == model.fingerprint
        and verdict.environment == backend.environment
        and verdict.created > latest
    ]
    raced = {_job(verdict) for verdict in standing}
    try:
        if jobs := [job for job in race.jobs(selection.ms) if job not in raced]:
            # Without a first verdict, little of the tuning is used, so that race may run late.
            latest_end = max(deadline, time.monotonic() + race.SECONDS * (not standing))
            _check_time(model, entries, jobs[0], latest_end)
            dispatcher.reload()
            kind = selection.kind
            with output.progress_bar() as progress:
                progress(f"loading {model.name}", 0)
                loaded = subject.load_to_race(
                    model.name, kind.dtype, kind.quantization, latest_end, output.note
                )
                for verdict in race.run(loaded, model.name, jobs, deadline, progress, output.note):
                    store.put_verdict(verdict)
                    standing.append(verdict)
    except AutotuneError as error:
        output.note(f"{model.name} was not raced: {error}")
    finally:
        if standing:
            print(f"\nTokens a second of {model.name}")
            _print(standing)


def _check_time(model: Traced, entries: dict[str, Entry], job: Job, deadline: float) -> None:
    """A step cannot be stopped, so its time is judged from the times of its products."""
    rates = [entry.stock_us / 1e6 / entry.problem.cost for entry in entries.values()]
    if not rates:
        raise AutotuneError("none of its problems is settled yet; run this again to go on")
    step, calls = min(model.trace.plain.items(), key=lambda item: item[0].m)
    seconds = sum(
        count * (entries[p.key].stock_us / 1e6 if p.key in entries else median(rates) * p.cost)
        for p, count in calls.items()
    )
    needed = race.least_seconds(job, seconds / step.m)
    if time.monotonic() + needed > deadline:
        raise AutotuneError(
            f"that takes about {needed:,.0f} s here, which the budget did not leave; "
            "run this again once its problems are settled"
        )


def _job(verdict: Verdict) -> Job:
    if verdict.batch > 1:
        return Job("batch", verdict.batch)
    return Job("verify", verdict.tokens) if verdict.tokens > 1 else Job("decode")


def _print(verdicts: Sequence[Verdict]) -> None:
    def row(verdict: Verdict) -> list[str]:
        rates = dict(verdict.rates)
        figures = [output.rate(rates[way]) if way in rates else "" for way in Way]
        gain = rates[verdict.way] / rates[Way.STOCK]
        return [str(_job(verdict)), *figures, f"{gain:.2f}x", ways.title(verdict.way)]

    ordered = sorted(verdicts, key=lambda verdict: (verdict.batch, verdict.tokens))
    headers = ["step", *map(ways.title, Way), "speed-up", "will run as"]
    output.print_table(headers, map(row, ordered), right=range(1, 5))
