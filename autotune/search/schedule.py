"""Tracks the problems that a device has still to tune, and shares out the budget."""

import math
import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter

from autotune import results
from autotune.backends.backend import Backend
from autotune.families.staleness import trusted
from autotune.ops.problem import Problem, weights_of
from autotune.results import Entry, Trial
from autotune.search import hints, order
from autotune.search.effort import Effort
from autotune.search.hints import Hints, History
from autotune.search.order import Tier
from autotune.search.outcome import Outcome, Reason
from autotune.store.database import Store

# The parts of the budget that go to a search for decoding, to any other, and to a neighbour.
_DECODING, _SEARCHING, _CONFIRMING = 2.0, 1.0, 0.25
# However light a problem is, a search with less than this of the heaviest's share finds nothing.
_LEAST_WEIGHT = 0.4
# Where calls were counted, a light problem mostly gets what the heavy ones leave.
_LEAST_COUNTED = 0.02
_RETRIES = 3
# Of the budget. On a noisy machine a tie is never decided, and must not starve the rest.
_RETRY_SHARE = 0.05
# No device settles more problems in a second.
_MOST_A_SECOND = 50


@dataclass(frozen=True, slots=True)
class Turn:
    """A problem's turn, with all that its search needs from the store.

    Attributes:
        share, left: The seconds that it should take, and those left for the whole workload.
        stored, parts: The entries of the problem and of each of its parts, stale or not.
        trials: Its own, from earlier runs.
        between: Nobody asked for it: it lies between two sizes that were asked for.
        replayed: A replayed step runs it, and its verdict will be raced.
    """

    problem: Problem
    effort: Effort
    share: float
    left: float
    hints: Hints
    stored: Entry | None
    parts: tuple[Entry | None, ...]
    trials: tuple[Trial, ...]
    between: bool
    tier: Tier
    replayed: bool


