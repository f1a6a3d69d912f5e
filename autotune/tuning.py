"""`autotune.tune`. Its imports wait for the call, to keep Optuna and SQLAlchemy off dispatch."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from autotune.dispatch import dispatcher
from autotune.errors import AutotuneError
from autotune.ops.problem import Problem


def tune(
    problems: Iterable[Any],
    *,
    budget: float | None = None,
    trials: int | None = None,
    retune: bool = False,
) -> list[dict[str, Any]]:
    """Search for each problem, store the results, and dispatch through them from now on.

    Args:
        problems: Each is "MxNxK", (m, n, k), or a mapping with the columns of a workload file,
            such as {"m": 4, "n": 4096, "k": 4096, "dtype": "float16", "bits": 4}.
        budget: Seconds for all of them. A later call carries on where this one stopped.
        trials: Trials for each problem, in spaces too large to enumerate.
        retune: Search again for problems that are tuned already.

    Returns:
        An entry for each problem, as `mlx-autotune tune --json` prints them.
    """
    from autotune.measure import harness
    from autotune.measure.session import Session
    from autotune.search import outcome, schedule, tuner
    from autotune.store.database import open_store
    from autotune.workloads.rows import as_problem

    if isinstance(problems, str | Mapping | Problem):
        problems = [problems]
    if not isinstance(problems, Iterable):
        raise AutotuneError(f"problems must be a list, not {type(problems).__name__}")
    workload = Counter(map(as_problem, problems))
    effort = schedule.Effort(budget, trials, retune)
    try:
        with Session(harness.for_backend()) as session, open_store() as store:
            found = tuner.tune(session, store, workload, effort)
            return [outcome.as_record(each) for each in found if not each.between]
    finally:
        dispatcher.reload()
