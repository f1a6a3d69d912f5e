"""Which places are hooked, and with what, for the winners that there are."""

import sys
from collections.abc import Iterator
from functools import partial, reduce, wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import mlx.core as mx

from autotune.dispatch import dispatcher
from autotune.dispatch.drop_in import drop_in
from autotune.ops import registry as operations
from autotune.ops.operation import Operation
from autotune.patching import matmul_hooks, places
from autotune.patching.places import Function, Maker, Place

_SPECIAL = ("gather_mm", "gather_qmm", "qqmm", "gather_qqmm", "block_masked_mm", "segmented_mm")
_EXPORTING = "a function is being exported"


def for_calls() -> dict[Place, Maker]:
    """The hooks that route calls: all of them while calls are counted, else those with winners."""
    # Counting needs no table, and so leaves the device untouched until the first product.
    known = None if dispatcher.counting else dispatcher.current_table()
    wanted = matmul_hooks.wanted(known)
    served: set[Place] = set()
    for operation in operations.every().values():
        theirs = dict(_hooks(operation))
        served |= theirs.keys()
        own = (p for p in (known.candidates() if known else ()) if p.operation == operation.name)
        if theirs and (known is None or known.has_winners(own)):
            wanted |= theirs
    if wanted:
        others = [name for name in _SPECIAL if hasattr(mx, name) and (mx, name) not in served]
        wanted |= {(mx, n): partial(places.counted, f"mx.{n} is never tuned") for n in others}
    return wanted


def for_exports() -> dict[Place, Maker]:
    return {(mx, "export_function"): _export, (mx, "exporter"): _exporter}


def _hooks(operation: Operation[Any, Any]) -> Iterator[tuple[Place, Maker]]:
    """The drop-in for each of its functions whose module the program has imported.

    The operation's module under `dispatch` may have hand-written ones by name: ready `HOOKS`, or
    `MAKERS` that are given the function to fall back to.
    """
    name = f"autotune.dispatch.{operation.name}"
    written = vars(import_module(name)) if operation.functions and find_spec(name) else {}
    for function in operation.functions:
        make: Maker = written.get("MAKERS", {}).get(function.name) or partial(drop_in, function)
        if hook := written.get("HOOKS", {}).get(function.name):
            make = partial(lambda hook, own: hook, hook)
        if function.module.startswith("mlx.core"):
            owner: Any = reduce(getattr, function.module.split(".")[2:], mx)
            make = places.instead_of_native(f"mx.{function.name}", make)
        else:
            owner = sys.modules.get(function.module)
        if hasattr(owner, function.name):
            yield (owner, function.name), make


def _export(own: Function) -> Function:
    """An exported function must run anywhere, and MLX cannot export a custom rule."""
    return dispatcher.paused(_EXPORTING)(own)


def _exporter(own: Function) -> Function:
    @wraps(own)
    def hook(file: Any, fun: Any, **keywords: Any) -> Any:
        return own(file, _export(fun) if callable(fun) else fun, **keywords)

    return hook
