"""Compiles and verifies every family on this machine's device, without timing anything."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from autotune.families import legality
from autotune.families.family import Family
from autotune.problem import Config, Epilogue, Problem, Quantization
from autotune.search.lab import Lab
from autotune.search.workbench import Workbench
from autotune.search.worker import Failure

_Q4 = Quantization(4, 64)
_FULL, _GATED = Epilogue(True, "gelu", True), Epilogue(activation="swiglu")
# Ragged, and in the order of what models use most. Each family takes the first few it covers.
_PROBLEMS = (
    Problem(4, 301, 576, "bfloat16", quantization=_Q4),
    Problem(1, 301, 576, "bfloat16", quantization=_Q4, group=(201, 50, 50)),
    Problem(5, 301, 520, "bfloat16"),
    Problem(1, 301, 520, "float16", batch=2),
    Problem(
        3, 302, 528, quantization=Quantization(4, 16, "nvfp4"), group=(151, 151), epilogue=_GATED
    ),
    Problem(1, 302, 520, "float16", group=(151, 151), epilogue=_GATED),
    Problem(45, 141, 1088, "float16", quantization=Quantization(8, 32)),
    Problem(45, 141, 2056, "bfloat16"),
    Problem(3, 141, 512, "float16", quantization=Quantization(3, 32), epilogue=_FULL),
    Problem(1, 141, 512, "bfloat16", quantization=Quantization.of(None, None, "mxfp4")),
    Problem(3, 141, 515, "float32", "nn", epilogue=_FULL),
    Problem(1, 141, 515, "float32", "nn"),
    Problem(70, 77, 1027, "float32", "tn"),
    Problem(4, 141, 512, "float16"),
    Problem(2, 16, 24, "float32"),
    Problem(33, 45, 1027, "float32", "nn", precision="extended"),
)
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


def run(lab: Lab) -> Iterator[Check]:
    cases = {f: list(islice(_cases(lab, f), _PROBLEMS_A_FAMILY)) for f in lab.rig.families}
    lab.compilers.compile([case for found in cases.values() for case in found])
    for index, (family, found) in enumerate(cases.items()):
        lab.done = index / len(cases)
        if not found:
            reason = family.refusal(_PROBLEMS[0], lab.backend) or "it has no legal point here"
            yield Check(family.name, "", {}, "skipped", reason)
        for problem, config in found:
            lab.say(f"{family.name}: {problem}")
            try:
                with lab.device():
                    seconds = 2 * lab.rig.trial_seconds
                    error = lab.worker.call(seconds, Workbench.verify, problem, config)
                result, detail = "ok", f"error {error:.1e}"
            except Failure as failure:
                result, detail = failure.status.value, failure.detail
            yield Check(family.name, str(problem), config.params, result, detail)


def _cases(lab: Lab, family: Family) -> Iterator[tuple[Problem, Config]]:
    """For each problem that the family covers, its first legal seed or point."""
    for problem in _PROBLEMS:
        points = list(legality.legal_points(family, problem, lab.backend))
        # Where stock itself would take minutes to compile, smaller M covers the same kernels.
        if points and not lab.warmer.stand_in(problem):
            seeds = (seed for seed in family.seeds(problem.key, lab.backend) if seed in points)
            yield problem, Config.of(family.name, next(seeds, points[0]))
