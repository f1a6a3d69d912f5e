"""Turns finalists into a result: a winner, "stock is best", or nothing on a noisy run."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace

from autotune.families.staleness import trusted
from autotune.measure.child_process import Failure
from autotune.measure.confirmation import Confirmation
from autotune.measure.measurer import Measurement, Measurer
from autotune.measure.session import Session
from autotune.measure.statistics import Decision
from autotune.ops.problem import Problem
from autotune.results import STOCK, Config, Entry, State, Status, Trial
from autotune.search.outcome import Outcome, Reason

# A confirmation verifies up to four times and runs up to five races.
_TRIALS_IN_A_CONFIRMATION = 10
_MOST_RACED = 3
_LEAST_RACE_SECONDS, _MOST_RACE_SECONDS = 0.5, 5.0


class Judge:
    """Keeps one problem's trials as they end, and says what they come to.

    Attributes:
        trials: Those of this turn. Each is also handed to `on_trial` as it ends.
    """

    def __init__(
        self,
        session: Session,
        problem: Problem,
        parts: Sequence[Entry | None],
        on_trial: Callable[[Trial], None] | None = None,
        earlier: Sequence[Trial] = (),
        replayed: bool = False,
    ) -> None:
        self._session, self._problem = session, problem
        entries = (trusted(entry, session.backend) for entry in parts)
        self._parts = [entry.config if entry else STOCK for entry in entries]
        self._on_trial, self._earlier, self._replayed = on_trial, earlier, replayed
        self._confirmations: dict[Config, Confirmation] = {}
        self._machine_fault: Failure | None = None
        self._dear: set[str] = set()
        self.trials: list[Trial] = []

    @property
    def host_bound(self) -> bool:
        """Whether a candidate was the faster, but cost the host more than it saved."""
        return bool(self._dear)

    def record(self, config: Config, result: Measurement | Failure) -> None:
        """Record a trial, unless the machine was at fault: the next run then tries it again."""
        backend, problem = self._session.backend, self._problem
        source = self._session.harness.digest(problem, config)
        trial = Trial(backend.device, backend.environment, problem, config, source, Status.OK)
        if isinstance(result, Measurement):
            trial = replace(trial, **asdict(result))
        elif result.transient:
            self._machine_fault = result
            return
        else:
            trial = replace(trial, status=result.status, detail=result.detail)
        self.trials.append(trial)
        if self._on_trial:
            self._on_trial(trial)

    def decide(
        self, finalists: Sequence[Config], stock_us: float, limit: float, seconds: float
    ) -> Outcome:
        """Confirm finalists in order until one wins. Each race may take about `seconds`."""
        seconds = min(max(seconds, _LEAST_RACE_SECONDS), _MOST_RACE_SECONDS)
        problem, notes, raced, noisy = self._problem, [], 0, False
        for config in finalists:
            # A family's configs all cost the host the same.
            if config.family in self._dear and config not in self._confirmations:
                continue
            rewrite = not self._session.harness.family(config.family).sources
            if rewrite and set(self._parts) == {config}:
                # A rewrite fuses nothing, so this would be a race between two copies of one thing.
                notes.append(f"{config.family} is what the unfused form runs")
                break
            try:
                result = self._confirm(config, limit, seconds)
            except Failure as failure:
                self.record(config, failure)
                notes.append(f"{config.family} failed ({failure})")
                continue
            if result.decision is Decision.WIN:
                winner = self._winner(config, result)
                return Outcome(problem, Reason.TUNED, entry=winner, new=winner)
            stock_us, noisy = result.race.baseline_us, result.decision is Decision.NOISY
            notes += filter(None, [result.note])
            self._dear.update([config.family] * result.host_bound)
            raced += 1
            # Slower finalists will not beat stock where this one did not, or show through noise.
            if noisy or not result.note or raced == _MOST_RACED:
                break
        if noisy:
            return Outcome(problem, Reason.NOISY)
        if self._machine_fault:
            return Outcome(problem, Reason.MACHINE_FAULT, self._machine_fault.detail)
        entry = self._stock(stock_us)
        note = next(iter(notes), "") or self._failures()
        return Outcome(problem, Reason.TUNED, note, entry, entry)

    def close(self, outcome: Outcome, kept: Entry | None) -> Outcome:
        """Finish the outcome. Without a new result, `kept` stands unless it has just failed."""
        kernels = self._kernel_trials()
        if kernels and all(trial.status is not Status.OK for trial in kernels):
            outcome = Outcome(self._problem, Reason.KERNELS_FAILED, self._failures())
        failed = {trial.config for trial in self.trials if trial.status is not Status.OK}
        if kept and not outcome.new:
            if kept.config in failed:
                outcome = replace(outcome, entry=None, new=replace(kept, state=State.STALE))
            else:
                outcome = replace(outcome, entry=kept)
        return replace(outcome, trials=tuple(self.trials))

    def _kernel_trials(self) -> list[Trial]:
        """List the last trial of each kernel, from this run or an earlier one."""
        last = {trial.config: trial for trial in (*self._earlier, *self.trials)}
        family = self._session.harness.family
        return [trial for config, trial in last.items() if family(config.family).sources]

    def _failures(self) -> str:
        kernels = self._kernel_trials()
        failed = [trial for trial in kernels if trial.status is not Status.OK]
        if not failed:
            return ""
        counts = Counter(trial.status for trial in failed).most_common()
        example = next(trial for trial in failed if trial.status is counts[0][0])
        kinds = ", ".join(f"{count} {status}" for status, count in counts)
        return (
            f"{len(failed)} of {len(kernels)} kernels failed ({kinds}); "
            f"{example.config.family}: {example.detail}"
        )

    def _confirm(self, config: Config, limit: float, seconds: float) -> Confirmation:
        session, problem = self._session, self._problem
        if config not in self._confirmations:
            session.say(f"{problem}: confirming {config.family}")
            limit = _TRIALS_IN_A_CONFIRMATION * limit + 5 * seconds
            self._confirmations[config] = session.call(
                limit, Measurer.confirm, problem, config, self._parts, seconds, self._replayed
            )
        return self._confirmations[config]

    def _stock(self, stock_us: float) -> Entry:
        session, problem = self._session, self._problem
        return Entry(
            session.backend.device,
            session.backend.environment,
            problem,
            STOCK,
            source="",
            state=State.CONFIRMED,
            stock_us=stock_us,
            tuned_us=stock_us,
            speedup=1.0,
            low=1.0,
            high=1.0,
            floor_us=session.ceilings.floor_us(problem),
            bound=session.ceilings.bound(problem, stock_us),
        )

    def _winner(self, config: Config, result: Confirmation) -> Entry:
        session, problem, race = self._session, self._problem, result.race
        family = session.harness.family(config.family)
        return replace(
            self._stock(race.baseline_us),
            config=config,
            source=session.harness.digest(problem, config),
            tuned_us=race.baseline_us / race.gain.middle,
            speedup=race.gain.middle,
            low=race.gain.low,
            high=race.gain.high,
            bound=session.ceilings.bound(problem, race.candidate_us),
            error=result.error,
            scratch_bytes=family.scratch_bytes(problem.compiled, config.params),
        )
