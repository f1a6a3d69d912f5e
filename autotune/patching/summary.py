"""The few lines with which `mlx-autotune run` ends."""

from collections import Counter

from autotune.dispatch import dispatcher
from autotune.dispatch.state import REPLAYED
from autotune.dispatch.table import Choice
from autotune.ops.problem import Problem
from autotune.patching import recording
from autotune.results import STOCK

RECORD_THEN_TUNE = "To tune them: `run --record FILE`, then `tune --workload FILE`."
_MOST_LISTED = 5


def _why_not(choice: Choice) -> str:
    """Why calls went to MLX although their problem has an entry."""
    if choice.eager:
        return "their winner cannot serve this call, or was stored after it"
    best = choice.winner and choice.winner.config == STOCK
    return "stock MLX won their search" if best else choice.reason


def lines(
    counts: recording.Counts, steps: Counter[str], advice: str = RECORD_THEN_TUNE
) -> list[str]:
    """How many calls were tuned and steps replayed, and which of the others matter most."""
    tuned, fallback = recording.totals(counts)
    if not (tuned + fallback or steps):
        return ["the program made no matrix product"]
    return [
        f"{tuned:,} of {tuned + fallback:,} products ran tuned",
        *_steps(steps),
        *_missed(counts, advice),
    ]


def _steps(steps: Counter[str]) -> list[str]:
    if not steps:
        return []
    told = [f"  {steps[REPLAYED]:,} of {steps.total():,} model steps were replayed"]
    others = steps - Counter({REPLAYED: steps[REPLAYED]})
    told += [f"  {count:>10,} x {why}" for why, count in others.most_common(_MOST_LISTED)]
    if steps[REPLAYED] or not dispatcher.recording:
        told.append("  A step's products are not counted again when it is replayed or left to MLX.")
    return told


def _missed(counts: recording.Counts, advice: str) -> list[str]:
    told = []
    known = dispatcher.current_table()
    missed = Counter({subject: t.fallback for subject, t in counts.items() if t.fallback})
    reasons = Counter({s: calls for s, calls in missed.items() if isinstance(s, str)})
    untuned: dict[Problem, int] = {}
    for problem, calls in missed.items():
        if isinstance(problem, Problem):
            choice = known.choose(problem)
            if choice.winner is None:
                untuned[problem] = calls
            elif not problem.parts:
                reasons[_why_not(choice)] += calls
    if untuned:
        heaviest = sorted(untuned, key=lambda problem: -untuned[problem] * problem.cost)
        why = "" if known.entries else f" ({known.absent})"
        told.append(f"  Untuned, with the most work first{why}:")
        told += [
            f"  {untuned[p]:>10,} x {p}{' (ran unfused)' if p.parts else ''}"
            for p in heaviest[:_MOST_LISTED]
        ]
        if len(heaviest) > _MOST_LISTED:
            told.append(f"  and {len(heaviest) - _MOST_LISTED} more.")
        told += [] if known.disabled else [f"  {advice}"]
    if reasons:
        told.append("  Left to MLX:")
        told += [f"  {calls:>10,} x {why}" for why, calls in reasons.most_common(_MOST_LISTED)]
    return told
