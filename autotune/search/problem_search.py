"""Searches one problem: its neighbours' winners first, and the whole study if they lose."""

import contextlib
import math
from collections.abc import Callable, Iterable
from functools import cached_property, partial

from autotune.families.staleness import trusted
from autotune.measure import dependency, inputs
from autotune.measure.child_process import Failure
from autotune.measure.measurer import Measurement, Measurer
from autotune.measure.session import OutOfTime, Session
from autotune.ops.problem import Problem
from autotune.results import STOCK, Config, Trial
from autotune.search import hints
from autotune.search.confirming import Judge
from autotune.search.effort import GRACE_SECONDS
from autotune.search.heat import HeatWatch
from autotune.search.order import Tier
from autotune.search.outcome import Outcome, Reason
from autotune.search.schedule import Turn

# In the large spaces: with nothing to go by, with a lent winner, and where little can be gained.
_TRIALS, _TRIALS_FROM_A_WINNER, _FEW_TRIALS = 44, 24, 12
# A search may end after so many trials with no gain: for one token, and for more.
_DECODING_PATIENCE, _PATIENCE = 12, 7
# Asked ahead, and so compiled together. More would learn less from the results before them.
AHEAD = 8
_FINALISTS = 6
# How many finalists are timed again, and how far behind the fastest they may be. By a device's own
# clock that costs next to nothing, and it undoes a trial in which another process slowed stock.
_RANKED, _RANKED_BY_A_CLOCK = (3, 1.1), (5, 1.5)
# Shares of stock's time: one that will win its race, and one that need not be raced.
_WINNING, _LOSING = 0.8, 2.0
# The rest of a problem's share is kept for confirmation.
_SEARCH_SHARE = 0.7
# Stock's calls in one trial with its warm-up, and in confirming one size.
_CALLS_TO_TRY, _CALLS_TO_CONFIRM = 8, 12


class Skipped(Exception):
    """The problem cannot be tuned here and now. Its arguments are a `Reason` and its detail."""


