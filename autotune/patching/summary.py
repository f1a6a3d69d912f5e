"""The few lines with which `mlx-autotune run` ends."""

from collections import Counter

from autotune.dispatch import dispatcher
from autotune.dispatch.table import Choice
from autotune.ops.problem import Problem
from autotune.patching import recording
from autotune.results import STOCK

_MOST_LISTED = 5


def _why_not(choice: Choice) -> str:
    """Why calls went to MLX although their problem has an entry."""
    if choice.tuned:
        return "their winner came later, or does not fit the call"
    best = choice.winner and choice.winner.config == STOCK
    return "stock MLX won their search" if best else choice.reason


def lines(counts: recording.Counts, fuse: bool) -> list[str]:
    """How many calls were tuned, and which of the others matter most."""
    tuned, fallback = recording.totals(counts)
    if not tuned + fallback:
        return ["the program made no matrix product"]
    told = [f"{tuned:,} of {tuned + fallback:,} products ran tuned"]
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
        told.append(f"  Untuned, by calls times cost ({known.absent}):")
        told += [
            f"  {untuned[p]:>10,} x {p}{' (ran unfused)' if p.parts else ''}"
            for p in heaviest[:_MOST_LISTED]
        ]
        if len(heaviest) > _MOST_LISTED:
            told.append(f"  and {len(heaviest) - _MOST_LISTED} more.")
        told.append("  To tune them: `run --record FILE`, then `tune --workload FILE`.")
    if reasons:
        told.append("  Left to MLX:")
        told += [f"  {calls:>10,} x {why}" for why, calls in reasons.most_common(_MOST_LISTED)]
    if fuse and not any(isinstance(s, Problem) and s.parts for s in counts):
        told.append("  --fuse recognised no block that it could fuse, and left the model alone.")
    return told
