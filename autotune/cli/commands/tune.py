"""The `tune` command."""

import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from autotune import backends
from autotune.cli import options, outcomes, output
from autotune.cli.selection import Selection
from autotune.ops.problem import Problem
from autotune.workloads import presets
from autotune.workloads.workload import Workload

if TYPE_CHECKING:
    from autotune.cli.racing import Traced
    from autotune.search.outcome import Outcome
    from autotune.search.schedule import Effort
    from autotune.store.database import Store

_MODEL_SECONDS = 300.0
# Of the budget: what the search has however long tracing took, and where a race must end.
_LEAST_SEARCH, _OVERRUN = 0.1, 1.05
# Starting up may take this long for free, or a short budget would buy only imports.
_START_SECONDS = 2.0


def tune(
    selection: Selection,
    train: Annotated[
        bool, Option("--train", help="With --model: for LoRA training, in place of generation.")
    ] = False,
    fuse: Annotated[bool, Option("--fuse", help="--model always tunes fused launches.")] = False,
    budget: Annotated[
        float | None,
        Option(metavar="SECONDS", help=f"Time for the whole run. For a model: {_MODEL_SECONDS:g}."),
    ] = None,
    trials: Annotated[
        int | None, Option(help="Trials for each problem, in the large spaces.")
    ] = None,
    retune: Annotated[bool, Option("--retune", help="Search tuned problems again.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only list the problems.")] = False,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Share the search among a cluster.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Search for the fastest kernels and store them. With no shapes, tune a built-in set."""
    began = time.monotonic()
    from autotune.cli import racing
    from autotune.measure import inputs
    from autotune.search import schedule
    from autotune.store.database import open_store

    selection.need_model(fuse=fuse, train=train)
    effort = schedule.Effort(budget, trials, retune)
    calls, traced = _problems(selection, train)
    if not calls:
        calls.update(selection.starter(backends.current().name))
        budget = budget or presets.STARTER_SECONDS
    budget = budget or (_MODEL_SECONDS if selection.models else None)
    if dry_run:
        _list({problem: calls[problem] for problem in schedule.schedule(calls)}, as_json)
        return
    if scheduler is None:
        # A problem that is too big is skipped, unless even the smallest is.
        inputs.check_fits(
            min(calls, key=lambda p: p.weight_bytes + p.tuning_bytes), backends.current()
        )
    with open_store() as store:
        place = backends.current().device if scheduler is None else "the cluster"
        limit = "" if budget is None else f", for up to about {budget:g} s"
        output.tell(f"Tuning on {place}, into {store.location}{limit}")
        if store.path is None:
            output.note("programs use these results once `pull` has run on their machine")
        if traced and (scheduler or store.path is None):
            output.note("a model is raced only by a `tune` on its own machine, into a file")
            traced = []
        if budget:
            spent = max(0.0, time.monotonic() - began - _START_SECONDS)
            spent += racing.reserve(budget, len(traced), selection.ms)
            effort = replace(effort, budget=max(budget - spent, budget * _LEAST_SEARCH))
        status = outcomes.report(_search(store, calls, effort, scheduler), as_json)
        # The JSON is the list of entries alone.
        with redirect_stdout(sys.stderr if as_json else sys.stdout):
            for index, model in enumerate(traced if status != outcomes.INTERRUPTED else ()):
                left = began + (budget or 0) * _OVERRUN - time.monotonic()
                racing.settle(
                    store, model, selection, time.monotonic() + left / (len(traced) - index)
                )
    raise Exit(status)


def _problems(selection: Selection, train: bool) -> tuple[Counter[Problem], list["Traced"]]:
    """Every problem named, and the models to race."""
    from autotune.cli.racing import Traced
    from autotune.workloads import training

    calls, traced = Counter(selection.named()), []
    for name in dict.fromkeys(selection.models or ()):
        if train:
            calls.update(training.trace(selection.kind.build(name), selection.ms))
        else:
            traced.append(model := Traced.of(name, selection))
            calls.update(model.trace.calls)
            for reason in model.trace.notes:
                output.note(f"left to MLX: {reason}")
    return calls, traced


def _search(
    store: "Store", calls: Workload, effort: "Effort", scheduler: str | None
) -> Iterator["Outcome"]:
    from autotune.measure import harness
    from autotune.measure.session import Session
    from autotune.search import tuner

    with output.progress_bar() as progress:
        if scheduler is not None:
            from autotune.service import cluster

            yield from cluster.tune(scheduler, store, calls, effort, progress)
            return
        with Session(harness.for_backend(), progress) as session:
            yield from tuner.tune(session, store, calls, effort)


def _list(calls: Workload, as_json: bool) -> None:
    if as_json:
        output.print_json([{**p.to_record(), "calls": count} for p, count in calls.items()])
    else:
        rows = ([p.shape, p.kind, str(count)] for p, count in calls.items())
        output.print_table(["shape", "type", "calls"], rows, right=range(2, 3))
