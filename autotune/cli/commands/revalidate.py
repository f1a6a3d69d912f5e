"""The `revalidate` command."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from autotune.cli import options, outcomes, output

if TYPE_CHECKING:
    from autotune.search.outcome import Outcome


def revalidate(
    everything: Annotated[bool, Option("--all", help="Confirmed entries too.")] = False,
    as_json: options.Json = False,
) -> None:
    """Verify and time this device's stale and unconfirmed entries, without a new search."""
    from autotune.measure import harness
    from autotune.measure.session import Session
    from autotune.search import revalidation
    from autotune.store.database import open_store

    def check() -> Iterator["Outcome"]:
        with (
            open_store() as store,
            output.progress_bar() as progress,
            Session(harness.for_backend(), progress) as session,
        ):
            yield from revalidation.revalidate(session, store, everything)

    raise Exit(outcomes.report(check(), as_json))
