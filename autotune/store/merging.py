"""The rule by which entries from elsewhere join a store."""

from dataclasses import dataclass
from datetime import datetime

from autotune.results import Entry, State
from autotune.store.codec import moment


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


def supersedes(incoming: Entry, existing: Entry | None) -> bool:
    """A confirmed entry beats any other; then the newer wins. A tie keeps what is there."""
    return existing is None or _rank(incoming) > _rank(existing)


def _rank(entry: Entry) -> tuple[bool, datetime]:
    return entry.state is State.CONFIRMED, moment(entry.created)
