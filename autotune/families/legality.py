"""The one rule, shared by search and dispatch, for whether a candidate may run."""

from collections.abc import Iterator
from itertools import product

from autotune.backends.backend import Backend
from autotune.families.family import Family, Params
from autotune.problem import Problem

# A call's temporaries may not crowd out the model that they serve.
_SCRATCH_CAP = 2**30
_SCRATCH_SHARE = 16


def scratch_cap(backend: Backend) -> int:
    return min(_SCRATCH_CAP, backend.limits.memory_bytes // _SCRATCH_SHARE)


def objection(family: Family, problem: Problem, params: Params, backend: Backend) -> str | None:
    """Why this point cannot serve every M in the problem's range, or None."""
    key = problem.key
    return family.refusal(key, backend) or _point_objection(family, key, params, backend)


def legal_points(family: Family, problem: Problem, backend: Backend) -> Iterator[dict[str, int]]:
    """Every legal point of the family's space, in a fixed order."""
    key = problem.key
    if family.refusal(key, backend):
        return
    for values in product(*family.space.values()):
        params = dict(zip(family.space, values, strict=True))
        if not _point_objection(family, key, params, backend):
            yield params


def _point_objection(family: Family, key: Problem, params: Params, backend: Backend) -> str | None:
    if reason := family.objection(key, params, backend):
        return reason
    if (needed := family.scratch_bytes(key, params)) > scratch_cap(backend):
        return f"it needs {needed} bytes of temporary memory, over the cap"
    return None
