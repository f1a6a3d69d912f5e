"""Runs a search to its end, and prints what it reached, however it ended."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from autotune.cli import output

if TYPE_CHECKING:
    from autotune.search.outcome import Outcome

FAILED, INTERRUPTED = 1, 130


def report(outcomes: Iterable["Outcome"], as_json: bool) -> int:
    """The exit status. An error that ends the search is raised after the results are printed."""
    from autotune.search.outcome import as_record

    reached, status = [], 0
    try:
        for outcome in outcomes:
            reached.append(outcome)
        if not (reached or as_json):
            output.tell("There is nothing to do.")
    except KeyboardInterrupt:
        output.tell("Interrupted. Every finished trial is saved; the same command carries on.")
        status = INTERRUPTED
    except Exception:
        if reached:
            _print([as_record(outcome) for outcome in reached], as_json)
        raise
    _print([as_record(outcome) for outcome in reached], as_json)
    return status or any(outcome.failed for outcome in reached) * FAILED


def _print(records: list[output.Record], as_json: bool) -> None:
    if as_json:
        output.print_json(records)
    elif records:
        output.print_results(records)
