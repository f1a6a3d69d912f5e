"""Has the compilers start on what later problems will try first, so that few trials wait."""

from collections.abc import Hashable
from itertools import islice

from autotune.measure.session import Session
from autotune.ops.problem import Problem
from autotune.results import Entry
from autotune.search import hints, order
from autotune.search.order import Tier
from autotune.search.schedule import Schedule

# Each result may change what the very next problems will try, so those are looked at every time.
_NEXT = 2
# A lent winner is confirmed in a tenth of a second, and a compile can take three.
_PROBLEMS_AHEAD = 32
# Searches are few and compile much, so these start however far off they are.
_SEARCHES_AHEAD = 4
# Many searches end after about so many trials.
_OPENERS = 12


class Lookahead:
    """Remembers which of a schedule's problems it has seen, and whether their bands had results."""

    def __init__(self, session: Session, schedule: Schedule) -> None:
        self._session, self._schedule = session, schedule
        self._settled: set[Hashable] = set()
        self._seen: set[tuple[Problem, bool]] = set()
        self._opened: set[Problem] = set()

    def advance(self, last: Tier) -> None:
        """Look at the waiting problems, and open the next searches up to the `last` tier."""
        waiting = list(islice(self._schedule.waiting, _PROBLEMS_AHEAD))
        searches = self._schedule.next_searches(_SEARCHES_AHEAD, last)
        opening = [*waiting[:_NEXT], *(p for p in searches if p not in self._opened)]
        self._opened.update(searches)
        for problem in dict.fromkeys([*opening, *waiting]):
            state = problem, order.band(problem) in self._settled
            if problem in opening or state not in self._seen:
                self._seen.add(state)
                self._compile(problem, problem in opening)

    def settle(self, entry: Entry, replayed: bool, tier: Tier) -> None:
        """Take note of a result, which the rest of its band will try."""
        self._settled.add(order.band(entry.problem))
        if replayed:
            raced = tier <= Tier.FOUR_TOKENS
            self._session.compilers.for_graphs(entry.problem, entry.config, urgent=raced)

    def _compile(self, problem: Problem, opens: bool) -> None:
        """Start on its short list, or with `opens` on the opening of its search if it has none."""
        if self._session.compilers.available and not self._schedule.current(problem):
            known = self._schedule.hints(problem)
            study = hints.study_of(self._session.harness, problem, known)
            configs = hints.short_list(study, problem, known) or study.opening[: _OPENERS * opens]
            self._session.compilers.ahead((problem, config) for config in configs)