class Schedule:
    """Hands out turns. `waiting` holds each problem's part of the budget, in the order of work.

    `replayed` are the problems that replayed steps run, at some of their sizes. `reserved` is the
    seconds that other work will take, which no turn may use.
    """

    def __init__(
        self,
        store: Store,
        backend: Backend,
        calls: Mapping[Problem, int],
        effort: Effort,
        clock: Callable[[], float] = time.monotonic,
        between: bool = False,
        replayed: Collection[Problem] = (),
    ) -> None:
        self.backend, self._effort, self._clock = backend, effort, clock
        self.history = History(store, backend.device, backend.environment)
        self.reserved = 0.0
        self._aside: dict[Problem, float] = {}
        # By its weights: the most tokens for which a replayed step runs a problem.
        self._replayed = {
            weights_of(problem): max(problem.step_tokens, order.MOST_DECODED_TOKENS)
            for problem in sorted(replayed, key=attrgetter("step_tokens"))
        }
        asked = order.ordered(calls, bool(replayed), effort.by_time)
        # To list more problems than the budget can settle would only use it up.
        most = math.ceil(_MOST_A_SECOND * min(effort.budget or math.inf, 1e6))
        sizes = filter(self._may_run, islice(order.between(asked), most) if between else ())
        gaps = dict.fromkeys(sizes, 0.0)
        self._between = frozenset(gaps)
        self._tiers = order.tiers(asked | gaps, bool(replayed))
        if effort.by_time:
            self._tiers = dict.fromkeys(asked, min(Tier)) | dict.fromkeys(gaps, max(Tier))
        weights = dict(sorted((asked | gaps).items(), key=lambda item: self._tiers[item[0]]))
        self._searches: dict[Problem, None] = {}
        self.waiting = self._portions(weights)
        self._portions_left = sum(self.waiting.values())
        self._unfinished = {problem.key for problem in self.waiting}
        self._retries: Counter[Problem] = Counter()
        self._retry_seconds, self._taken = _RETRY_SHARE * (effort.budget or math.inf), 0.0
        self._deadline: float | None = None
        # A search that is to be done again cannot lean on earlier ones.
        self._since = results.now() if effort.retune else ""

    def _may_run(self, problem: Problem) -> bool:
        """Say whether a size that lies between two listed ones is worth tuning.

        A model runs a fused problem in its steps and in a long prompt's chunks, but not between.
        """
        most = self._replayed.get(weights_of(problem), math.inf)
        return not problem.parts or problem.step_tokens <= most

    def start(self) -> None:
        """Start the clock, which the first turn does otherwise."""
        if self._deadline is None:
            self._deadline = self._clock() + (self._effort.budget or math.inf)

    @property
    def left(self) -> float:
        """The seconds that remain of the budget."""
        if self._deadline is None:
            return self._effort.budget or math.inf
        return self._deadline - self._clock()

    def is_past(self, tier: Tier) -> bool:
        """Tell whether every problem up to this tier has had its turn."""
        first = next(iter(self.waiting), None)
        return first is None or self._tiers[first] > tier

    def next_searches(self, count: int, last: Tier) -> list[Problem]:
        """List the waiting problems, up to the `last` tier, that are the first of their bands."""
        return [p for p in islice(self._searches, count) if self._tiers[p] <= last]

    def current(self, problem: Problem) -> Entry | None:
        return trusted(self.history.entries.get(problem.key), self.backend)

    def ready(
        self, in_hand: Collection[Problem] = (), held: Callable[[Problem], bool] | None = None
    ) -> Problem | None:
        """Find the next problem that is not `held`, and that waits for no other's result.

        A fused problem waits for its parts, which it must beat, and any for a search of its band.
        """
        keys, bands = {p.key for p in in_hand}, {order.band(p) for p in in_hand}
        for problem in self.waiting:
            waits = any(p.key in keys or p.key in self._unfinished for p in problem.parts)
            if not (waits or (bands and order.band(problem) in bands) or (held and held(problem))):
                return problem
        return None

    def drop(self, problem: Problem) -> None:
        self._portions_left -= self.waiting.pop(problem)
        self._searches.pop(problem, None)
        self._unfinished.discard(problem.key)

    def set_aside(self, needless: Callable[[Problem], bool]) -> None:
        """Take out the untuned problems that are needless, and put back any that no longer are."""
        for problem in [p for p in self._aside if not needless(p)]:
            self.waiting[problem] = self._aside.pop(problem)
            self._portions_left += self.waiting[problem]
        for problem in [p for p in self.waiting if needless(p) and not self.current(p)]:
            self._aside[problem] = self.waiting[problem]
            self.drop(problem)

    def skipped(self) -> list[Outcome]:
        """Give an outcome for each problem that is set aside."""
        return [Outcome(p, Reason.NEEDLESS, between=p in self._between) for p in self._aside]

    def take(self, problem: Problem, workers: int = 1) -> Turn | Outcome:
        """Start the problem's turn, or give its outcome when no time is left."""
        self.start()
        portion = min(1.0, workers * self.waiting[problem] / self._portions_left)
        self.drop(problem)
        between = problem in self._between
        if (left := self.left) <= 0:
            kept = self.current(problem)
            unsettled = Reason.NOISY if self._retries[problem] else Reason.UNREACHED
            reason = Reason.ALREADY_TUNED if kept else unsettled
            return Outcome(problem, reason, entry=kept, between=between)
        history, self._taken = self.history, self._clock()
        history.refresh(problem)
        return Turn(
            problem,
            self._effort,
            (left - self.reserved) * portion,
            left - self.reserved,
            self.hints(problem),
            history.entries.get(problem.key),
            tuple(history.entries.get(part.key) for part in problem.parts),
            tuple(history.trials(problem)),
            between,
            self._tiers[problem],
            problem.step_tokens <= self._replayed.get(weights_of(problem), 0),
        )

    def hints(self, problem: Problem) -> Hints:
        lenders = (
            entry
            for entry in self.history.neighbours(problem)
            if entry.environment == self.backend.environment and entry.created >= self._since
        )
        return hints.gather(problem, self.history, lenders)

    def finish(self, outcome: Outcome, retry: bool = True) -> bool:
        """Take note of a result. False if it was noisy, and the problem is waiting again."""
        problem = outcome.problem
        self.history.add_trials(problem, outcome.trials)
        if outcome.new:
            self.history.add(outcome.new)
        tier = self._tiers[problem]
        if self._retries[problem]:
            self._retry_seconds -= self._clock() - self._taken
        # A first retry is always worth its time.
        affordable = self.left > 0 and (self._retry_seconds > 0 or not self._retries[problem])
        noisy = retry and affordable and outcome.reason is Reason.NOISY
        if not noisy or tier >= Tier.PROMPT or self._retries[problem] == _RETRIES:
            return True
        self._retries[problem] += 1
        # It goes last in its tier, and finally last before the prompts, when the noise may be over.
        after = Tier.UNREPLAYED if self._retries[problem] == _RETRIES else tier
        self.waiting[problem] = _SEARCHING
        for later in [other for other in self.waiting if self._tiers[other] > after]:
            self.waiting.move_to_end(later)
        self._portions_left += _SEARCHING
        self._unfinished.add(problem.key)
        return False

    def _portions(self, weights: Mapping[Problem, float]) -> OrderedDict[Problem, float]:
        """Weigh each problem's claim on the budget: most for the first of each band."""
        heaviest: dict[Tier, float] = defaultdict(lambda: 1.0)
        for problem, weight in weights.items():
            heaviest[self._tiers[problem]] = max(heaviest[self._tiers[problem]], weight)
        portions: OrderedDict[Problem, float] = OrderedDict()
        searched: set[Hashable] = set()
        for problem, weight in weights.items():
            tier, band = self._tiers[problem], order.band(problem)
            # The square root: twice the trials do not find twice the gain.
            scale = max(_LEAST_WEIGHT, math.sqrt(weight / heaviest[tier]))
            search = scale * (_DECODING if tier <= Tier.FOUR_TOKENS else _SEARCHING)
            served = band in searched and not self._effort.trials
            # A range is verified and raced at its ends too.
            confirming = _CONFIRMING * len({problem.size, *problem.size_range})
            portions[problem] = confirming if served else max(search, confirming)
            if self._effort.by_time:
                # Many light problems must not crowd out the few that took the time.
                share = max(_LEAST_COUNTED, math.sqrt(weight / heaviest[min(Tier)]))
                portions[problem] = share * (confirming if served else _DECODING)
            if not served:
                self._searches[problem] = None
            searched.add(band)
        return portions
