"""Runs a Metal winner once on each new system, before a program's own arrays depend on it.

Metal compiles a kernel when its output is evaluated, where a failure would be the program's.
"""

import hashlib
from contextlib import suppress
from pathlib import Path

import mlx.core as mx

from autotune import locations
from autotune.backends import metal
from autotune.backends.backend import Backend
from autotune.families.family import Plan
from autotune.ops import registry as operations
from autotune.results import Entry

# Beside a loaded model, random operands may take this share of memory. Larger ones are zeros.
_MEMORY_SHARE = 16
# Rounding explains a hundredth, in norm. This is to catch a kernel that the compiler has broken.
_WIDEST_GAP = 0.05


class Unproven(RuntimeError):
    """A winner failed its first run on this system."""


def prove(entry: Entry, plan: Plan, backend: Backend) -> None:
    """Raise unless the plan has run, and agreed with stock, on this build of the system."""
    if backend.name != "metal" or (receipt := _receipt(entry)).exists():
        return
    try:
        with mx.stream(mx.Device(backend.target)):
            agrees = _agrees_with_stock(entry, plan, backend)
    except Exception as error:  # Whatever it is, stock can still make the call.
        raise Unproven(metal.error_lines(str(error))[:400]) from None
    if not agrees:
        raise Unproven("its result differs from stock's")
    with suppress(OSError):
        receipt.parent.mkdir(parents=True, exist_ok=True)
        receipt.touch()


def _receipt(entry: Entry) -> Path:
    """An empty file, which exists once this entry has been proved on this system."""
    facts = (metal.system_build(), entry.device, entry.source, entry.problem.key, entry.created)
    return locations.cache() / "proved" / hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _agrees_with_stock(entry: Entry, plan: Plan, backend: Backend) -> bool:
    problem, operation = entry.problem, operations.of(entry.problem)
    arrays = operation.inputs(problem, 0, None).arrays
    if problem.tuning_bytes > backend.limits.memory_bytes // _MEMORY_SHARE:
        arrays = [mx.zeros_like(array) for array in arrays]
    operands = operation.unflatten(problem, arrays)
    mx.eval(found := plan(operands))
    wanted = operation.stock_call(problem)(*arrays)
    pairs = [
        (y.astype(mx.float32), z.astype(mx.float32)) for y, z in zip(found, wanted, strict=True)
    ]
    gap = sum(mx.square(y - z).sum().item() for y, z in pairs)
    near = bool(gap <= _WIDEST_GAP**2 * sum(mx.square(z).sum().item() for _, z in pairs))
    if not near and any(mx.issubdtype(y.dtype, mx.integer) for y in found):
        # Rounding can change an index, and only the operation knows when. It raises if not.
        operation.verify(problem, operands, found)
        return True
    return near
