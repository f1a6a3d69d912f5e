"""The one rule, shared by search and dispatch, for whether a candidate may run."""

from collections.abc import Iterator
from itertools import product

from autotune.backends.backend import Backend
from autotune.families.family import Family, Params
from autotune.ops.problem import Problem

# A call's temporaries may not crowd out the model that they serve.
_SCRATCH_CAP = 2**30
_SCRATCH_SHARE = 16


def scratch_cap(backend: Backend) -> int:
    return min(_SCRATCH_CAP, backend.limits.memory_bytes // _SCRATCH_SHARE)


def refusal(family: Family, problem: Problem, backend: Backend) -> str | None:
    """Why the family cannot run the problem at all, or None."""
    if family.operation != problem.operation:
        return f"it serves {family.operation}, not {problem.operation}"
    if lacking := problem.features - family.features:
        return f"it does not fuse {' or '.join(sorted(lacking))}"
    return family.refusal(problem.compiled, backend)


def objection(family: Family, problem: Problem, params: Params, backend: Backend) -> str | None:
    """Why this point cannot serve every size in the problem's range, or None."""
    top = problem.compiled
    return refusal(family, top, backend) or _point_objection(family, top, params, backend)


def legal_points(family: Family, problem: Problem, backend: Backend) -> Iterator[dict[str, int]]:
    """Every legal point of the family's space, in a fixed order."""
    top = problem.compiled
    if refusal(family, top, backend):
        return
    for values in product(*family.space.values()):
        params = dict(zip(family.space, values, strict=True))
        if not _point_objection(family, top, params, backend):
            yield params


def _point_objection(family: Family, top: Problem, params: Params, backend: Backend) -> str | None:
    if reason := family.objection(top, params, backend):
        return reason
    if (needed := family.scratch_bytes(top, params)) > scratch_cap(backend):
        return f"it needs {needed} bytes of temporary memory, over the cap"
    return None
