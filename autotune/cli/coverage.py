"""Says what a model will get on this machine, for `show --model` and the end of `tune --model`."""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from autotune import backends, locations
from autotune.bench import buffer_limits, sampling
from autotune.bench.jobs import Job
from autotune.bench.plan import ModelPlan
from autotune.cli import output, stored
from autotune.cli.selection import Selection
from autotune.dispatch.table import Choice, Table
from autotune.families.staleness import trusted
from autotune.lm import verdicts
from autotune.lm.model_hook import MOST_TOKENS
from autotune.ops.append.problem import Append
from autotune.ops.problem import Problem, Record
from autotune.results import STOCK, Strategy, Verdict
from autotune.search.outcome import Outcome, Reason
from autotune.workloads import Workload, steps
from autotune.workloads.steps import Step

if TYPE_CHECKING:
    from autotune.store.database import Store

_PROMPT = max(steps.STEPS)
_SHOWN = ((1, 1), (1, 4), (4, 1))
_SHARES = ("tuned", "stock_is_best", "left")


def print_summary(
    store: "Store",
    selection: Selection,
    plans: Sequence[ModelPlan],
    calls: Workload,
    outcomes: Sequence[Outcome],
    train: bool,
    verbose: bool,
) -> None:
    """Print tokens a second before and after, what is left to do, and the command to run."""
    device = backends.current().device
    known, races = store.verdicts(device), 0
    entries = {entry.problem.key: entry for entry in store.entries(device)}
    for plan in plans:
        if found := plan.verdicts(known):
            print(f"\nTokens a second of {plan.name}")
            _print_rates(found, verbose)
        races += len(plan.unraced(known, entries)) + bool(buffer_limits.unraced(plan, known))
    asked = {problem.key for problem in calls}
    ended = {o.problem.key: o for o in outcomes if o.problem.key in asked}
    faster = sum(bool(o.entry and o.entry.config != STOCK) for o in ended.values())
    print(f"\n{output.counted(faster, 'problem has', 'problems have')} a faster kernel than MLX's.")
    if big := sum(o.reason is Reason.TOO_BIG for o in ended.values()):
        print(f"Too large to tune here: {output.counted(big, 'problem')}; --verbose says why.")
    done = sum(
        bool(o.entry) or o.reason in (Reason.TOO_BIG, Reason.NEEDLESS) for o in ended.values()
    )
    counts = {"problem": len(asked) - done, "race": races}
    if left := " and ".join(output.counted(count, name) for name, count in counts.items() if count):
        print(f"Left to do: {left}. The same command carries on.")
    else:
        print("Nothing is left to do.")
    print(f"To use the results:\n  {shlex.join(_run_command(store, selection, plans, train))}")


def _print_rates(found: Mapping[Job, Verdict], verbose: bool) -> None:
    each = sampling.strategies() if verbose else []

    def row(job: Job, verdict: Verdict) -> list[str]:
        rates = dict(verdict.rates)
        before, after = rates[Strategy.STOCK], rates[verdict.way]
        figures = [str(job), output.rate(before), output.rate(after), f"{after / before:.2f}x"]
        others = [output.rate(rates[strategy]) if strategy in rates else "" for strategy in each]
        return [*figures, *others, sampling.TITLES[verdict.way] * verbose]

    headers = ["", "before", "after", "speed-up", *(sampling.TITLES[strategy] for strategy in each)]
    rows = (row(*item) for item in found.items())
    output.print_table([*headers, "will run as"], rows, right=range(1, len(headers)))


def _run_command(
    store: "Store", selection: Selection, plans: Sequence[ModelPlan], train: bool
) -> list[str]:
    spec, words = selection.specs()[0], ["mlx-autotune", "run"]
    if store.path and store.path != locations.default_database():
        words += ["--db", str(store.path)]
    words += ["--", "mlx_lm.lora" if train else "mlx_lm.generate"]
    words += ["--model", "CONVERTED_MODEL" if spec.converted else spec.name]
    if train:
        return [*words, "--train", "--data", "YOUR_DATA"]
    kv_bits = max((job.kv_bits or 0 for plan in plans[:1] for job in plan.jobs), default=0)
    given = {"--adapter-path": spec.adapter, "--kv-bits": kv_bits}
    words += [word for name, value in given.items() if value for word in (name, str(value))]
    return [*words, "--prompt", "Hello"]


