"""Verifies and times candidates. It runs in the child process, where a crash is cheap."""

import contextlib
import random
import timeit
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import median
from typing import Any

import mlx.core as mx

from autotune import stock
from autotune.backends import cuda, launch
from autotune.dispatch import transforms
from autotune.errors import AutotuneError
from autotune.measure import calibration, confirmation, inputs, timing
from autotune.measure.child_process import ChildProcess, Failure
from autotune.measure.confirmation import Confirmation, Race, Rival
from autotune.measure.harness import Harness
from autotune.measure.inputs import Inputs
from autotune.ops import accuracy
from autotune.ops import registry as operations
from autotune.ops.accuracy import WrongResult
from autotune.ops.ceilings import Ceilings
from autotune.ops.operation import Call
from autotune.ops.problem import Problem, weights_of
from autotune.results import STOCK, Config, Status

_TRIAL_ROUNDS = 3
_RANKING_ROUNDS = 5
# One sample this many times the best so far cannot be noise on a would-be winner.
_CLEAR_LOSER = 2.0
# A call this long averages out its own noise.
_LONG_CALL_US = 5000.0
# One stall can triple a sample of calls this short, so it takes two to show a clear loser.
_SHORT_CALL_US = 100.0
# A read-only stream may beat a copy's bandwidth, but not by this much.
_UNDER_FLOOR = 0.6


@dataclass(frozen=True, slots=True)
class Measurement:
    error: float
    time_us: float
    stock_us: float


