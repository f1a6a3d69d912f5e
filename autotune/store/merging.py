"""Decides which result stands when several have one key."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import TypeVar

from autotune import backends
from autotune.backends.device import Environment
from autotune.results import Entry, State, Verdict
from autotune.store.codec import moment

Keyed = TypeVar("Keyed", Entry, Verdict)


@dataclass(frozen=True, slots=True)
class MergeReport:
    """What became of the incoming entries. `kept` counts those that changed nothing."""

    added: int = 0
    replaced: int = 0
    kept: int = 0
    trials_added: int = 0

    def __str__(self) -> str:
        return (
            f"winners: {self.added} added, {self.replaced} replaced, {self.kept} kept; "
            f"trials: {self.trials_added} added"
        )


def supersedes(incoming: Keyed, existing: Keyed | None) -> bool:
    """Prefer a confirmed entry to any other, and then the newer. A tie keeps what is there."""
    return existing is None or _rank(incoming) > _rank(existing)


def seen_from(environment: Environment | None, results: Iterable[Keyed]) -> list[Keyed]:
    """Keep one result for each key: the environment's own, or else the best of the others'.

    Another environment's result is stale here. It is what `revalidate` and hints start from.
    The environment defaults to this process's.
    """
    here = environment or backends.current().environment
    best: dict[object, Keyed] = {}
    for result in results:
        rival = best.setdefault(result.key, result)
        if rival.environment != here and (result.environment == here or supersedes(result, rival)):
            best[result.key] = result
    return list(best.values())


def _rank(result: Entry | Verdict) -> tuple[bool, datetime]:
    return isinstance(result, Verdict) or result.state is State.CONFIRMED, moment(result.created)
