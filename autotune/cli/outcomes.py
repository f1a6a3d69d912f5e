"""Runs a search to its end, and prints what it reached, however it ended."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from autotune.cli import output

if TYPE_CHECKING:
    from autotune.search.outcome import Outcome

FAILED, INTERRUPTED = 1, 130


def report(outcomes: Iterable["Outcome"], as_json: bool, brief: bool = False) -> int:
    """Print the outcomes, or if `brief` only the failures, and give the exit status.

    An error that ends the search is raised after the results are printed.
    """
    reached, status = [], 0
    try:
        for outcome in outcomes:
            reached.append(outcome)
    except KeyboardInterrupt:
        output.tell("Interrupted. Every finished trial is saved; the same command carries on.")
        status = INTERRUPTED
    except Exception:
        if reached:
            _print(reached, as_json, brief)
        raise
    _print(reached, as_json, brief)
    return status or any(outcome.failed for outcome in reached) * FAILED


def _print(outcomes: list["Outcome"], as_json: bool, brief: bool) -> None:
    from autotune.search.outcome import Reason, as_record

    if brief and not as_json:
        outcomes = [outcome for outcome in outcomes if outcome.failed]
    asked = [outcome for outcome in outcomes if not outcome.between or outcome.failed]
    if as_json:
        output.print_json([as_record(outcome) for outcome in asked])
    elif rows := [as_record(o) for o in asked if o.reason is not Reason.UNREACHED]:
        output.print_results(rows)
    if brief:
        return
    if between := sum(o.between and o.reason is Reason.TUNED for o in outcomes):
        output.tell(f"Also tuned: {output.counted(between, 'size')} between those asked for.")
    if unreached := [outcome for outcome in outcomes if outcome.reason is Reason.UNREACHED]:
        named = sum(not outcome.between for outcome in unreached)
        left = output.counted(named, "problem") if named else "some of the sizes in between"
        output.tell(f"The budget ran out before {left}; the same command carries on.")