class Measurer:
    """Holds one problem's arrays at a time, so that its trials share them."""

    def __init__(self, harness: Harness) -> None:
        self._harness = harness
        self._held: Inputs | None = None
        self._calls: dict[tuple[Problem, Config, bool], Call] = {}
        self._samplers: dict[timing.Contender, timing.Sampler] = {}

    def release(self) -> None:
        """Give back the memory of the last problem's arrays."""
        self._held = None
        self._calls.clear()
        self._samplers.clear()
        mx.clear_cache()

    def ceilings(self) -> Ceilings:
        return self._harness.ceilings(self._harness.backend)

    def compile(self, problem: Problem, config: Config, in_graph: bool = False) -> None:
        """Fill the disk cache. This touches no device, so many processes may do it at once.

        With `in_graph`, each kernel is also compiled as a CUDA graph launches it.
        """
        family, operation = self._harness.family(config.family), operations.of(problem)
        plan = family.plan(top := problem.compiled, config.params, self._harness.backend)
        if in_graph:
            with launch.collecting(launch.dry_run) as launches:
                plan(operation.unflatten(top, operation.signature.zeros(top)))
            for kernel in (each.kernel for each, _ in launches):
                assert isinstance(kernel, cuda.Kernel)
                cuda.in_graph(kernel)

    def run_stock(self, problem: Problem) -> None:
        """Run stock once, so that MLX compiles whatever it needs into its own disk cache."""
        call, operands = self._call(problem, STOCK), operations.of(problem).inputs(problem, 0, None)
        # Timing compiles the call, and MLX then builds a kernel for its elementwise steps.
        mx.eval((stock.compile(call) if problem.traceable else call)(*operands.arrays))

    def rehearse(self, problem: Problem) -> None:
        """Have MLX compile all that tuning the problem needs: inputs, reference and hard cases."""
        for size in {problem.size, *problem.size_range}:
            self.run_stock(problem.at(size))
        operation = operations.of(problem)
        call, operands = operation.stock_call(problem), operation.inputs(problem, 0, None)
        for case in (operands, *dict(operation.hard_cases(problem, operands)).values()):
            # Stock may be less accurate than a candidate has to be.
            with contextlib.suppress(WrongResult):
                operation.verify(problem, case, call(*case.arrays))

    def estimate(self, problem: Problem, most_flops: float) -> float:
        """Time one call of stock in seconds, scaled up from a smaller size if it is large."""
        small = problem
        # An operation may have a least size, and then the problem is its own probe.
        with contextlib.suppress(AutotuneError):
            small = problem.at(max(1, int(problem.size * min(1, most_flops / problem.flops))))
        arrays, call = operations.of(small).inputs(small, 0, None).arrays, self._call(small, STOCK)
        # The first call also makes the arrays.
        seconds = min(timeit.repeat(lambda: mx.eval(call(*arrays)), number=1, repeat=2))
        return seconds * problem.flops / small.flops

    def baseline(self, problem: Problem) -> float:
        """Time stock, in microseconds."""
        sampler = self._trial_sampler(problem, STOCK)
        timing.warm_up(self._harness.backend, sampler)
        return sampler()

    def verify(self, problem: Problem, config: Config) -> float:
        """Verify at both ends of the range, on misaligned views and on hard cases.

        Returns the worst error.
        """
        return self._verify_in_full(self._ends(problem), config)

    def trial(
        self, problem: Problem, config: Config, best: float, ceilings: Ceilings
    ) -> Measurement:
        """Verify, then time beside stock. `best` is the least share of stock's time so far."""
        held, theirs = self._inputs(problem), self._trial_sampler(problem, STOCK)
        error = _verified(held, self._call(problem, config, poison=True))
        samplers = {config: self._trial_sampler(problem, config), STOCK: theirs}
        timing.warm_up(held.backend, theirs)
        samples = timing.interleave(samplers, 1)
        cutoff = min(_CLEAR_LOSER * min(best, 1) * samples[STOCK][0], _LONG_CALL_US)
        if cutoff <= samples[config][0] < _SHORT_CALL_US:
            samples[config] = [min(samples[config][0], samplers[config]())]
        if samples[config][0] < cutoff:
            for name, more in timing.interleave(samplers, _TRIAL_ROUNDS - 1).items():
                samples[name] += more
        time_us, stock_us = median(samples[config]), median(samples[STOCK])
        floor_us = ceilings.memory_us(problem)
        # If stock is under the floor too, it is the floor that was measured badly.
        if held.past_cache and time_us < _UNDER_FLOOR * floor_us <= stock_us:
            detail = f"it took {time_us:.1f} us, and its bytes need {floor_us:.1f} us"
            raise Failure(Status.UNDER_FLOOR, detail)
        return Measurement(error, time_us, stock_us)

    def rank(self, problem: Problem, configs: Sequence[Config]) -> list[Config]:
        """Sort finalists by fresh samples, since the best of many trials is partly luck."""
        samplers = {config: self._trial_sampler(problem, config) for config in configs}
        timing.warm_up(self._harness.backend, samplers[configs[0]])
        samples = timing.interleave(samplers, _RANKING_ROUNDS)
        return sorted(configs, key=lambda config: median(samples[config]))

    def confirm(
        self,
        problem: Problem,
        config: Config,
        parts: Sequence[Config],
        seconds: float,
        replayed: bool = False,
    ) -> Confirmation:
        """Verify in full, then race every form that this candidate would replace.

        `parts` are the winners of the problem's unfused parts. A `replayed` problem is raced as a
        replayed step runs it, and so is a fused one, which runs nowhere else.
        """
        ends = self._ends(problem)
        error = self._verify_in_full(ends, config)
        rivals = [
            Rival(f"stock at {end.problem.size_text}", end, self._call(end.problem, STOCK))
            for end in ends
        ]
        if any(part != STOCK for part in parts):
            assemble = operations.of(problem).assemble
            assert assemble is not None
            unfused = assemble(problem, list(map(self._call, problem.parts, parts)))
            launches = len(parts) + bool(getattr(problem, "norm", None))
            rivals.append(Rival("the unfused form", ends[0], unfused, launches))
        bare = replayed or bool(problem.parts) or problem.wins_a_tie
        ours = timing.Contender(config, self._call(problem, config), bare=bare)
        return confirmation.against(rivals, ours, self._timer, seconds, error)

    def compare(self, problem: Problem, config: Config, rounds: int, **how: Any) -> Race:
        """Race for a fixed number of rounds, for a benchmark."""
        theirs, ours = (self._sampler(problem, each, **how) for each in (STOCK, config))
        timing.warm_up(self._harness.backend, theirs)
        return confirmation.compare(theirs, ours, float("inf"), looks=(rounds,))

    def _inputs(self, problem: Problem) -> Inputs:
        if self._held and self._held.problem == problem:
            return self._held
        if self._held and weights_of(problem) == weights_of(self._held.problem):
            self._calls.clear()
            self._samplers.clear()
            self._held = self._held.at(problem.size)
        else:
            # The last problem's arrays go first: both may not fit.
            self.release()
            self._held = inputs.build(problem, self._harness.backend, random.getrandbits(31))
        return self._held

    def _ends(self, problem: Problem) -> list[Inputs]:
        """List the problem's inputs, then those of each end of its range that differs from it."""
        held = self._inputs(problem)
        return [held, *map(held.at, sorted({*problem.size_range} - {problem.size}))]

    def _call(self, problem: Problem, config: Config, poison: bool = False) -> Call:
        if (key := (problem, config, poison)) not in self._calls:
            self._calls[key] = self._new_call(*key)
        return self._calls[key]

    def _new_call(self, problem: Problem, config: Config, poison: bool) -> Call:
        if config == STOCK:
            return operations.of(problem).baseline(problem, self._harness.backend)
        backend = replace(self._harness.backend, poison=poison)
        plan = self._harness.family(config.family).plan(problem.compiled, config.params, backend)
        return transforms.compiled(problem, plan, backend.target)

    def _verify_in_full(self, ends: Sequence[Inputs], config: Config) -> float:
        held, problem = ends[0], ends[0].problem
        call, operation = self._call(problem, config, poison=True), operations.of(problem)
        errors = [_verified(end, call) for end in ends]
        if not self._harness.family(config.family).aligned_as_stock:
            errors.append(_verified(held, call, misaligned=True))
        for name, case in operation.hard_cases(problem, held.operands):
            try:
                errors.append(operation.verify(problem, case, call(*case.arrays)))
            except WrongResult as error:
                raise WrongResult(f"with {name}, {error}") from None
        return max(errors)

    def _sampler(self, problem: Problem, config: Config, **how: Any) -> timing.Sampler:
        """Get a config's sampler. `how` holds options of a `Contender`."""
        held = self._inputs(problem)
        return self._timer(held, timing.Contender(config, self._call(problem, config), **how))

    def _timer(self, given: Inputs, contender: timing.Contender) -> timing.Sampler:
        """Make a sampler, or reuse one, since making it takes as long as many samples."""
        if given is not self._held:
            return self._new_sampler(given, contender)
        if contender not in self._samplers:
            self._samplers[contender] = self._new_sampler(given, contender)
        return self._samplers[contender]

    def _new_sampler(self, given: Inputs, contender: timing.Contender) -> timing.Sampler:
        sampler, problem = self._harness.timer(given, contender), given.problem
        if contender.config != STOCK:
            return sampler
        setup_us = operations.of(problem).setup_us(problem, given.backend)
        return lambda: sampler() + setup_us

    def _trial_sampler(self, problem: Problem, config: Config) -> timing.Sampler:
        return self._sampler(problem, config, on_device=True, bare=True)


