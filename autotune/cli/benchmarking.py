"""The `bench` command."""

from collections.abc import Sequence
from dataclasses import asdict
from statistics import geometric_mean

from autotune import backends, locations
from autotune.cli import inspecting, options, output, selection
from autotune.errors import AutotuneError
from autotune.problem import Problem
from autotune.runtime import dispatch, explanation, patching
from autotune.runtime.table import local_file
from autotune.store.location import is_url
from autotune.store.records import problem_from_dict
from autotune.workloads.shapes import parse_ms

_MODEL_MS = "1,4"
_DIFFERENCES = ("logit_error", "logit_largest")


def bench(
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
    db: options.Database = None,
    as_json: options.Json = False,
) -> None:
    """Time what dispatch would run beside stock MLX. With no shapes, time every stored problem."""
    from autotune.bench import host_cost, products
    from autotune.search import rig
    from autotune.search.lab import Lab
    from autotune.search.worker import Failure

    kind = selection.Kind(
        dtype, layout, bits, group_size, mode, batch, bias, activation, residual, precision, group
    )
    selection.check_model(kind, model, fuse)
    if model is not None:
        if shapes or workload or preset:
            raise AutotuneError("--model times whole steps, and takes no shapes of its own")
        _bench_model(model, kind, parse_ms(_MODEL_MS if m is None else m), fuse, as_json)
        return
    problems = list(selection.workload(kind, shapes, workload, preset, m))
    problems = problems or _stored_problems()
    table = dispatch.current_table()
    # Problems that differ only in M share their weights on the device.
    problems.sort(key=lambda problem: (problem.kind, problem.n, problem.k, problem.m))
    with output.progress_bar() as progress, Lab(rig.for_backend(), progress) as lab:
        try:
            records = list(products.run(lab, table, problems))
        except Failure as failure:
            raise AutotuneError(f"the benchmark failed ({failure})") from None
        ceilings = lab.ceilings
    costs = host_cost.measure(table)
    device = backends.current().device
    if as_json:
        figures = {"ceilings": asdict(ceilings), "host_us": costs, "results": records}
        output.print_json({"device": asdict(device), **figures})
        return
    print(
        f"{device}: copy {ceilings.bandwidth / 1e9:,.0f} GB/s, "
        f"{ceilings.flops / 1e9:,.0f} GFLOP/s. "
        f"Times include the chain's link, {ceilings.launch_us:.1f} us."
    )
    output.print_results(records)
    _print_summary(records)
    print("\nHost cost of building one call")
    unit = costs[host_cost.BASELINE]
    rows = ([name, f"{cost:.1f}", f"{cost / unit:.1f}x"] for name, cost in costs.items())
    output.print_table(["call", "us", "ratio"], rows, right=range(1, 3))


def _stored_problems() -> list[Problem]:
    """Every problem that dispatch knows. With none, the error says why."""
    table = inspecting.stored_table(backends.current())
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
        speedups.setdefault(problem_from_dict(record).kind, []).append(record["speedup"])
    for kind, values in speedups.items():
        print(f"{kind}: geometric mean {geometric_mean(values):.2f}x, least {min(values):.2f}x")
    if any(record["bound"] == "launch" for record in records):
        print(f"Where the limit reads launch, {explanation.ADVICE['launch']}.")


def _bench_model(name: str, kind: selection.Kind, ms: list[int], fuse: bool, as_json: bool) -> None:
    from autotune.bench import steps

    with output.progress_bar() as progress:
        progress(f"loading {name}", 0)
        model, real = steps.load(name, kind.dtype, kind.quantization)
        if fuse and (note := patching.mark(model)):
            output.tell(f"Note: {note}.")
        records = list(steps.run(model, ms, fuse, progress))
    device, weights = backends.current().device, "real" if real else "random"
    if as_json:
        setting = {"model": name, "weights": weights, "cached_tokens": steps.CACHED_TOKENS}
        output.print_json({"device": asdict(device), **setting, "results": records})
        return
    print(f"{device}: one step of {name}, {weights} weights, {steps.CACHED_TOKENS} cached tokens")
    headers = ["M", "way", "step ms", "graph ms", "speed-up", "95% interval"]
    headers += ["tuned", "fallback", "logit error", "largest", "same top token"]
    output.print_table(headers, map(_step_row, records), right=range(2, len(headers)))
    if not any(record["tuned"] for record in records):
        output.tell("No product of these steps has a winner; `tune --model` searches for them.")


def _step_row(record: output.Record) -> list[str]:
    row = [
        str(record["m"]),
        record["way"],
        f"{record['step_ms']:,.2f}",
        f"{record['graph_ms']:.2f}",
    ]
    if record["way"] == "stock":
        return row + [""] * 7
    return [
        *row,
        f"{record['speedup']:.2f}x",
        f"{record['low']:.2f} to {record['high']:.2f}",
        *(str(record[key]) for key in ("tuned", "fallback")),
        *("not finite" if record[key] is None else f"{record[key]:.2g}" for key in _DIFFERENCES),
        f"{record['same_top']} of {record['m']}",
    ]
