"""For `tune --model`: races the ways to run each model, and stores the verdicts."""

import gc
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import TYPE_CHECKING, Self

import mlx.core as mx

from autotune import backends
from autotune.bench import race, subject, ways
from autotune.bench.jobs import Job
from autotune.cli import output
from autotune.cli.selection import Selection
from autotune.dispatch import dispatcher
from autotune.errors import AutotuneError
from autotune.replay.verdicts import fingerprint
from autotune.results import Entry, Verdict, Way
from autotune.search import order
from autotune.search.order import Tier
from autotune.workloads import tracing

if TYPE_CHECKING:
    from autotune.search.tuner import Interlude
    from autotune.store.database import Store

Say = Callable[[str], None]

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


def interlude(
    store: "Store", models: Sequence[Traced], selection: Selection, budget: float, say: Say
) -> "Interlude | None":
    """The races, to be run as soon as the steps that they time are tuned."""
    from autotune.search.tuner import Interlude

    if not (models and race.jobs(selection.ms)):
        return None

    def run(seconds: float) -> None:
        end = time.monotonic() + seconds
        for index, model in enumerate(models):
            share = (end - time.monotonic()) / (len(models) - index)
            settle(store, model, selection, time.monotonic() + share, say)

    seconds = min(budget * _SHARE, race.SECONDS * len(models))
    return Interlude(_last_tier(selection), seconds, run)


def settle(store: "Store", model: Traced, selection: Selection, deadline: float, say: Say) -> None:
    """Race whatever has no verdict that is newer than the entries that its steps use."""
    entries = _entries(store, model)
    raced = {_job(verdict) for verdict in _standing(store, model, selection)}
    if not (jobs := [job for job in race.jobs(selection.ms) if job not in raced]):
        return
    try:
        needed = _check_time(model, entries, jobs[0], deadline)
        dispatcher.reload()
        say(f"loading {model.name}")
        _race(store, model.name, selection, jobs, deadline, needed, say)
    except AutotuneError as error:
        output.note(f"{model.name} was not raced: {error}")
    # The search goes on, and needs the memory that the model had.
    gc.collect()
    mx.clear_cache()


def show(store: "Store", model: Traced, selection: Selection) -> None:
    if standing := _standing(store, model, selection):
        print(f"\nTokens a second of {model.name}")
        _print(standing)


def _race(
    store: "Store",
    name: str,
    selection: Selection,
    jobs: Sequence[Job],
    deadline: float,
    needed: float,
    say: Say,
) -> None:
    kind = selection.kind
    loaded = subject.load_to_race(
        name, kind.dtype, kind.quantization, deadline - needed, output.note
    )
    for verdict in race.run(loaded, name, jobs, deadline, say, output.note):
        store.put_verdict(verdict)


def _last_tier(selection: Selection) -> Tier:
    """Of those that the raced steps belong to."""
    tiers = (order.tier_of_step(job.m) for job in race.jobs(selection.ms))
    return max(tiers, default=Tier.ONE_TOKEN)


def _entries(store: "Store", model: Traced) -> dict[str, Entry]:
    keys = {problem.key for problem in model.trace.calls}
    found = store.entries(backends.current().device)
    return {entry.problem.key: entry for entry in found if entry.problem.key in keys}


def _standing(store: "Store", model: Traced, selection: Selection) -> list[Verdict]:
    backend, entries, last = backends.current(), _entries(store, model), _last_tier(selection)
    tiers = order.tiers(model.trace.calls, bool(model.trace.replayed))
    used = (entries.get(problem.key) for problem, tier in tiers.items() if tier <= last)
    latest = max((entry.created for entry in used if entry), default="")
    return [
        verdict
        for verdict in store.verdicts(backend.device)
        if verdict.model == model.fingerprint
        and verdict.environment == backend.environment
        and verdict.created > latest
    ]


def _check_time(model: Traced, entries: dict[str, Entry], job: Job, deadline: float) -> float:
    """The job's seconds. A step cannot be stopped, so they are judged from its products' times."""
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
    return needed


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