def describe(plan: ModelPlan) -> Record:
    """Give each kind of step's verdict and tuned share, and why any problem is left."""
    table = stored.dispatch_table(backends.current())
    choices = {problem: table.choose(problem) for problem in plan.trace.calls}
    settled = [c.winner for c in choices.values() if c.winner and _standing(c) != "left"]
    needless = plan.needless(table.verdicts, settled)
    skipped = {
        p.key for p, choice in choices.items() if _standing(choice) == "left" and needless(p)
    }
    counted = [choice for problem, choice in choices.items() if problem.key not in skipped]
    left = [choice for choice in counted if _standing(choice) == "left"]
    # With --kv-bits, a step over a quantized cache is shown in place of the plain one.
    kinds = {step[:3]: step for step in plan.trace.plain}.values()
    shown = [s for s in kinds if s[:2] in _SHOWN and s.cached == steps.SHORT]
    shown += [s for s in kinds if s.m == _PROMPT]
    shown += [s for s in kinds if s.m == 1 and s.cached > steps.SHORT]
    return {
        "model": plan.name,
        "steps": [_step(plan, step, table, skipped) for step in shown],
        "problems": {name: sum(_standing(c) == name for c in counted) for name in _SHARES},
        "left": dict(Counter(choice.reason for choice in left).most_common()),
        "notes": plan.trace.notes,
    }


def _standing(choice: Choice) -> str:
    if choice.tuned:
        return "tuned"
    entry = trusted(choice.winner, backends.current())
    return "stock_is_best" if entry and entry.config == STOCK else "left"


def _step(plan: ModelPlan, step: Step, table: Table, skipped: set[str]) -> Record:
    short, known = step.tokens <= MOST_TOKENS, (table.verdicts, plan.fingerprints, step.kv_bits)
    verdict = verdicts.followed(*known, *step[:3]) if short else None
    # A verdict's rates hold only for its own size of step, and for a context like its own.
    raced = verdict and (verdict.batch, verdict.tokens) == step[:2]
    alike = verdict and (verdict.context > steps.SHORT) == (step.cached > steps.SHORT)
    rates = dict(verdict.rates) if verdict and raced and alike else {}
    strategy = verdict.way if verdict else None if short else Strategy.TUNED
    run = plan.trace.plain[step]
    if strategy and strategy.replays:
        run = _as_replayed(run, plan)
    calls = {problem: count for problem, count in run.items() if problem.key not in skipped}
    return {
        "batch": step.batch,
        "tokens": step.tokens,
        "cached_tokens": step.cached,
        "way": strategy,
        "tokens_per_second": rates.get(strategy) if strategy else None,
        "stock_tokens_per_second": rates.get(Strategy.STOCK),
        **_shares(calls, table),
    }


def _as_replayed(calls: Workload, plan: ModelPlan) -> Counter[Problem]:
    """Put the attention that a replay runs in place of the model's own."""
    appending = {p.attention.key: p for p in plan.trace.calls if isinstance(p, Append)}
    found = Counter[Problem]()
    for problem, count in calls.items():
        twin = problem.as_replayed
        found[appending.get(twin.key, twin).at(twin.size)] += count
    return found


def _shares(calls: Mapping[Problem, int], table: Table) -> dict[str, float]:
    work = dict.fromkeys(_SHARES, 0.0)
    for problem, count in calls.items():
        work[_standing(table.choose(problem))] += count * problem.cost
    return {name: part / (sum(work.values()) or 1) for name, part in work.items()}


def print_description(found: Record) -> None:
    """Print what `describe` found."""
    print(f"{found['model']} on {backends.current().device}")
    headers = ["step", "runs as", "tokens/s", "stock's", "work tuned", "stock is best", "left"]
    output.print_table(headers, map(_row, found["steps"]), right=range(2, len(headers)))
    counts = found["problems"]
    print(
        f"Of its {output.counted(sum(counts.values()), 'problem')}, {counts['tuned']} have a "
        f"faster kernel, and stock MLX is best for {counts['stock_is_best']}."
    )
    for reason, count in found["left"].items():
        print(f"  {count} left: {reason}")
    for note in found["notes"]:
        print(f"  Always left to MLX: {note}")
    if counts["left"] or any(step["way"] is None for step in found["steps"]):
        begun = counts["tuned"] or counts["stock_is_best"]
        print(f"`tune --model`, with the same options, {'carries on' if begun else 'tunes it'}.")


def _row(step: Record) -> list[str]:
    size, cached = step["batch"] * step["tokens"], step["cached_tokens"]
    kind = "batch" if step["batch"] > 1 else {1: "decode", _PROMPT: "prompt"}.get(size, "verify")
    job = Job("long", cached) if cached > steps.SHORT else Job(kind, size)
    rates = (step[key] for key in ("tokens_per_second", "stock_tokens_per_second"))
    return [
        str(job),
        sampling.TITLES[step["way"]] if step["way"] else "not raced yet",
        *(output.rate(rate) if rate else "" for rate in rates),
        *(f"{step[share]:.0%}" for share in _SHARES),
    ]
