"""The `bench` command."""

from collections.abc import Sequence
from dataclasses import asdict
from statistics import geometric_mean
from typing import Annotated

from typer import Option

from autotune import backends, locations
from autotune.bench import jobs
from autotune.bench.jobs import Job
from autotune.cli import options, output, stored
from autotune.cli.selection import Selection
from autotune.dispatch import dispatcher, explanation
from autotune.dispatch.table import local_file
from autotune.errors import AutotuneError
from autotune.lm.verdicts import SHORT_CONTEXT
from autotune.locations import is_url
from autotune.ops import registry
from autotune.ops.problem import Problem
from autotune.results import Strategy

_JOBS_HELP = "With --model: decode, sampled, verify, batch, prompt or long. long=32768 sets a size."


def bench(
    selection: Selection,
    job_list: Annotated[str | None, Option("--jobs", metavar="LIST", help=_JOBS_HELP)] = None,
    fuse: Annotated[
        bool, Option("--fuse", help="With --model: also time each strategy by itself.")
    ] = False,
    verbose: options.Verbose = False,
    as_json: options.Json = False,
) -> None:
    """Time a model or some problems beside stock MLX. With neither, time every stored problem."""
    selection.need_model(fuse=fuse, jobs=job_list is not None)
    if not selection.models:
        with output.timeline(verbose):
            _bench_problems(list(selection.named()) or _stored_problems(), as_json)
    elif selection.shapes or selection.files or selection.preset or len(selection.models) > 1:
        raise AutotuneError("bench --model times one whole model, and takes nothing beside it")
    else:
        chosen = jobs.choose(
            job_list, selection.ms, selection.usage.context, selection.usage.kv_bits
        )
        with output.timeline(verbose):
            _bench_model(selection, chosen, fuse, as_json)


def _bench_problems(problems: list[Problem], as_json: bool) -> None:
    from autotune.bench import products
    from autotune.measure import harness
    from autotune.measure.child_process import Failure
    from autotune.measure.session import Session

    table = dispatcher.current_table()
    # Problems that differ only in size share their weights on the device.
    problems.sort(key=lambda p: (p.kind, p.weight_bytes, p.size))
    with output.progress_bar() as progress, Session(harness.for_backend(), progress) as session:
        try:
            records = list(products.run(session, table, problems))
        except Failure as failure:
            raise AutotuneError(f"the benchmark failed ({failure})") from None
        ceilings = session.ceilings
    costs = products.host_costs(table)
    device = backends.current().device
    if as_json:
        figures = {"ceilings": asdict(ceilings), "host_us": costs, "results": records}
        output.print_json({"device": asdict(device), **figures})
        return
    print(
        f"{device}: memory {ceilings.bandwidth / 1e9:,.0f} GB/s, "
        f"{ceilings.flops / 1e9:,.0f} GFLOP/s. "
        f"Times include the chain's link, {ceilings.launch_us:.1f} us."
    )
    output.print_results(records)
    _print_summary(records)
    print("\nHost cost of building one call")
    unit = costs[products.BASELINE]
    rows = ([name, f"{cost:.1f}", f"{cost / unit:.1f}x"] for name, cost in costs.items())
    output.print_table(["call", "us", "ratio"], rows, right=range(1, 3))


def _stored_problems() -> list[Problem]:
    """List every problem that dispatch knows, or raise an error that says why there is none."""
    table = stored.dispatch_table(backends.current())
    if problems := [choice.winner.problem for choice in table.choices.values() if choice.winner]:
        return problems
    # A table has no back end when its file was not read.
    if table.backend is None and local_file().exists():
        raise AutotuneError(table.absent)
    if is_url(locations.database()):
        raise AutotuneError(f"{local_file()} has nothing for this device; run `pull` first")
    raise AutotuneError("nothing is tuned for this device; name a shape, or run `tune` first")


def _print_summary(records: Sequence[output.Record]) -> None:
    speedups: dict[str, list[float]] = {}
    for record in records:
        speedups.setdefault(registry.from_record(record).kind, []).append(record["speedup"])
    for kind, values in speedups.items():
        print(f"{kind}: geometric mean {geometric_mean(values):.2f}x, least {min(values):.2f}x")
    if any(record["bound"] == "launch" for record in records):
        print(f"Where the limit reads launch, {explanation.ADVICE['launch']}.")


def _bench_model(selection: Selection, chosen: list[Job], fuse: bool, as_json: bool) -> None:
    from autotune.bench import loading, sampling, throughput

    spec, records = selection.specs()[0], list[output.Record]()
    name, strategies = spec.name, [Strategy.STOCK, None, *sampling.strategies()[1:] * fuse]
    try:
        with output.progress_bar() as progress:
            progress("importing mlx-lm", 0)
            loading.import_mlx_lm()
            progress(f"loading {name}", 0)
            loaded = loading.load(spec, output.note)
            for record in throughput.run(loaded, chosen, strategies, progress, output.note):
                records.append(record)
    except (AutotuneError, KeyboardInterrupt):
        if records:
            _print_model(name, loaded.real, records, as_json)
        raise
    _print_model(name, loaded.real, records, as_json)


def _print_model(name: str, real: bool, records: list[output.Record], as_json: bool) -> None:
    from autotune.bench import sampling, throughput

    device, weights = backends.current().device, "real" if real else "random"
    if as_json:
        setting = {"model": name, "weights": weights, "cached_tokens": SHORT_CONTEXT}
        output.print_json({"device": asdict(device), **setting, "results": records})
        return
    print(f"{device}: {name} through mlx-lm's generators, with {weights} weights")
    headers = [
        "job",
        "strategy",
        "tokens/s",
        "speed-up",
        "95% interval",
        "tuned calls",
        "logit error",
    ]
    titles = {way: sampling.TITLES[strategy] for strategy, way in throughput.JSON_NAMES.items()}
    rows = (_model_row(record, titles[record["way"]]) for record in records)
    output.print_table([*headers, "greedy text"], rows, right=range(2, len(headers)))
    if not real and not all(record["same_text"] for record in records):
        output.note("random weights leave the likeliest tokens nearly tied, so text parts early")
    if not any(record["tuned"] for record in records):
        output.tell("No call in these steps ran a tuned kernel; `show --model` says why.")


def _model_row(record: output.Record, strategy: str) -> list[str]:
    figure = output.rate(record["tokens_per_second"])
    if record["way"] == "stock":
        size = record["cached_tokens" if record["job"] == "long" else "m"]
        return [str(Job(record["job"], size)), strategy, figure, *[""] * 5]
    same, error = record["same_tokens"], record["logit_error"]
    return [
        "",
        strategy + ", replayed" * (record["replayed"] and record["way"] == "tuned"),
        figure,
        f"{record['speedup']:.2f}x",
        f"{record['low']:.2f} to {record['high']:.2f}",
        f"{record['tuned']} of {record['tuned'] + record['fallback']}",
        "not finite" if error is None else f"{error:.2g}",
        "same" if record["same_text"] else f"differs at token {same + 1}",
    ]
