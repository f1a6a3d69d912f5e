"""Compiles and verifies every family on this machine's device, without timing anything."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from autotune.backends.backend import Backend
from autotune.families import legality
from autotune.families.family import Family
from autotune.measure.child_process import Failure
from autotune.measure.measurer import Measurer
from autotune.measure.session import Session
from autotune.ops import registry as operations
from autotune.ops.problem import Problem
from autotune.results import Config

# Each family takes this many of its operation's examples, and then those that bring a new feature.
_PROBLEMS_A_FAMILY = 5


@dataclass(frozen=True, slots=True)
class Check:
    """One family's check. `result` is "ok", "skipped" or a trial's status."""

    family: str
    problem: str
    params: dict[str, int]
    result: str
    detail: str

    @property
    def failed(self) -> bool:
        return self.result not in ("ok", "skipped")


def run(session: Session) -> Iterator[Check]:
    cases = {family: list(_cases(session, family)) for family in session.harness.families}
    session.compilers.compile([case for found in cases.values() for case in found])
    for index, (family, found) in enumerate(cases.items()):
        session.done = index / len(cases)
        if not found:
            yield Check(family.name, "", {}, "skipped", _why_skipped(session, family))
        for problem, config in found:
            session.say(f"{family.name}: {problem}")
            try:
                with session.device():
                    seconds = 2 * session.harness.trial_seconds
                    error = session.call(seconds, Measurer.verify, problem, config)
                result, detail = "ok", f"error {error:.1e}"
            except Failure as failure:
                result, detail = failure.status.value, failure.detail
            yield Check(family.name, str(problem), config.params, result, detail)


def _cases(session: Session, family: Family) -> Iterator[tuple[Problem, Config]]:
    """Yield the example problems to check for a family, each with a config."""
    taken: list[frozenset[str]] = []
    for problem in _examples(family):
        if len(taken) >= _PROBLEMS_A_FAMILY and problem.features <= frozenset().union(*taken):
            continue
        # Where stock itself would take minutes to compile, a smaller size covers the same kernels.
        if session.warmup.stand_in(problem):
            continue
        if config := first_config(family, problem, session.backend):
            taken.append(problem.features)
            yield problem, config


def first_config(family: Family, problem: Problem, backend: Backend) -> Config | None:
    """Find the family's first legal guess for the problem, or else its first legal point."""
    if legality.why_unsupported(family, problem, backend):
        return None
    guesses = family.first_guesses(problem.compiled, backend)
    legal = (
        guess for guess in guesses if not legality.why_illegal(family, problem, guess, backend)
    )
    params = next(chain(legal, legality.legal_points(family, problem, backend)), None)
    return None if params is None else Config.of(family.name, params)


def _why_skipped(session: Session, family: Family) -> str:
    """Give the commonest reason for which a family has no example to check."""
    reasons = [
        legality.why_unsupported(family, problem, session.backend) for problem in _examples(family)
    ]
    if None not in reasons:
        return str(Counter(reasons).most_common(1)[0][0])
    examples = zip(_examples(family), reasons, strict=True)
    if any(session.warmup.stand_in(problem) for problem, reason in examples if reason is None):
        return "stock MLX would take minutes to compile its own kernel for the comparison"
    return "it has no legal point here"


def _examples(family: Family) -> tuple[Problem, ...]:
    return operations.every()[family.operation].examples
