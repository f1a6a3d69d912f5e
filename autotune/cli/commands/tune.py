"""The `tune` command."""

import gc
import logging
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, redirect_stdout
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from autotune import backends
from autotune.cli import options, outcomes, output
from autotune.cli.selection import Selection
from autotune.compiler import gc_pause
from autotune.search import order
from autotune.search.effort import DEFAULT_BUDGET, Effort
from autotune.workloads import Workload, presets

if TYPE_CHECKING:
    from autotune.bench.plan import ModelPlan
    from autotune.search.outcome import Outcome

_log = logging.getLogger(__name__)


def tune(
    selection: Selection,
    train: Annotated[
        bool, Option("--train", help="With --model: for LoRA training, in place of generation.")
    ] = False,
    budget: Annotated[
        float | None, Option(metavar="SECONDS", help="Time for the whole run. For a model: 300.")
    ] = None,
    trials: Annotated[
        int | None, Option(help="Trials for each problem, in the large spaces.")
    ] = None,
    retune: Annotated[bool, Option("--retune", help="Search tuned problems again.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only list the problems.")] = False,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Share the search among a cluster.")
    ] = None,
    verbose: options.Verbose = False,
    as_json: options.Json = False,
) -> None:
    """Search for the fastest kernels and store them. With no shapes, tune a built-in set."""
    began = time.monotonic()
    from autotune.bench.plan import combined
    from autotune.bench.racer import RacerProcess
    from autotune.measure import harness, inputs
    from autotune.measure.session import Session

    selection.need_model(train=train)
    effort = Effort(budget, trials, retune)
    with ExitStack() as stack:
        stack.enter_context(output.timeline(verbose))
        _log.info("starting the other processes")
        session, racer = None, RacerProcess()
        stack.callback(racer.stop)
        if not dry_run and scheduler is None:
            session = stack.enter_context(Session(harness.for_backend()))
            if selection.models:
                session.launch()
                if not (train or session.backend.name == "cpu" or session.backend.simulated):
                    racer.start()
        named, plans = gc_pause.during(lambda: _work(selection, train))
        # Nearly all the objects so far live to the end, and need not be looked at again.
        gc.freeze()
        if not (named or plans):
            named = selection.starter(backends.current().name)
            budget = budget or presets.STARTER_SECONDS
        budget = budget or (DEFAULT_BUDGET if selection.models else None)
        calls = combined(named, plans)
        by_time = selection.only_files and max(calls.values()) > 1
        effort = replace(effort, budget=budget, by_time=by_time)
        if dry_run:
            replayed = any(plan.trace.replayed for plan in plans)
            ordered = order.ordered(calls, replayed, effort.by_time)
            _list({problem: calls.get(problem, 0) for problem in ordered}, as_json)
            return
        if session:
            # A problem that is too big is skipped, unless even the smallest is.
            smallest = min(calls, key=lambda p: p.weight_bytes + p.tuning_bytes)
            inputs.check_fits(smallest, session.backend)
        _log.info("opening the database")
        from autotune.bench import race
        from autotune.cli import coverage
        from autotune.store.database import open_store

        store = stack.enter_context(open_store())
        place = session.backend.device if session else "the cluster"
        limit = "" if budget is None else f", for up to about {budget:g} s"
        output.tell(f"Tuning on {place}, into {store.location}{limit}")
        if store.path is None:
            output.note("programs use these results once `pull` has run on their machine")
        if plans and (scheduler or store.path is None):
            output.note("a model is raced only by a `tune` on its own machine, into a file")
            named, plans = calls, []
        reached: list[Outcome] = []

        def search() -> Iterator["Outcome"]:
            with output.progress_bar() as progress:
                if session:
                    session.progress = progress
                    found = race.tune(
                        session, store, named, plans, effort, output.note, began, racer
                    )
                else:
                    from autotune.service import cluster

                    left = effort.after(time.monotonic() - began)
                    found = cluster.tune(str(scheduler), store, calls, left, progress)
                for outcome in found:
                    reached.append(outcome)
                    yield outcome
            _log.info("done")

        status = outcomes.report(search(), as_json, brief=bool(selection.models) and not verbose)
        if selection.models:
            # The JSON is the list of entries alone.
            with redirect_stdout(sys.stderr if as_json else sys.stdout):
                coverage.print_summary(store, selection, plans, calls, reached, train, verbose)
    raise Exit(status)


def _work(selection: Selection, train: bool) -> tuple[Workload, list["ModelPlan"]]:
    """List the problems that are only tuned, and plan the models that are raced too."""
    from autotune.bench import loading
    from autotune.workloads import model_problems

    calls = Counter(selection.named())
    if selection.models:
        _log.info("importing mlx-lm")
        loading.import_mlx_lm()
        _log.info("listing the problems")
    if not train:
        plans = selection.plans()
        for remark in dict.fromkeys(remark for plan in plans for remark in plan.notes):
            output.note(remark)
        return calls, plans
    if selection.usage.kv_bits or selection.usage.context:
        output.note("--kv-bits and --context are left out, since training has no cache")
    for spec in selection.specs():
        calls.update(model_problems.trace_training(spec.build(output.note)[0], selection.ms))
    return calls, []


def _list(calls: Workload, as_json: bool) -> None:
    if as_json:
        output.print_json([p.to_workload_row(count) for p, count in calls.items()])
    else:
        rows = ([p.shape, p.kind, str(count)] for p, count in calls.items())
        output.print_table(["shape", "type", "calls"], rows, right=range(2, 3))
