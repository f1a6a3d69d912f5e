"""For `tune --model`: races the ways to run each model, and stores the verdicts."""

import gc
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import TYPE_CHECKING, Self

import mlx.core as mx

from autotune import backends
from autotune.bench import loading, race, sampling
from autotune.bench.jobs import Job
from autotune.cli import output
from autotune.cli.selection import Selection
from autotune.dispatch import dispatcher
from autotune.errors import AutotuneError
from autotune.lm.verdicts import fingerprint
from autotune.results import Entry, Strategy, Verdict
from autotune.search import order
from autotune.search.order import Tier
from autotune.workloads import model_problems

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
    trace: model_problems.Trace

    @classmethod
    def of(cls, name: str, selection: Selection) -> Self:
        model = selection.kind.build(name)
        return cls(name, fingerprint(model), model_problems.trace(model, selection.ms))


def interlude(
    store: "Store",
    models: Sequence[Traced],
    selection: Selection,
    budget: float,
    say: Say,
    note: Say,
) -> "Interlude | None":
    """The races, as soon as the steps that they time are tuned. Slow ones wait for the end.

    `note` is told of each for which even that leaves no time.
    """
    from autotune.search.tuner import Interlude

    if not (models and race.jobs(selection.ms)):
        return None
    waiting = list(models)

    def run(seconds: float, last: bool) -> None:
        end, due = time.monotonic() + seconds, waiting.copy()
        for index, model in enumerate(due):
            now = time.monotonic()
            deadline = now + (end - now) / (len(due) - index)
            soon = deadline if last else min(deadline, now + race.SECONDS)
            if not (undone := settle(store, model, selection, (deadline, soon), say)):
                waiting.remove(model)
            elif last:
                note(undone)

    seconds = min(budget * _SHARE, race.SECONDS * len(models))
    return Interlude(_last_tier(selection), seconds, run)


def settle(
    store: "Store", model: Traced, selection: Selection, deadlines: tuple[float, float], say: Say
) -> str | None:
    """Race whatever has no verdict that is newer than the entries that its steps use.

    Returns what more time would still do, for users. The deadlines are those of `race.run`.
    """
    raced = {_job(verdict) for verdict in _standing(store, model, selection)}
    if not (jobs := [job for job in race.jobs(selection.ms) if job not in raced]):
        return None
    if not (entries := _entries(store, model)):
        return f"{model.name} was not raced: none of its problems is settled yet; run this again"
    # Only decoding may take the time of the problems that are still waiting.
    deadline = deadlines[0] if jobs[0].m == 1 else deadlines[1]
    if (loaded_by := deadline - (needed := _seconds(model, entries, jobs[0]))) < time.monotonic():
        return (
            f"{model.name} was not raced for {jobs[0]}: that takes about {needed:,.0f} s here, "
            "which the budget did not leave; run this again once its problems are settled"
        )
    try:
        skipped = _race(store, model.name, selection, jobs, loaded_by, deadlines, say)
    except AutotuneError as error:
        skipped = []
        output.note(f"the race of {model.name} ended early: {error}")
    # The search goes on, and needs the memory that the model had.
    gc.collect()
    mx.clear_cache()
    listed = " or ".join(map(str, skipped))
    return f"the budget left no time to race {listed}; run this again to do so" if skipped else None


def show(store: "Store", model: Traced, selection: Selection) -> None:
    if standing := _standing(store, model, selection):
        print(f"\nTokens a second of {model.name}")
        _print(standing)


def _race(
    store: "Store",
    name: str,
    selection: Selection,
    jobs: Sequence[Job],
    loaded_by: float,
    deadlines: tuple[float, float],
    say: Say,
) -> list[Job]:
    """Store the verdicts, and return the jobs for which there was no time."""
    dispatcher.reload()
    say(f"loading {name}")
    kind, skipped = selection.kind, []
    loaded = loading.load_to_race(name, kind.dtype, kind.quantization, loaded_by, output.note)
    for result in race.run(loaded, name, jobs, deadlines, say, output.note):
        if isinstance(result, Job):
            skipped.append(result)
        else:
            store.put_verdict(result)
    return skipped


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


def _seconds(model: Traced, entries: dict[str, Entry], job: Job) -> float:
    """A step cannot be stopped, so a job's time is judged from the times of its products."""
    rates = [entry.stock_us / 1e6 / entry.problem.cost for entry in entries.values()]
    step, calls = min(model.trace.plain.items(), key=lambda item: item[0].m)
    seconds = sum(
        count * (entries[p.key].stock_us / 1e6 if p.key in entries else median(rates) * p.cost)
        for p, count in calls.items()
    )
    return race.least_seconds(job, seconds / step.m)


def _job(verdict: Verdict) -> Job:
    if verdict.batch > 1:
        return Job("batch", verdict.batch)
    return Job("verify", verdict.tokens) if verdict.tokens > 1 else Job("decode")


def _print(verdicts: Sequence[Verdict]) -> None:
    def row(verdict: Verdict) -> list[str]:
        rates = dict(verdict.rates)
        figures = [output.rate(rates[way]) if way in rates else "" for way in Strategy]
        gain = rates[verdict.way] / rates[Strategy.STOCK]
        return [str(_job(verdict)), *figures, f"{gain:.2f}x", sampling.TITLES[verdict.way]]

    ordered = sorted(verdicts, key=lambda verdict: (verdict.batch, verdict.tokens))
    headers = ["step", *(sampling.TITLES[each] for each in Strategy), "speed-up", "will run as"]
    output.print_table(headers, map(row, ordered), right=range(1, 5))
