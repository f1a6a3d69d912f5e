"""Finds the attention winner of a replayed step."""

from autotune.dispatch import dispatcher
from autotune.errors import AutotuneError
from autotune.families.family import Plan
from autotune.ops.attention import calls
from autotune.ops.attention.operands import Operands


def bare_plan(call: Operands) -> Plan | None:
    """The winner's plan, for a trace that no transform will see, or None. It counts as one call."""
    try:
        # A window that holds every slot hides none.
        problem = calls.read(call._replace(window=0) if call.window >= call.slots else call)
    except AutotuneError as error:
        dispatcher.tally(str(error)).fallback += 1
        return None
    if (plan := dispatcher.plan(problem)) is None:
        return None
    return lambda operands: list(plan(*operands.arrays))
