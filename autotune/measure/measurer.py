"""Everything that touches a candidate. It runs in the child process, where a crash is cheap."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import median
from typing import Any

import mlx.core as mx

from autotune.dispatch import transforms
from autotune.measure import comparing, dependency, inputs, statistics, timing
from autotune.measure.comparing import Race
from autotune.measure.harness import Harness
from autotune.measure.inputs import Inputs
from autotune.measure.statistics import Decision
from autotune.ops import accuracy
from autotune.ops import registry as operations
from autotune.ops.accuracy import WrongResult
from autotune.ops.ceilings import Ceilings
from autotune.ops.operation import Call
from autotune.ops.problem import Problem
from autotune.results import STOCK, Config

_TRIAL_ROUNDS = 3
_RANKING_ROUNDS = 5
# One sample this many times the best so far cannot be noise on a would-be winner.
_CLEAR_LOSER = 2.0
# A read-only stream may beat a copy's bandwidth, but not by this much.
_UNDER_FLOOR = 0.6
_TOLERATED_LOSS = 0.97


class UnderFloor(ArithmeticError):
    """A time that the memory bus does not allow: a measuring fault, or work left undone."""


@dataclass(frozen=True, slots=True)
class Measurement:
    error: float
    time_us: float
    stock_us: float


@dataclass(frozen=True, slots=True)
class Confirmation:
    """`race` is against stock at the problem's own M. `note` names any other race that it lost."""

    verdict: Decision
    race: Race
    error: float
    note: str = ""