class ProblemSearch:
    """Runs one problem's turn. It measures through the session, and touches no store."""

    def __init__(
        self, session: Session, turn: Turn, on_trial: Callable[[Trial], None] | None
    ) -> None:
        self._session, self._turn, self._problem = session, turn, turn.problem
        self._earlier = earlier = list(filter(self._still_holds, turn.trials))
        self.judge = Judge(session, turn.problem, turn.parts, on_trial, earlier, turn.replayed)
        self.kept = trusted(turn.stored, session.backend)
        self._study = hints.study_of(session.harness, turn.problem, turn.hints)
        for trial in earlier:
            if not (turn.effort.retune and trial.time_us):
                self._study.tell(trial.config, hints.share_of_stock(trial))
        # Trials after the entry are those of a search that was cut short.
        cut_short = self.kept and any(trial.created > self.kept.created for trial in earlier)
        self._done_before = bool(self.kept) and not (cut_short or turn.effort.retune)
        self._end = session.clock() + turn.left
        # Trials taken while stock had drifted. They are recorded only if they cannot be repeated.
        self._hot: dict[Config, Measurement] = {}

    def run(self) -> Outcome:
        """Search. Raises `Skipped`, `OutOfTime`, or a `Failure` if stock itself cannot run."""
        try:
            return self._search()
        finally:
            self._record_hot()

    def _search(self) -> Outcome:
        turn, known, study = self._turn, self._turn.hints, self._study
        already = Outcome(self._problem, Reason.ALREADY_TUNED)
        insisted = (turn.effort.trials and not turn.between) or (
            turn.effort.retune and not known.lender
        )
        if (known.lender or known.shipped) and not insisted:
            if self._done_before:
                return already
            if configs := hints.short_list(study, self._problem, known):
                self._try_few(configs)
                if study.ranking() and self._is_settled(outcome := self._decide()):
                    return outcome
        trials = turn.effort.trials or self._trials_allowed()
        if not self._try_many(trials) and self._done_before:
            return already
        outcome = self._decide()
        if outcome.new and outcome.new.config == STOCK and not self.judge.host_bound:
            if self._survey(lambda: study.unsurveyed(trials)):
                outcome = self._decide()
            if outcome.new and outcome.new.config == STOCK and study.unsurveyed(trials):
                return Outcome(self._problem, Reason.HURRIED)
        return outcome

    def _trials_allowed(self) -> int:
        known = self._turn.hints
        if known.lender and known.lender.config == STOCK:
            return _FEW_TRIALS
        if self._turn.tier is Tier.UNREPLAYED and known.others:
            return _FEW_TRIALS
        if not known.lent:
            return _TRIALS
        rare = self._turn.tier in (Tier.FEW_TOKENS, Tier.MANY_TOKENS)
        return _FEW_TRIALS if rare else _TRIALS_FROM_A_WINNER

    def _is_settled(self, outcome: Outcome) -> bool:
        """Tell whether a search could add nothing. No kernel cures noise or slow launches."""
        if entry := outcome.new:
            stock_shipped = self._turn.hints.shipped == STOCK
            slow_launches = entry.bound == "launch" or self.judge.host_bound
            return entry.config != STOCK or stock_shipped or slow_launches or self._stays_unfused
        return outcome.reason is Reason.NOISY

    @property
    def _stays_unfused(self) -> bool:
        """Whether the band's search found that fusing gains nothing."""
        lender = self._turn.hints.lender
        return bool(self._problem.parts and lender and lender.config == STOCK)

    def _still_holds(self, trial: Trial) -> bool:
        """Tell whether an earlier trial ran the same source in the same software."""
        harness = self._session.harness
        known = any(family.name == trial.config.family for family in harness.families)
        same_software = known and trial.environment == harness.backend.environment
        return same_software and harness.digest(trial.problem, trial.config) == trial.source

    @cached_property
    def _prepared(self) -> tuple[float, float, float]:
        """Stock's time, a trial's time limit, and when the problem's share for searching ends."""
        session, problem = self._session, self._problem
        if cause := inputs.why_too_big(problem, session.backend) or _why_too_long(session, problem):
            raise Skipped(Reason.TOO_BIG, cause)
        if self._study.empty:
            return *session.prepare(problem, unrivalled=True), 0.0
        if self._turn.effort.budget:
            self._check_time(session.estimate(problem))
        stock_us, limit = session.prepare(problem)
        self._check_time(stock_us / 1e6)
        # Making the arrays is no time for trials, however long it took.
        return stock_us, limit, session.clock() + _SEARCH_SHARE * self._turn.share

    @cached_property
    def _heat(self) -> HeatWatch:
        return HeatWatch(self._session, self._problem, *self._prepared[:2])

    def _check_time(self, stock_seconds: float) -> None:
        needed = _CALLS_TO_TRY * stock_seconds + self._confirming_seconds(stock_seconds)
        # The second is well within what a run may overrun by.
        if needed > (left := max(0, self._end - self._session.clock())) + 1:
            detail = f"it needs at least {needed:,.0f} s, and {left:,.0f} s were left"
            raise Skipped(Reason.TOO_SLOW, detail)

    def _confirming_seconds(self, stock_seconds: float) -> float:
        problem = self._problem
        sizes = {problem.size, *problem.size_range}
        return _CALLS_TO_CONFIRM * stock_seconds * sum(sizes) / problem.size

    def _try_few(self, configs: Iterable[Config]) -> None:
        waiting = [config for config in configs if config not in self._study.shares]
        while waiting and not (self._past_share() and self._is_winning()):
            if not self._try_one(waiting, self._end + GRACE_SECONDS):
                raise OutOfTime

    def _try_many(self, trials: int) -> bool:
        """Run the study for the problem's share, and say whether it had anything to try."""
        study, compilers = self._study, self._session.compilers
        if not (waiting := study.ask(self._wanted(), trials)):
            return False
        compilers.ahead((self._problem, config) for config in study.opening)

        def refill() -> None:
            waiting.extend(study.ask(max(0, self._wanted() - len(waiting)), trials))

        while waiting and not self._past_share():
            with self._session.meanwhile(refill):
                if not self._try_one(waiting, self._prepared[2]):
                    break
            if not waiting:
                refill()
        # Past its share it goes on only to see every family, and not the rewrites once it wins.
        self._survey(lambda: self._unsurveyed(trials))
        return True

    def _wanted(self) -> int:
        """Count the configs to have in hand, which is none once the search has levelled off.

        Only on a chip with shipped results are the hints good enough to trust that.
        """
        turn = self._turn
        insisted = turn.effort.trials or turn.effort.retune
        if insisted or not turn.hints.shipped_families or not self._is_winning():
            return AHEAD
        patience = _DECODING_PATIENCE if turn.tier is Tier.ONE_TOKEN else _PATIENCE
        return max(0, min(AHEAD, patience - self._study.since_gain()))

    def _survey(self, untried: Callable[[], list[Config]]) -> bool:
        """Try these while there would still be time to confirm one, and say whether any was."""
        until = self._end - self._confirming_seconds(self._prepared[0] / 1e6)
        before = len(self._study.shares)
        while self._session.clock() < until and (waiting := untried()):
            self._try_one(waiting, until)
        return len(self._study.shares) > before

    def _unsurveyed(self, trials: int) -> list[Config]:
        family, winning = self._session.harness.family, self._is_winning()
        return [
            c for c in self._study.unsurveyed(trials) if family(c.family).sources or not winning
        ]

    def _past_share(self) -> bool:
        """Tell whether the time for trials is over. The first trial is always allowed."""
        return self._session.clock() > self._prepared[2] and bool(self.judge.trials or self._hot)

    def _best(self) -> float:
        return min((share for _, share in self._study.ranking()), default=math.inf)

    def _is_winning(self) -> bool:
        return self._best() < _WINNING

    def _try_one(self, waiting: list[Config], until: float = math.inf) -> bool:
        """Take out whichever is compiled first, and try it. False if none is by `until`."""
        session, problem, share_ends = self._session, self._problem, self._prepared[2]
        seconds = until - session.clock()
        if not (job := session.compilers.first_ready([(problem, c) for c in waiting], seconds)):
            return False
        waiting.remove(config := job[1])
        session.say(f"{problem}: trial {len(self._study.shares) + 1}, {config.family}")
        result = self._measure(config)
        if isinstance(result, Measurement) and self._heat.has_drifted(result.stock_us):
            self._hot[config] = result
            self._heat.wait(share_ends)
        else:
            self.judge.record(config, result)
        while self._hot and self._heat.cool and session.clock() < share_ends:
            result = self._measure(config := next(iter(self._hot)))
            del self._hot[config]
            self.judge.record(config, result)
            if isinstance(result, Measurement) and self._heat.has_drifted(result.stock_us):
                self._heat.stop_waiting()
        return True

    def _measure(self, config: Config) -> Measurement | Failure:
        """Run one trial, and tell the study how it went."""
        session, problem, limit = self._session, self._problem, self._prepared[1]
        if not session.child.running:
            # Making the arrays again after a crash is not the next candidate's time.
            session.prepare(problem)
        try:
            best, ceilings = self._best(), session.ceilings
            # The record needs the digest, which is cached.
            with session.meanwhile(partial(session.harness.digest, problem, config)):
                result = session.call(limit, Measurer.trial, problem, config, best, ceilings)
        except Failure as failure:
            self._study.tell(config, None)
            return failure
        self._study.tell(config, result.time_us / result.stock_us)
        return result

    def _record_hot(self) -> None:
        while self._hot:
            self.judge.record(config := next(iter(self._hot)), self._hot.pop(config))

    def _decide(self) -> Outcome:
        stock_us, limit, _ = self._prepared
        self._record_hot()
        seen = len(self.judge.trials)
        finalists = self._finalists(limit)
        outcome = self.judge.decide(
            finalists, stock_us, limit, self._turn.share * (1 - _SEARCH_SHARE)
        )
        for failed in self.judge.trials[seen:]:
            self._study.tell(failed.config, None)
        return outcome

    def _finalists(self, limit: float) -> list[Config]:
        """List the fastest few configs. After a long search the close ones are timed again."""
        # A trial is no surer than stock's own time was steady, so noise raises the bar for a loser.
        trials = (*self._earlier, *self.judge.trials)
        stock = [self._prepared[0], *(trial.stock_us for trial in trials if trial.stock_us)]
        losing = math.inf if self._problem.wins_a_tie else _LOSING * max(stock) / min(stock)
        ranking = [pair for pair in self._study.ranking()[:_FINALISTS] if pair[1] < losing]
        configs = [config for config, _ in ranking]
        clocked = dependency.has_clock(self._session.backend)
        count, behind = _RANKED_BY_A_CLOCK if clocked else _RANKED
        close = [config for config, share in ranking[:count] if share <= behind * ranking[0][1]]
        if len(close) > 1 and len(self._study.shares) > (2 if clocked else _FINALISTS):
            # Whichever of them failed will fail again when it is confirmed, alone.
            with contextlib.suppress(Failure):
                close = self._session.call(len(close) * limit, Measurer.rank, self._problem, close)
        return close + configs[len(close) :]


def _why_too_long(session: Session, problem: Problem) -> str | None:
    """Say why one call would outlast the time that a submission may take, or None."""
    seconds = session.ceilings.floor_us(problem.compiled) / 1e6
    if seconds <= (limit := session.backend.limits.batch_seconds):
        return None
    return (
        f"one call would hold the GPU for over {seconds:.2g} s, "
        f"and the system may stop work that takes more than {limit:g} s"
    )
