"""The `tune` command."""

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

import typer

from autotune import backends
from autotune.cli import options, output, selection
from autotune.store.records import problem_to_dict
from autotune.workloads import presets
from autotune.workloads.workload import Workload

if TYPE_CHECKING:
    from autotune.search.confirming import Outcome

_MODEL_SECONDS = 300.0


def tune(
    shapes: options.Shapes = None,
    dtype: options.Dtype = None,
    layout: options.Layout = None,
    bits: options.Bits = None,
    group_size: options.GroupSize = None,
    mode: options.Mode = None,
    batch: options.Batch = 1,
    bias: options.Bias = False,
    activation: options.Activation = None,
    residual: options.Residual = False,
    precision: options.Precision = "standard",
    group: options.Group = None,
    workload: options.Workload = None,
    preset: options.Preset = None,
    model: options.Model = None,
    fuse: options.Fuse = False,
    m: options.Ms = None,
    budget: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS", help=f"Time for the whole run. For a model: {_MODEL_SECONDS:.0f}."
        ),
    ] = None,
    trials: Annotated[
        int | None, typer.Option(help="Trials for each problem, in the large spaces.")
    ] = None,
    retune: Annotated[bool, typer.Option("--retune", help="Search tuned problems again.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list the problems.")] = False,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Share the search among a cluster.")
    ] = None,
    db: options.Database = None,
    as_json: options.Json = False,
) -> None:
    """Search for the fastest kernels and store them. With no shapes, tune a built-in set."""
    from autotune.measure import harness, inputs
    from autotune.measure.session import Session
    from autotune.search import schedule, tuner
    from autotune.store.database import open_store

    kind = selection.Kind(
        dtype, layout, bits, group_size, mode, batch, bias, activation, residual, precision, group
    )
    selection.check_model(kind, model, fuse)
    calls = selection.workload(kind, shapes, workload, preset, m)
    if model is not None:
        calls = Counter(calls) + Counter(selection.traced(kind, model, m, fuse))
        budget = _MODEL_SECONDS if budget is None else budget
    if not calls:
        calls = selection.starter(kind, backends.current().name, m)
        budget = presets.STARTER_SECONDS if budget is None else budget
    effort = schedule.Effort(budget, trials, retune)
    if dry_run:
        _list({problem: calls.get(problem, 0) for problem in schedule.schedule(calls)}, as_json)
        return
    if scheduler is None:
        for problem in calls:
            inputs.check_fits(problem, backends.current())
    with open_store() as store:
        place = backends.current().device if scheduler is None else "the cluster"
        limit = "" if budget is None else f", for up to about {budget:g} s"
        output.tell(f"Tuning on {place}, into {store.location}{limit}")
        if store.path is None:
            output.tell("Note: programs use these results once `pull` has run on their machine.")

        def outcomes() -> Iterable["Outcome"]:
            with output.progress_bar() as progress:
                if scheduler is not None:
                    from autotune.service import cluster

                    yield from cluster.tune(scheduler, store, calls, effort, progress)
                    return
                with Session(harness.for_backend(), progress) as session:
                    yield from tuner.tune(session, store, calls, effort)

        report(outcomes(), as_json)


def report(outcomes: Iterable["Outcome"], as_json: bool) -> None:
    """Run to the end, or to Ctrl-C, and print what was reached."""
    from autotune.search.confirming import as_record

    reached, status = [], 0
    try:
        for outcome in outcomes:
            reached.append(outcome)
    except KeyboardInterrupt:
        output.tell("Interrupted. Every finished trial is saved; the same command carries on.")
        status = 130
    records = [as_record(outcome) for outcome in reached]
    if as_json:
        output.print_json(records)
    elif records:
        output.print_results(records)
    elif not status:
        output.tell("There is nothing to do.")
    raise typer.Exit(status or any(outcome.failed for outcome in reached) * 1)


def _list(calls: Workload, as_json: bool) -> None:
    if as_json:
        output.print_json([{**problem_to_dict(p), "calls": count} for p, count in calls.items()])
    else:
        rows = ([p.shape, p.kind, str(count)] for p, count in calls.items())
        output.print_table(["shape", "type", "calls"], rows, right=range(2, 3))
