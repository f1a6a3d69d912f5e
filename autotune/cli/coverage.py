"""`show --model`: what a model will get on this machine."""

from collections import Counter
from collections.abc import Mapping

from autotune import backends
from autotune.bench import sampling
from autotune.cli import output, stored
from autotune.cli.racing import Traced
from autotune.dispatch.table import Choice, Table
from autotune.lm import verdicts
from autotune.lm.model_hook import MOST_TOKENS
from autotune.ops.problem import Problem, Record
from autotune.results import STOCK, State, Strategy
from autotune.workloads import steps
from autotune.workloads.steps import Step

_PROMPT = max(steps.STEPS)
_SHOWN = ((1, 1), (1, 4), (4, 1))
_SHARES = ("tuned", "stock_is_best", "left")


def describe(model: Traced) -> Record:
    backend = backends.current()
    table = stored.dispatch_table(backend)
    shown = [s for s in model.trace.plain if s[:2] in _SHOWN and s.cached == steps.SHORT]
    shown += [s for s in model.trace.plain if s.m == _PROMPT]
    shown += [s for s in model.trace.plain if s.m == 1 and s.cached > steps.SHORT]
    choices = [table.choose(problem) for problem in model.trace.calls]
    left = [choice for choice in choices if _standing(choice) == "left"]
    return {
        "model": model.name,
        "steps": [_step(model, step, table) for step in shown],
        "problems": {name: sum(_standing(c) == name for c in choices) for name in _SHARES},
        "left": dict(Counter(choice.reason for choice in left).most_common()),
        "notes": model.trace.notes,
    }


def _standing(choice: Choice) -> str:
    if choice.tuned:
        return "tuned"
    entry = choice.winner
    current = entry and entry.state is State.CONFIRMED and not stored.why_stale(entry)
    return "stock_is_best" if entry and current and entry.config == STOCK else "left"


def _step(model: Traced, step: Step, table: Table) -> Record:
    short = step.tokens <= MOST_TOKENS
    verdict = verdicts.nearest(table.verdicts, model.fingerprint, *step[:2]) if short else None
    # A verdict's rates hold only for the step that was raced.
    raced = verdict and (verdict.batch, verdict.tokens, steps.SHORT) == step[:3]
    rates = dict(verdict.rates) if verdict and raced else {}
    way = verdict.way if verdict else None if short else Strategy.TUNED
    return {
        "batch": step.batch,
        "tokens": step.tokens,
        "cached_tokens": step.cached,
        "way": way,
        "tokens_per_second": rates.get(way) if way else None,
        "stock_tokens_per_second": rates.get(Strategy.STOCK),
        **_shares(model.trace.plain[step], table),
    }


def _shares(calls: Mapping[Problem, int], table: Table) -> dict[str, float]:
    work = dict.fromkeys(_SHARES, 0.0)
    for problem, count in calls.items():
        work[_standing(table.choose(problem))] += count * problem.cost
    return {name: part / (sum(work.values()) or 1) for name, part in work.items()}


def print_description(found: Record) -> None:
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
    if step["cached_tokens"] > steps.SHORT:
        name = f"decode after {step['cached_tokens']:,}"
    elif step["tokens"] > 1:
        name = ("prompt of {:,}" if step["tokens"] == _PROMPT else "verify {} tokens").format(
            step["tokens"]
        )
    else:
        name = f"batch of {step['batch']}" if step["batch"] > 1 else "decode"
    rates = (step[key] for key in ("tokens_per_second", "stock_tokens_per_second"))
    return [
        name,
        sampling.TITLES[step["way"]] if step["way"] else "not raced yet",
        *(output.rate(rate) if rate else "" for rate in rates),
        *(f"{step[share]:.0%}" for share in _SHARES),
    ]
