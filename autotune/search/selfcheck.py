"""Compiles and verifies every family on this machine's device, without timing anything."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from autotune.families import legality
from autotune.families.family import Family
from autotune.measure.child_process import Failure
from autotune.measure.measurer import Measurer
from autotune.measure.session import Session
from autotune.ops import registry as operations
from autotune.ops.problem import Problem
from autotune.results import Config

# Each family takes the first few of its operation's examples that it covers.
_PROBLEMS_A_FAMILY = 5


@dataclass(frozen=True, slots=True)
class Check:
    """`result` is "ok", "skipped" or a trial's status; `detail` is the error or the cause."""

    family: str
    problem: str
    params: dict[str, int]
    result: str
    detail: str

    @property
    def failed(self) -> bool:
        return self.result not in ("ok", "skipped")


def run(session: Session) -> Iterator[Check]:
    cases = {
        f: list(islice(_cases(session, f), _PROBLEMS_A_FAMILY)) for f in session.harness.families
    }
    session.compilers.compile([case for found in cases.values() for case in found])
    for index, (family, found) in enumerate(cases.items()):
        session.done = index / len(cases)
        if not found:
            reason = (
                family.refusal(_examples(family)[0].compiled, session.backend)
                or "it has no legal point here"
            )
            yield Check(family.name, "", {}, "skipped", reason)
        for problem, config in found:
            session.say(f"{family.name}: {problem}")
            try:
                with session.device():
                    seconds = 2 * session.harness.trial_seconds
                    error = session.worker.call(seconds, Measurer.verify, problem, config)
                result, detail = "ok", f"error {error:.1e}"
            except Failure as failure:
                result, detail = failure.status.value, failure.detail
            yield Check(family.name, str(problem), config.params, result, detail)


def _cases(session: Session, family: Family) -> Iterator[tuple[Problem, Config]]:
    """For each problem that the family covers, its first legal seed or point."""
    for problem in _examples(family):
        points = list(legality.legal_points(family, problem, session.backend))
        # Where stock itself would take minutes to compile, smaller M covers the same kernels.
        if points and not session.warmup.stand_in(problem):
            seeds = (
                seed for seed in family.seeds(problem.compiled, session.backend) if seed in points
            )
            yield problem, Config.of(family.name, next(seeds, points[0]))


def _examples(family: Family) -> tuple[Problem, ...]:
    return operations.every()[family.operation].examples
