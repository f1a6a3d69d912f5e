"""Writes the report with which a program under `mlx-autotune run` ends."""

from collections import Counter
from collections.abc import Collection, Iterable

from autotune.dispatch import dispatcher
from autotune.dispatch.state import REPLAYED, Counts
from autotune.dispatch.table import Choice, Table
from autotune.ops.problem import Problem
from autotune.patching import recording
from autotune.results import STOCK, Strategy, Verdict

RUN_AND_TUNE = "Next: run it once with `mlx-autotune run --tune`, which tunes what it lacks."
_MOST_LISTED = 5


def lines(
    counts: Counts,
    steps: Counter[str],
    verdicts: Collection[Verdict] = (),
    advice: str = RUN_AND_TUNE,
) -> list[str]:
    """Give the share that ran tuned, the measured gain and the next step, and then the details."""
    if not (sum(recording.totals(counts)) or steps):
        return ["the program made no matrix product"]
    table = dispatcher.current_table()
    untuned, reasons = _missed(counts, table)
    told = _gains(verdicts)
    if untuned and not table.disabled:
        told.append(advice)
    elif steps and not (verdicts or table.disabled):
        told.append("Next: `mlx-autotune tune --model MODEL` measures this model's gain.")
    told += _steps(steps)
    if untuned:
        heaviest = sorted(untuned.items(), key=lambda item: -item[1] * item[0].cost)
        why = "" if table.entries else f" ({table.absent})"
        told.append(f"Untuned, with the most work first{why}:")
        told += _listed((f"{p}{' (ran unfused)' * bool(p.parts)}", n) for p, n in heaviest)
    if reasons:
        told += ["Left to MLX:", *_listed(reasons.most_common())]
    return [_share(counts), *(f"  {line}" for line in told)]


def _share(counts: Counts) -> str:
    """Weigh each call by its problem's cost. The cost of a call with no problem is not known."""
    tuned, fallback = recording.totals(counts)
    known = [(p, tally) for p, tally in counts.items() if isinstance(p, Problem)]
    won = sum(p.cost * tally.tuned for p, tally in known)
    left = sum(p.cost * (tally.fallback - tally.unfused) for p, tally in known if not p.parts)
    percent = min(round(100 * won / (won + left)), 99) if left else 100 * bool(won)
    return f"{percent}% of the work ran tuned ({tuned:,} of {tuned + fallback:,} calls)"


def _gains(verdicts: Collection[Verdict]) -> list[str]:
    """Give what each model's race measured, for the smallest step that the program made."""
    smallest = sorted(verdicts, key=lambda v: (v.batch * v.tokens, v.context), reverse=True)
    told = []
    for name, verdict in {verdict.name: verdict for verdict in smallest}.items():
        rates = dict(verdict.rates)
        if verdict.way is Strategy.STOCK:
            told.append(f"{name}: stock MLX won its race.")
        elif (ours := rates.get(verdict.way)) and (theirs := rates.get(Strategy.STOCK)):
            speeds = f"{ours:,.0f} tokens a second against {theirs:,.0f}"
            told.append(f"{name}: {ours / theirs:.2f}x stock when it was raced here, {speeds}.")
    return told


def _steps(steps: Counter[str]) -> list[str]:
    if not steps:
        return ["No step of a language model was seen, so none was replayed."]
    others = [(why, count) for why, count in steps.most_common() if why != REPLAYED]
    return [f"{steps[REPLAYED]:,} of {steps.total():,} model steps were replayed", *_listed(others)]


def _listed(counted: Iterable[tuple[str, int]]) -> list[str]:
    rows = list(counted)
    if rest := rows[_MOST_LISTED:]:
        rows[_MOST_LISTED:] = [(f"{len(rest):,} more", sum(count for _, count in rest))]
    return [f"{count:>10,} x {what}" for what, count in rows]


def _missed(counts: Counts, table: Table) -> tuple[Counter[Problem], Counter[str]]:
    """Split the untuned calls into those that tuning can help, and the others by their reason."""
    untuned: Counter[Problem] = Counter()
    reasons: Counter[str] = Counter()
    for counted, tally in counts.items():
        if not tally.fallback:
            continue
        if isinstance(counted, str):
            reasons[counted] += tally.fallback
        elif (choice := table.choose(counted)).winner is None:
            untuned[counted] = tally.fallback
        elif not counted.parts:
            reasons[_why_not(choice)] += tally.fallback
    return untuned, reasons


def _why_not(choice: Choice) -> str:
    """Say why calls went to MLX although their problem has an entry."""
    if choice.eager:
        return "their winner cannot serve this call, or was stored after it"
    if choice.tuned:
        return "their winner saves less than a call of it costs the host"
    best = choice.winner and choice.winner.config == STOCK
    return "stock MLX won their search" if best else choice.reason
