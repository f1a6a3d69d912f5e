"""What a reader passed over in a file, so that no column or row is dropped without a word."""

import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

_MOST_NAMED = 8


@dataclass(slots=True)
class Omissions:
    """Each column that was not read, with the one it resembles; and the rows, by their reason."""

    columns: dict[str, str | None] = field(default_factory=dict)
    rows: dict[str, list[str]] = field(default_factory=dict)

    def row(self, place: str, reason: str) -> None:
        self.rows.setdefault(reason, []).append(place)

    def notes(self) -> Iterator[str]:
        # A likely slip comes first, so that it is among those that are named.
        ordered = sorted(self.columns.items(), key=lambda column: column[1] is None)
        if named := [
            reprlib.repr(h) + (f" (is it {like}?)" if like else "") for h, like in ordered
        ]:
            yield f"{_listed(named)} {'was' if len(named) == 1 else 'were'} not read"
        for reason, places in self.rows.items():
            yield f"{_listed(places)}: {reason}"


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
