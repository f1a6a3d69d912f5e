"""The `tune` command."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from autotune import backends
from autotune.cli import options, outcomes, output
from autotune.cli.selection import Selection
from autotune.workloads import presets
from autotune.workloads.workload import Workload

if TYPE_CHECKING:
    from autotune.search.outcome import Outcome

_MODEL_SECONDS = 300.0


def tune(
    selection: Selection,
    fuse: options.Fuse = False,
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
    from autotune.measure import harness, inputs
    from autotune.measure.session import Session
    from autotune.search import schedule, tuner
    from autotune.store.database import open_store

    selection.need_model(fuse=fuse)
    calls = Counter(selection.named())
    for name in selection.models or ():
        calls.update(_traced(selection, name))
        budget = _MODEL_SECONDS if budget is None else budget
    if not calls:
        calls.update(selection.starter(backends.current().name))
        budget = presets.STARTER_SECONDS if budget is None else budget
    effort = schedule.Effort(budget, trials, retune)
    if dry_run:
        _list({problem: calls[problem] for problem in schedule.schedule(calls)}, as_json)
        return
    if scheduler is None:
        for problem in calls:
            inputs.check_fits(problem, backends.current())
    with open_store() as store:
        place = backends.current().device if scheduler is None else "the cluster"
        limit = "" if budget is None else f", for up to about {budget:g} s"
        output.tell(f"Tuning on {place}, into {store.location}{limit}")
        if store.path is None:
            output.note("programs use these results once `pull` has run on their machine")

        def search() -> Iterator["Outcome"]:
            with output.progress_bar() as progress:
                if scheduler is not None:
                    from autotune.service import cluster

                    yield from cluster.tune(scheduler, store, calls, effort, progress)
                    return
                with Session(harness.for_backend(), progress) as session:
                    yield from tuner.tune(session, store, calls, effort)

        raise Exit(outcomes.report(search(), as_json))


def _traced(selection: Selection, name: str) -> Workload:
    from autotune.workloads import tracing

    calls, notes = tracing.trace(selection.kind.build(name), selection.ms, False)
    for note in notes:
        output.note(note)
    return calls


def _list(calls: Workload, as_json: bool) -> None:
    if as_json:
        output.print_json([{**p.to_record(), "calls": count} for p, count in calls.items()])
    else:
        rows = ([p.shape, p.kind, str(count)] for p, count in calls.items())
        output.print_table(["shape", "type", "calls"], rows, right=range(2, 3))
