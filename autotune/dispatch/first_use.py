"""Runs a Metal winner once on each new system, before a program's own arrays depend on it.

Metal compiles a kernel when its output is evaluated, where a failure would be the program's.
"""

from functools import partial

import mlx.core as mx

from autotune.backends import metal
from autotune.backends.backend import Backend
from autotune.dispatch import probes, receipts, thread_exit
from autotune.families.family import Plan
from autotune.ops import registry as operations
from autotune.ops.accuracy import WrongResult
from autotune.ops.problem import Problem
from autotune.results import Entry

# Beside a loaded model, a proof takes a smaller size if it would need over this share of memory.
_MEMORY_SHARE = 16
# Rounding explains a hundredth, in norm. This is to catch a kernel that the compiler has broken.
_WIDEST_GAP = 0.05


class Unproven(RuntimeError):
    """A winner failed its first run on this system."""


def prove(entry: Entry, plan: Plan, backend: Backend) -> None:
    """Raise unless the plan has run, and agreed with stock, on this build of the system."""
    if backend.name != "metal" or receipts.exists(receipt := _receipt(entry)):
        return
    try:
        # A thread of its own is outside any trace, export or interception that the caller is in.
        probes.on_a_new_thread(partial(_check, _affordable(entry, backend), plan, backend))
    except WrongResult as error:
        raise Unproven(f"its result differs from stock's: {error}") from None
    except Exception as error:  # Whatever it is, stock can still make the call.
        raise Unproven(metal.error_lines(str(error))[:400]) from None
    receipts.keep(receipt)


def _receipt(entry: Entry) -> str:
    build = metal.system_build()
    return receipts.name(build, entry.device, entry.source, entry.problem.key, entry.created)


def _affordable(entry: Entry, backend: Backend) -> Problem:
    """Halve the entry's size until it fits beside a model, or is the least that it serves."""
    problem, least = entry.problem, entry.problem.size_range[0]
    room = backend.limits.memory_bytes // _MEMORY_SHARE
    while problem.tuning_bytes > room and problem.size > least:
        problem = problem.at(max(least, problem.size // 2))
    return problem


def _check(problem: Problem, plan: Plan, backend: Backend) -> None:
    """Run the plan on random operands, and raise `WrongResult` if an output is wrong."""
    operation = operations.of(problem)
    # Stock's activations are compiled functions.
    thread_exit.note()
    # A stock call may run a model's hooked code, and the caller holds the dispatcher's lock.
    probes.capturing.set(True)
    try:
        with mx.stream(mx.Device(backend.target)):
            operands = operation.signature.random(problem, 0)
            # One at a time, since each is drawn in float32 before it is narrowed.
            for array in operands.arrays:
                mx.eval(array)
            mx.eval(found := plan(operands))
            wanted = operation.stock_call(problem)(*operands.arrays)
            if not all(_is_near(*pair) for pair in zip(found, wanted, strict=True)):
                # Only the operation knows when rounding changes an index, or what is left unset.
                operation.verify(problem, operands, found)
    finally:
        # MLX would keep this thread's command queue for the rest of the program.
        mx.clear_streams()


def _is_near(found: mx.array, wanted: mx.array) -> bool:
    if not mx.issubdtype(wanted.dtype, mx.floating):
        return bool(mx.array_equal(found, wanted))
    wanted = wanted.astype(mx.float32)
    return bool(mx.square(found - wanted).sum() <= _WIDEST_GAP**2 * mx.square(wanted).sum())
