"""Decides whether a candidate may run, for search and dispatch alike."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product

from autotune.backends.backend import Backend
from autotune.families.family import Family, Params
from autotune.ops.problem import Problem

# A call's temporaries may not crowd out the model that they serve.
_SCRATCH_CAP = 2**30
_SCRATCH_SHARE = 16


def scratch_cap(backend: Backend) -> int:
    return min(_SCRATCH_CAP, backend.limits.memory_bytes // _SCRATCH_SHARE)


def why_unsupported(family: Family, problem: Problem, backend: Backend) -> str | None:
    """Say why the family cannot run the problem at all, or return None."""
    if family.operation != problem.operation:
        return f"it serves {family.operation}, not {problem.operation}"
    if lacking := problem.features - family.features:
        return f"it does not fuse {' or '.join(sorted(lacking))}"
    return family.why_unsupported(problem.compiled, backend)


def why_illegal(family: Family, problem: Problem, params: Params, backend: Backend) -> str | None:
    """Say why this point cannot serve every size in the problem's range, or return None."""
    top = problem.compiled
    return why_unsupported(family, top, backend) or _point_illegal(family, top, params, backend)


def legal_points(family: Family, problem: Problem, backend: Backend) -> Iterator[dict[str, int]]:
    """Yield every legal point of the family's space, in a fixed order."""
    top, space = problem.compiled, family.space
    if why_unsupported(family, top, backend):
        return
    point, legal = _OpenPoint(space), list[tuple[int, ...]]()
    while True:
        if not _point_illegal(family, top, point, backend):
            read = point.read
            legal += product(*([read[n]] if n in read else range(len(space[n])) for n in space))
        if not point.advance():
            break
    for indices in sorted(legal):
        yield {name: space[name][index] for name, index in zip(space, indices, strict=True)}


class _OpenPoint(Mapping[str, int]):
    """A point whose parameters are fixed only as they are read.

    Most rules read a few of them, and then hold for every value of the others. A space is
    walked in a small part of the calls that its points would take one by one.

    Attributes:
        read: The index of each value that has been read, in the order of reading.
    """

    def __init__(self, space: Mapping[str, Sequence[int]]) -> None:
        self._space = space
        self.read: dict[str, int] = {}

    def __getitem__(self, name: str) -> int:
        return self._space[name][self.read.setdefault(name, 0)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._space)

    def __len__(self) -> int:
        return len(self._space)

    def advance(self) -> bool:
        """Move on to the next point that differs in what was read. False if there is none."""
        while self.read:
            name, index = self.read.popitem()
            if index + 1 < len(self._space[name]):
                self.read[name] = index + 1
                return True
        return False


def _point_illegal(family: Family, top: Problem, params: Params, backend: Backend) -> str | None:
    if reason := family.why_illegal(top, params, backend):
        return reason
    if (needed := family.scratch_bytes(top, params)) > scratch_cap(backend):
        return f"it needs {needed} bytes of temporary memory, over the cap"
    return None
