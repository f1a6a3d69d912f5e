"""The `tune` command."""

import gc
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, redirect_stdout
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from autotune import backends
from autotune.cli import options, outcomes, output
from autotune.cli.selection import Selection
from autotune.compiler import gc_pause
from autotune.ops.problem import Problem
from autotune.search import order
from autotune.search.effort import Effort
from autotune.workloads import Workload, presets

if TYPE_CHECKING:
    from autotune.cli.racing import Traced
    from autotune.measure.session import Session
    from autotune.search.outcome import Outcome
    from autotune.store.database import Store

_MODEL_SECONDS = 300.0
# Of the budget: what the search has however long tracing took.
_LEAST_SEARCH = 0.1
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
    from autotune.measure import harness, inputs
    from autotune.measure.session import Session

    selection.need_model(fuse=fuse, train=train)
    effort = Effort(budget, trials, retune)
    with ExitStack() as stack:
        session = None
        if not dry_run and scheduler is None:
            session = stack.enter_context(Session(harness.for_backend()))
            if selection.models:
                session.launch()
        with gc_pause.paused():
            calls, traced = _problems(selection, train)
            # Nearly all the objects so far live to the end, and need not be looked at again.
            gc.freeze()
        if not calls:
            calls.update(selection.starter(backends.current().name))
            budget = budget or presets.STARTER_SECONDS
        budget = budget or (_MODEL_SECONDS if selection.models else None)
        if dry_run:
            ordered = order.ordered(calls, any(model.trace.replayed for model in traced))
            _list({problem: calls[problem] for problem in ordered}, as_json)
            return
        if session:
            # A problem that is too big is skipped, unless even the smallest is.
            smallest = min(calls, key=lambda p: p.weight_bytes + p.tuning_bytes)
            inputs.check_fits(smallest, session.backend)
        from autotune.store.database import open_store

        store = stack.enter_context(open_store())
        place = session.backend.device if session else "the cluster"
        limit = "" if budget is None else f", for up to about {budget:g} s"
        output.tell(f"Tuning on {place}, into {store.location}{limit}")
        if store.path is None:
            output.note("programs use these results once `pull` has run on their machine")
        if traced and (scheduler or store.path is None):
            output.note("a model is raced only by a `tune` on its own machine, into a file")
            traced = []
        if budget:
            spent = max(0.0, time.monotonic() - began - _START_SECONDS)
            effort = replace(effort, budget=max(budget - spent, budget * _LEAST_SEARCH))
        unraced: list[str] = []
        if session:
            found = _search(session, store, calls, effort, traced, selection, unraced.append)
        else:
            found = _search_on_cluster(str(scheduler), store, calls, effort)
        status = outcomes.report(found, as_json)
        # The JSON is the list of entries alone.
        with redirect_stdout(sys.stderr if as_json else sys.stdout):
            for model in traced:
                racing.show(store, model, selection)
        for remark in unraced:
            output.note(remark)
    raise Exit(status)


def _problems(selection: Selection, train: bool) -> tuple[Counter[Problem], list["Traced"]]:
    """Every problem named, and the models to race."""
    from autotune.cli.racing import Traced
    from autotune.workloads import model_problems

    calls, traced = Counter(selection.named()), []
    for name in dict.fromkeys(selection.models or ()):
        if train:
            calls.update(model_problems.trace_training(selection.kind.build(name), selection.ms))
        else:
            traced.append(model := Traced.of(name, selection))
            calls.update(model.trace.calls)
            for reason in model.trace.notes:
                output.note(f"left to MLX: {reason}")
    return calls, traced


def _search(
    session: "Session",
    store: "Store",
    calls: Workload,
    effort: Effort,
    traced: list["Traced"],
    selection: Selection,
    note: Callable[[str], None],
) -> Iterator["Outcome"]:
    from autotune.cli import racing
    from autotune.search import tuner

    replayed = [problem for model in traced for problem in model.trace.replayed]
    with output.progress_bar() as progress:
        session.progress = progress
        races = racing.interlude(store, traced, selection, effort.budget or 0, session.say, note)
        yield from tuner.tune(session, store, calls, effort, replayed, races)


def _search_on_cluster(
    scheduler: str, store: "Store", calls: Workload, effort: Effort
) -> Iterator["Outcome"]:
    from autotune.service import cluster

    with output.progress_bar() as progress:
        yield from cluster.tune(scheduler, store, calls, effort, progress)


def _list(calls: Workload, as_json: bool) -> None:
    if as_json:
        output.print_json([p.to_workload_row(count) for p, count in calls.items()])
    else:
        rows = ([p.shape, p.kind, str(count)] for p, count in calls.items())
        output.print_table(["shape", "type", "calls"], rows, right=range(2, 3))
