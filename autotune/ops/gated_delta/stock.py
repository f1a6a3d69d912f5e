"""Runs the gated delta rule as mlx-lm does: by its kernel on Metal, and otherwise by its loop."""

from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

import mlx.core as mx

from autotune import stock
from autotune.errors import AutotuneError
from autotune.ops.gated_delta.operands import SIGNATURE, Operands
from autotune.ops.gated_delta.problem import GatedDelta
from autotune.ops.operation import Call

MODULE = "mlx_lm.models.gated_delta"
LOOP, KERNEL = "gated_delta_ops", "gated_delta_kernel"
Rule = Callable[[Operands], Sequence[mx.array]]


def suits_kernel(problem: GatedDelta) -> bool:
    """Say whether mlx-lm would run its kernel for the problem on Metal."""
    return problem.key_size % 32 == 0 and not (problem.loop or problem.gradient)


def runs_kernel(problem: GatedDelta) -> bool:
    """Say whether it does on the default device. Its output at a masked token is then zero."""
    return mx.metal.is_available() and mx.default_device() == mx.gpu and suits_kernel(problem)


def stock_call(problem: GatedDelta) -> Call:
    def rule(call: Operands) -> Sequence[mx.array]:
        function = getattr(_mlx_lm(), KERNEL if runs_kernel(problem) else LOOP)
        return list(function(call.queries, call.keys, *call[2:7]))

    return lambda *arrays: results(rule, SIGNATURE.unflatten(problem, arrays))


def results(rule: Rule, call: Operands) -> list[mx.array]:
    """Give the rule's output and state, or its gradients if the call has cotangents."""
    if call.output_cotangent is None:
        return list(rule(call))
    primals, cotangents = call.arrays[:-2], call.arrays[-2:]
    return stock.vjp(lambda *arrays: rule(Operands(*arrays)), primals, cotangents)[1]


@cache
def _mlx_lm() -> ModuleType:
    """Load a copy of mlx-lm's module. It has no hooks, and spares the seconds of a whole import."""
    if not (package := find_spec("mlx_lm")) or not package.origin:
        raise AutotuneError("the gated delta rule is raced against mlx-lm; install the lm extra")
    spec = spec_from_file_location(MODULE, Path(package.origin).parent / "models/gated_delta.py")
    assert spec and spec.loader
    spec.loader.exec_module(module := module_from_spec(spec))
    return module