class Measurer:
    """Holds one problem's arrays at a time, so that its trials share them."""

    def __init__(self, harness: Harness) -> None:
        self._harness = harness
        self._stage: Inputs | None = None
        self._stock: timing.Sampler | None = None

    def ceilings(self) -> Ceilings:
        return self._harness.ceilings(self._harness.backend)

    def compile(self, problem: Problem, config: Config) -> None:
        """Fill the disk cache. This touches no device, so many workers may do it at once."""
        self._call(problem, config)

    def run_stock(self, problem: Problem) -> None:
        """Run stock once, so that MLX compiles whatever it needs into its own disk cache."""
        mx.eval(self._call(problem, STOCK)(*operations.of(problem).inputs(problem, 0, None).arrays))

    def baseline(self, problem: Problem) -> float:
        """Stock's time."""
        return self._stock_sampler(problem)()

    def verify(self, problem: Problem, config: Config) -> float:
        """The worst error at both ends of the range, on misaligned views and on hard cases."""
        errors = [self._verify(staged, config) for staged in self._ends(problem)]
        staged, operation = self._staged(problem), operations.of(problem)
        errors.append(self._verify(staged, config, misaligned=True))
        call = self._call(problem, config, poison=True)
        for name, case in operation.hard_cases(problem, staged.operands):
            try:
                errors.append(operation.verify(problem, case, call(*case.arrays)))
            except WrongResult as error:
                raise WrongResult(f"with {name}, {error}") from None
        return max(errors)

    def trial(
        self, problem: Problem, config: Config, best_us: float, ceilings: Ceilings
    ) -> Measurement:
        staged, stock = self._staged(problem), self._stock_sampler(problem)
        error = self._verify(staged, config)
        samplers = {config: self._sampler(staged, config, on_device=True), STOCK: stock}
        samples = timing.interleave(samplers, 1)
        if samples[config][0] < _CLEAR_LOSER * min(best_us, samples[STOCK][0]):
            for name, more in timing.interleave(samplers, _TRIAL_ROUNDS - 1).items():
                samples[name] += more
        time_us, stock_us = median(samples[config]), median(samples[STOCK])
        floor_us = ceilings.memory_us(problem)
        # If stock is under the floor too, it is the floor that was measured badly.
        if staged.past_cache and time_us < _UNDER_FLOOR * floor_us <= stock_us:
            raise UnderFloor(f"it took {time_us:.1f} us, and its bytes need {floor_us:.1f} us")
        return Measurement(error, time_us, stock_us)

    def rank(self, problem: Problem, configs: Sequence[Config]) -> list[Config]:
        """Finalists, fastest first, by fresh samples: the best of many trials is partly luck."""
        staged = self._staged(problem)
        samplers = {config: self._sampler(staged, config, on_device=True) for config in configs}
        samples = timing.interleave(samplers, _RANKING_ROUNDS)
        return sorted(configs, key=lambda config: median(samples[config]))

    def confirm(
        self, problem: Problem, config: Config, parts: Sequence[Config], seconds: float
    ) -> Confirmation:
        """Verify in full, then race every form that this candidate would replace.

        `parts` are the winners of the problem's unfused parts.
        """
        error = self.verify(problem, config)
        staged, *ends = self._ends(problem)
        ours, theirs = self._contender(problem, config), self._contender(problem, STOCK)
        main = self._race(staged, theirs, ours, seconds)
        if main.verdict is not Decision.WIN:
            return Confirmation(main.verdict, main, error)
        rivals = [
            (f"stock at {end.problem.size_text}", end, self._contender(end.problem, STOCK))
            for end in ends
        ]
        if any(part != STOCK for part in parts):
            calls = list(map(self._call, problem.parts, parts))
            assemble = operations.of(problem).assemble
            assert assemble is not None
            assembled = timing.Contender(STOCK, assemble(problem, calls))
            rivals.append(("the unfused form", staged, assembled))
        for name, where, rival in rivals:
            race = self._race(where, rival, self._contender(where.problem, config), seconds)
            if race.verdict is not Decision.WIN:
                note = f"{config.family} did not beat {name}"
                return Confirmation(race.verdict, main, error, note)
        if self._loses_uncompiled(staged, config, main):
            note = f"{config.family} costs the host more than it saves"
            return Confirmation(Decision.STOCK, main, error, note)
        return Confirmation(Decision.WIN, main, error)

    def compare(self, problem: Problem, config: Config, rounds: int, **how: Any) -> Race:
        """A race of fixed length with long samples, for a benchmark."""
        staged = self._staged(problem)
        theirs, ours = (self._sampler(staged, each, **how) for each in (STOCK, config))
        return comparing.race(theirs, ours, float("inf"), looks=(rounds,))

    def _race(
        self, staged: Inputs, rival: timing.Contender, ours: timing.Contender, seconds: float
    ) -> Race:
        """By the host's clock. For a fused problem, the device's own clock breaks a tie."""
        timer = partial(self._harness.timer, staged)
        race = comparing.race(timer(rival), timer(ours), seconds)
        # A compiled chain pays for the wrapper's rules by the array, hiding the launches saved.
        # A group may even lose by it: groups run in mlx-lm's blocks, which are not compiled.
        tied = race.gain.high >= _TOLERATED_LOSS or len(staged.problem.parts) > 1
        clocked = staged.problem.parts and dependency.has_clock(staged.backend)
        if race.verdict is not Decision.WIN and tied and clocked:
            theirs, mine = (timer(each._replace(on_device=True)) for each in (rival, ours))
            return comparing.race(theirs, mine, seconds)
        return race

    def _loses_uncompiled(self, staged: Inputs, config: Config, main: Race) -> bool:
        # No wrapper costs the host a millisecond.
        if main.baseline_us - main.candidate_us > 1000:
            return False
        samplers = {each: self._sampler(staged, each, compiled=False) for each in (STOCK, config)}
        samples = timing.interleave(samplers, statistics.LEAST_ROUNDS)
        return statistics.ratio(samples[STOCK], samples[config]).high < _TOLERATED_LOSS

    def _staged(self, problem: Problem) -> Inputs:
        if self._stage and self._stage.problem == problem:
            return self._stage
        self._stock = None
        if self._stage and problem.same_weights(self._stage.problem):
            self._stage = self._stage.at(problem.size)
        else:
            # The last problem's arrays go first: both may not fit.
            self._stage = None
            mx.clear_cache()
            self._stage = inputs.build(problem, self._harness.backend, random.getrandbits(31))
        return self._stage

    def _ends(self, problem: Problem) -> list[Inputs]:
        """The problem itself, then the ends of its range that differ from it."""
        staged = self._staged(problem)
        return [staged, *(staged.at(m) for m in sorted({*problem.size_range} - {problem.size}))]

    def _call(self, problem: Problem, config: Config, poison: bool = False) -> Call:
        if config == STOCK:
            return operations.of(problem).stock_call(problem)
        backend = replace(self._harness.backend, poison=poison)
        plan = self._harness.family(config.family).plan(problem.compiled, config.params, backend)
        return transforms.compiled(problem, plan, backend.target)

    def _verify(self, staged: Inputs, config: Config, misaligned: bool = False) -> float:
        problem, operands = staged.problem, staged.fresh(random.getrandbits(31))
        call = self._call(problem, config, poison=True)
        given = accuracy.misaligned(operands.arrays) if misaligned else operands.arrays
        return operations.of(problem).verify(problem, operands, call(*given))

    def _contender(self, problem: Problem, config: Config) -> timing.Contender:
        return timing.Contender(config, self._call(problem, config))

    def _sampler(self, staged: Inputs, config: Config, **how: Any) -> timing.Sampler:
        """`how` holds options of a `Contender`."""
        return self._harness.timer(staged, self._contender(staged.problem, config)._replace(**how))

    def _stock_sampler(self, problem: Problem) -> timing.Sampler:
        staged = self._staged(problem)
        self._stock = self._stock or self._sampler(staged, STOCK, on_device=True)
        return self._stock
