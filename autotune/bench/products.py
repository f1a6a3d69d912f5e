"""Times each problem's kernel beside stock MLX, and what a call costs the host."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from timeit import timeit
from typing import Any

from autotune.dispatch.table import Choice, Table
from autotune.dispatch.tuned import tuned_matmul, tuned_quantized_matmul
from autotune.measure import dependency, inputs, timing
from autotune.measure.confirmation import Race
from autotune.measure.measurer import Measurer
from autotune.measure.session import Session
from autotune.ops.formats import Quantization
from autotune.ops.matmul.operands import random_operands
from autotune.ops.matmul.problem import Matmul
from autotune.ops.problem import Problem
from autotune.results import STOCK, Config

# Long enough for chains of 48 products, and for the wait that ends a sample not to show.
_SAMPLE_SECONDS = 0.012
_ROUNDS = 9

BASELINE = "x @ w.T"
_HOST_CALLS, _HOST_ROUNDS = 500, 15
_UNTUNED = Matmul(4, 4099, 4096)


def run(session: Session, table: Table, problems: Sequence[Problem]) -> Iterator[dict[str, Any]]:
    """Yield a record for each problem. An untuned one times stock twice, which shows the noise."""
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
            called = config if choice.eager else STOCK
            race = _compare(session, problem, called, limit, on_device=False)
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
            "note": _note(choice),
        }


def _note(choice: Choice) -> str:
    if choice.tuned and not choice.eager:
        return "only in replayed steps"
    return "" if choice.winner else "not tuned"


def _compare(
    session: Session, problem: Problem, config: Config, limit: float, on_device: bool
) -> Race:
    how = {"seconds": _SAMPLE_SECONDS, "on_device": on_device}
    return session.call(_ROUNDS * limit, Measurer.compare, problem, config, _ROUNDS, **how)


def host_costs(table: Table) -> dict[str, float]:
    """Time building one call, in microseconds: `x @ w.T`, and each wrapper's miss and hit."""
    operands = random_operands(_UNTUNED, 0)
    x, w = operands.x, operands.weights[0].values
    calls: dict[str, Callable[[], object]] = {BASELINE: lambda: x @ w.T}
    tuned = (c.winner.problem for c in table.choices.values() if c.winner and c.eager)
    winners = [problem for problem in tuned if isinstance(problem, Matmul)]
    for name, packing in (("tuned_matmul", None), ("tuned_quantized_matmul", Quantization())):
        miss = replace(_UNTUNED, quantization=packing)
        while miss.key in table.choices:
            miss = replace(miss, n=miss.n + 1)
        calls[f"{name}, miss"] = _call(miss)
        alike = (p for p in winners if p.op == miss.op and p.layout == "nt" and p.batch == 1)
        if hit := next(alike, None):
            calls[f"{name}, hit"] = _call(hit)

    def sampler(call: Callable[[], object]) -> timing.Sampler:
        return lambda: timeit(call, number=_HOST_CALLS) / _HOST_CALLS * 1e6

    samples = timing.interleave({name: sampler(call) for name, call in calls.items()}, _HOST_ROUNDS)
    return {name: sorted(taken)[_HOST_ROUNDS // 2] for name, taken in samples.items()}


def _call(problem: Matmul) -> Callable[[], object]:
    operands = random_operands(problem, 0)
    x, (w, scales, biases, *_) = operands.x, operands.weights[0]
    if (packing := problem.quantization) is None:
        return lambda: tuned_matmul(x, w.T)
    group_size, bits, mode = packing.group_size, packing.bits, packing.mode
    return lambda: tuned_quantized_matmul(x, w, scales, biases, True, group_size, bits, mode)
