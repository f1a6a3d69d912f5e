"""Runs the gated delta rule as mlx-lm does: by its kernel on Metal, and otherwise by its loop."""

from collections.abc import Callable, Sequence
from functools import cache, partial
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


def on_metal() -> bool:
    """Say whether the default device is one on which mlx-lm runs its kernels."""
    return mx.metal.is_available() and mx.default_device() == mx.gpu


def runs_kernel(problem: GatedDelta) -> bool:
    """Say whether mlx-lm runs its kernel here. Its output at a masked token is then zero."""
    return on_metal() and suits_kernel(problem)


def by_mlx_lm(problem: GatedDelta, call: Operands) -> Sequence[mx.array]:
    function = getattr(mlx_lm_module(MODULE), KERNEL if runs_kernel(problem) else LOOP)
    return list(function(call.queries, call.keys, *call[2:7]))


def stock_call(problem: GatedDelta) -> Call:
    rule = partial(by_mlx_lm, problem)
    return lambda *arrays: results(rule, SIGNATURE.unflatten(problem, arrays))


def results(rule: Rule, call: Operands) -> list[mx.array]:
    """Give the rule's output and state, or its gradients if the call has cotangents."""
    if call.output_cotangent is None:
        return list(rule(call))
    primals, cotangents = call.arrays[:-2], call.arrays[-2:]
    return stock.vjp(lambda *arrays: rule(Operands(*arrays)), primals, cotangents)[1]


@cache
def mlx_lm_module(name: str) -> ModuleType:
    """Load a copy of a module of mlx-lm. It has no hooks, and spares the seconds of an import."""
    if not (package := find_spec("mlx_lm")) or not package.origin:
        raise AutotuneError("a recurrence is raced against mlx-lm; install the lm extra")
    path = Path(package.origin).parent.joinpath(*name.split(".")[1:]).with_suffix(".py")
    spec = spec_from_file_location(name, path)
    assert spec and spec.loader
    spec.loader.exec_module(module := module_from_spec(spec))
    return module
