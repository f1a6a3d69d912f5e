"""Times what dispatch would run beside stock MLX, product by product."""

from collections.abc import Iterator, Sequence
from typing import Any

from autotune.dispatch.table import Table
from autotune.measure import dependency, inputs
from autotune.measure.comparing import Race
from autotune.measure.measurer import Measurer
from autotune.measure.session import Session
from autotune.ops.problem import Problem
from autotune.results import STOCK, Config

# Long enough for chains of 48 products, and for the wait that ends a sample not to show.
_SAMPLE_SECONDS = 0.012
_ROUNDS = 9


def run(session: Session, table: Table, problems: Sequence[Problem]) -> Iterator[dict[str, Any]]:
    """A record for each problem. An untuned one races stock against itself, and shows the noise."""
    for problem in problems:
        inputs.check_fits(problem, session.backend)
    session.warm(problems)
    ceilings = session.ceilings
    for index, problem in enumerate(problems):
        choice = table.choose(problem)
        config = choice.winner.config if choice.winner and choice.tuned else STOCK
        session.done = index / len(problems)
        session.say(f"{problem}: timing {config.family}")
        with session.device():
            _, limit = session.prepare(problem)
            race = _compare(session, problem, config, limit, on_device=False)
            device = {}
            if dependency.has_clock(session.backend) and problem.traceable:
                alone = _compare(session, problem, config, limit, on_device=True)
                device = {"device_stock_us": alone.baseline_us, "device_us": alone.candidate_us}
        yield {
            **problem.to_record(),
            "region": problem.region,
            "kernel": config.family,
            "params": config.params,
            "stock_us": race.baseline_us,
            "tuned_us": race.candidate_us,
            "speedup": race.gain.middle,
            "low": race.gain.low,
            "high": race.gain.high,
            **device,
            "floor_us": ceilings.floor_us(problem),
            "bound": ceilings.bound(problem, race.candidate_us),
            "note": "" if choice.winner else "not tuned",
        }


def _compare(
    session: Session, problem: Problem, config: Config, limit: float, on_device: bool
) -> Race:
    how = {"seconds": _SAMPLE_SECONDS, "on_device": on_device}
    return session.call(_ROUNDS * limit, Measurer.compare, problem, config, _ROUNDS, **how)
