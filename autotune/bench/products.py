"""Times what dispatch would run beside stock MLX, product by product."""

from collections.abc import Iterator, Sequence
from typing import Any

from autotune.problem import STOCK, Config, Problem
from autotune.regions.classifier import classify
from autotune.runtime.table import Table
from autotune.search import links, stage
from autotune.search.lab import Lab
from autotune.search.racing import Race
from autotune.search.workbench import Workbench
from autotune.store.records import problem_to_dict

# Long enough for chains of 48 products, and for the wait that ends a sample not to show.
_SAMPLE_SECONDS = 0.012
_ROUNDS = 9


def run(lab: Lab, table: Table, problems: Sequence[Problem]) -> Iterator[dict[str, Any]]:
    """A record for each problem. An untuned one races stock against itself, and shows the noise."""
    for problem in problems:
        stage.check_fits(problem, lab.backend)
    lab.warm(problems)
    ceilings = lab.ceilings
    for index, problem in enumerate(problems):
        choice = table.choose(problem)
        config = choice.winner.config if choice.winner and choice.tuned else STOCK
        lab.done = index / len(problems)
        lab.say(f"{problem}: timing {config.family}")
        with lab.device():
            _, limit = lab.prepare(problem)
            race = _compare(lab, problem, config, limit, on_device=False)
            device = {}
            if links.has_clock(lab.backend) and not problem.extended:
                alone = _compare(lab, problem, config, limit, on_device=True)
                device = {"device_stock_us": alone.baseline_us, "device_us": alone.candidate_us}
        yield {
            **problem_to_dict(problem),
            "region": classify(problem.m, problem.n, problem.k).value,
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


def _compare(lab: Lab, problem: Problem, config: Config, limit: float, on_device: bool) -> Race:
    how = {"seconds": _SAMPLE_SECONDS, "on_device": on_device}
    return lab.worker.call(_ROUNDS * limit, Workbench.compare, problem, config, _ROUNDS, **how)
