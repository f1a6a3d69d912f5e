"""What a store knows of one device, read once and indexed for the search."""

from collections import defaultdict
from collections.abc import Hashable

from autotune.backends.device import Device, Environment
from autotune.ops.problem import Problem
from autotune.results import STOCK, Entry, State, Trial
from autotune.search import order
from autotune.store.database import Store


class History:
    """It only reads the store. What a run finds is added as it is found.

    Attributes:
        elsewhere: The winners of other chips with the same back end.
    """

    def __init__(
        self, store: Store, device: Device, environment: Environment | None = None
    ) -> None:
        self.device, self._environment, self._store = device, environment, store
        self.entries: dict[str, Entry] = {}
        self.elsewhere: list[Entry] = []
        self._by_weights: dict[Hashable, dict[str, Entry]] = defaultdict(dict)
        self._trials: dict[str, list[Trial]] = {}
        for entry in store.entries(None, environment):
            if entry.device == self.device:
                self.add(entry)
            elif is_hint(entry, self.device):
                self.elsewhere.append(entry)

    def add(self, entry: Entry) -> None:
        key = entry.problem.key
        self.entries[key] = self._by_weights[order.weights_of(entry.problem)][key] = entry

    def add_trials(self, problem: Problem, trials: tuple[Trial, ...]) -> None:
        self._trials.get(problem.key, []).extend(trials)

    def refresh(self, problem: Problem) -> None:
        """Read one problem again, which another tuner may have reached first."""
        self._trials.pop(problem.key, None)
        if entry := self._store.entry(self.device, problem, self._environment):
            self.add(entry)

    def trials(self, problem: Problem) -> list[Trial]:
        if problem.key not in self._trials:
            self._trials[problem.key] = self._store.trials(self.device, problem)
        return self._trials[problem.key]

    def neighbours(self, problem: Problem) -> list[Entry]:
        """The confirmed entries of the same weights at other sizes, nearest first."""
        same = self._by_weights[order.weights_of(problem)]
        key = problem.key
        found = [e for other, e in same.items() if other != key and e.state is State.CONFIRMED]
        return sorted(found, key=lambda entry: problem.distance(entry.problem))


def is_hint(entry: Entry, device: Device) -> bool:
    """Whether an entry is the winner of a similar chip: another with the same back end."""
    similar = entry.device != device and entry.device.backend == device.backend
    return similar and entry.config != STOCK
