"""A session whose device is a model and whose clock is virtual, so that no test waits for it."""

from collections import Counter
from dataclasses import dataclass, field, replace

from autotune import backends
from autotune.measure.child_process import Failure
from autotune.measure.confirmation import Confirmation, Race
from autotune.measure.harness import Harness
from autotune.measure.measurer import Measurement
from autotune.measure.session import Session
from autotune.measure.statistics import Decision, Interval
from autotune.ops.ceilings import Ceilings
from autotune.results import Status
from autotune.search import tuner
from autotune.search.effort import Effort
from autotune.store.database import open_store
from tests.search.faults import REAL


def upcast_wins(problem, config):
    return 0.5 if config.family == "upcast" else 1.5


@dataclass
class Device:
    """Stands in for the child process. A request takes as long as its calls would.

    `share` gives a config's time over stock's, and `stock_seconds` a problem's. `noisy` counts
    the races of each problem that are still to be spoiled. `compiled` names what a config has to
    compile, which takes `compile_seconds` the first time.
    """

    share: object = upcast_wins
    stock_seconds: object = lambda problem: 1e-4
    noisy: Counter = field(default_factory=Counter)
    compiled: object = lambda problem, config: config
    compile_seconds: float = 0.0
    limits: Ceilings = field(default_factory=lambda: Ceilings(1e10, 1e11, 1.0))
    now: float = 0.0
    slept: float = 0.0
    requests: list = field(default_factory=list)
    built: set = field(default_factory=set)
    reached: dict = field(default_factory=dict)
    replayed: dict = field(default_factory=dict)
    chores: list = field(default_factory=list)
    running = True

    def call(self, seconds, method, *arguments):
        self.requests.append((method.__name__, *arguments[:2]))
        while self.chores:
            self.chores.pop()()
        began, result = self.now, getattr(self, method.__name__)(*arguments)
        if self.now > began + seconds:
            self.now = began + seconds
            raise Failure(Status.TIMEOUT, "it ran out of time")
        return result

    def wait_until_ready(self):
        pass

    def stop(self):
        pass

    def ceilings(self):
        return self.limits

    def release(self):
        pass

    def estimate(self, problem, most_flops):
        return self.stock_seconds(problem)

    def baseline(self, problem):
        self._run(problem, 1, 4)
        return 1e6 * self.stock_seconds(problem)

    def trial(self, problem, config, *rest):
        if (kernel := self.compiled(problem, config)) not in self.built:
            self.built.add(kernel)
            self.now += self.compile_seconds
        stock_us, share = 1e6 * self.stock_seconds(problem), self.share(problem, config)
        self._run(problem, 1, 4)
        self._run(problem, share, 6)
        return Measurement(0.0, share * stock_us, stock_us)

    def rank(self, problem, configs):
        self._run(problem, 1, 8 * len(configs))
        return sorted(configs, key=lambda config: self.share(problem, config))

    def confirm(self, problem, config, parts, seconds, replayed):
        self.replayed[problem] = replayed
        stock_us, share = 1e6 * self.stock_seconds(problem), self.share(problem, config)
        for size in {problem.size, *problem.size_range}:
            self._run(problem.at(size), 1, 12)
            self._run(problem.at(size), share, 12)
        decision = Decision.WIN if share < 0.95 else Decision.STOCK
        if self.noisy[problem]:
            self.noisy[problem] -= 1
            decision = Decision.NOISY
        race = Race(decision, stock_us, share * stock_us, Interval(*[1 / share] * 3))
        return Confirmation(decision, race, 0.0)

    def tried(self, problem):
        return [request[2] for request in self.requests if request[:2] == ("trial", problem)]

    def _run(self, problem, share, samples):
        self.now += samples * max(0.004, share * self.stock_seconds(problem))


class VirtualSession(Session):
    def __init__(self, harness, device):
        super().__init__(harness)
        self.child = device

    def clock(self):
        return self.child.now

    def sleep(self, seconds):
        self.child.now += seconds
        self.child.slept += seconds


def tune(
    device,
    problems,
    families=("upcast", "swap", "split_k"),
    backend=None,
    replayed=(),
    interludes=(),
    **effort,
):
    """The outcomes. `device.reached` gets the time of each."""
    families = tuple(REAL.get(family, family) for family in families)
    harness = Harness(replace(backend or backends.current(), poison=False), families)
    calls = problems if isinstance(problems, dict) else dict.fromkeys(problems, 1)
    with VirtualSession(harness, device) as session, open_store() as store:
        outcomes = []
        for outcome in tuner.tune(session, store, calls, Effort(**effort), replayed, interludes):
            outcomes.append(outcome)
            device.reached[outcome.problem] = device.now
        return outcomes