def in_a_child(harness: Harness, wake: bool = True) -> ChildProcess[Measurer]:
    """Make the process for a measurer. With `wake` it opens the device as soon as it starts."""
    variables = {
        # A search builds many distinct graphs on purpose.
        "MLX_ENABLE_CACHE_THRASHING_CHECK": "0",
        # BLAS threads that spin after the reference would be timed along with the candidate.
        "OPENBLAS_THREAD_TIMEOUT": "4",
    }
    if tf32 := harness.backend.environment.tf32:
        variables["MLX_ENABLE_TF32"] = str(int(tf32 == "on"))
    return ChildProcess(partial(_set_up, harness, wake), variables)


def _set_up(harness: Harness, wake: bool, progress: object) -> Measurer:
    if harness.backend.target == mx.cpu:
        mx.set_default_device(mx.cpu)
    if harness.backend.simulated:
        # A simulator needs its inputs' values, which a trace does not have.
        mx.disable_compile()
    if wake and harness.backend.target == mx.gpu:
        # Whatever goes wrong here does so again in the first request, which reports it.
        with contextlib.suppress(Exception):
            calibration.wake(harness.backend)
    return Measurer(harness)


def _verified(held: Inputs, call: Call, misaligned: bool = False) -> float:
    """Verify one call on new activations, and return its error."""
    problem, operands = held.problem, held.fresh(random.getrandbits(31))
    given = accuracy.misaligned(operands.arrays) if misaligned else operands.arrays
    return operations.of(problem).verify(problem, operands, call(*given))
