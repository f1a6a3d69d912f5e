"""Says what would run a call, and why."""

from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import mlx.core as mx

from autotune import backends
from autotune.backends import chips
from autotune.backends.backend import Backend
from autotune.dispatch import dispatcher, route, tuned, wrapping
from autotune.dispatch.table import Choice
from autotune.errors import AutotuneError
from autotune.families import legality, registry
from autotune.ops import ceilings
from autotune.ops import registry as operations
from autotune.ops.matmul import calls
from autotune.ops.problem import Problem
from autotune.results import STOCK

ADVICE = {
    "memory": "reading weights or a cache sets the time: more rows come cheap, and fewer bits help",
    "compute": "arithmetic sets the time",
    "launch": "launches set the time: mx.compile around this call and its neighbours would help",
}


@dataclass(frozen=True)
class Explanation:
    """A choice and its reason. Fields that do not apply are None or empty.

    Attributes:
        kernel: A family's name, or "stock".
        bound: What limits the product: "memory", "compute" or "launch". Until it is tuned,
            this is estimated for a typical device.
        stock_route: On an Apple chip, the route, tile and share of padding of stock MLX.
        uncovered: When no kernel family covers the problem, each one's reason.
    """

    region: str | None
    kernel: str
    reason: str
    problem: str | None = None
    params: dict[str, int] = field(default_factory=dict)
    speedup: float | None = None
    scratch_bytes: int | None = None
    bound: str | None = None
    advice: str | None = None
    stock_route: dict[str, Any] | None = None
    uncovered: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        params = "".join(f" {name}={value}" for name, value in self.params.items())
        lines = {
            "problem": self.problem,
            "region": self.region,
            "kernel": self.kernel + params,
            "reason": self.reason,
            "scratch": self.scratch_bytes and f"{self.scratch_bytes} bytes a call",
            "bound": self.bound and f"{self.bound}; {self.advice}",
            "stock route": self.stock_route and _route_text(self.stock_route),
            **self.uncovered,
        }
        return "\n".join(f"{name}: {text}" for name, text in lines.items() if text)


def explain(
    a: mx.array,
    b: Any,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    stream: Any = None,
    c: mx.array | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    scales: mx.array | None = None,
    biases: mx.array | None = None,
    transpose: bool = True,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
    bias: mx.array | None = None,
    activation: str | None = None,
    residual: mx.array | None = None,
) -> Explanation:
    """What `tuned_matmul(a, b, ...)` would run, and why. Nothing is evaluated or counted.

    With `c` it explains `tuned_addmm`, with `scales` `tuned_quantized_matmul`, and with `bias`,
    `activation` or `residual` `tuned_linear`.
    """
    table = dispatcher.current_table()
    weight, packing = tuned.linear_weight(b, bias, scales, biases, group_size, bits, mode)
    flags = {"transpose_a": transpose_a, "transpose_b": transpose_b}
    if activation or bias is not None or residual is not None:
        function = tuned.LINEAR
        bind = partial(function.bind, a, weight, residual, packing, activation)
    elif packing:
        function = calls.QUANTIZED
        bind = partial(function.bind, a, *weight[:3], transpose, group_size, bits, mode)
    elif c is not None:
        function, bind = tuned.ADDMM, partial(tuned.ADDMM.bind, c, a, b, alpha, beta, **flags)
    else:
        function, bind = tuned.MATMUL, partial(tuned.MATMUL.bind, a, b, **flags)
    try:
        arrays, key = bind()
        found = route.read(function, table, arrays, key[0])
    except AutotuneError as error:
        return Explanation(None, STOCK.family, str(error))
    except route.MISFITS:
        return Explanation(None, STOCK.family, route.ODD_ARGUMENTS)
    backend, choice = table.backend or backends.current(), found.choice
    device = wrapping.device_type(mx.default_device() if stream is None else stream)
    if choice.tuned and device is not backend.target:
        choice = Choice(f"the call's stream is not on the tuned device, {backend.device.name}")
    choice = replace(choice, tuned=choice.eager)
    return describe(found.problem, choice, backend)


def describe(
    problem: Problem, choice: Choice, backend: Backend, chip: chips.Chip | None = None
) -> Explanation:
    """A choice in full. `chip` names an Apple chip to give stock's route for, in place of ours."""
    if chip is None and backend.name == "metal":
        chip = chips.of_device(backend.device, backend.environment)
    winner = choice.winner
    used = winner if choice.tuned else None
    bound = (
        winner.bound
        if winner
        else ceilings.TYPICAL["metal" if chip else backend.name].bound(problem)
    )
    own = operations.of(problem).stock_kernel(problem, backend, chip)
    return Explanation(
        region=problem.region,
        kernel=(used.config if used else STOCK).family,
        reason=choice.reason,
        problem=str(problem),
        params=used.config.params if used else {},
        speedup=used.speedup if used else None,
        scratch_bytes=used.scratch_bytes if used else None,
        bound=bound,
        advice=ADVICE.get(bound, "") + ("" if winner else " (estimated)"),
        stock_route=asdict(own) if own else None,
        uncovered=_uncovered(problem, backend),
    )


def _uncovered(problem: Problem, backend: Backend) -> dict[str, str]:
    families = registry.serving(backend.name, problem.operation).values()
    reasons = {f.name: legality.why_unsupported(f, problem, backend) for f in families if f.sources}
    return {name: why for name, why in reasons.items() if why} if all(reasons.values()) else {}


def _route_text(route: dict[str, Any]) -> str:
    if not route["tile"]:
        return f"{route['name']}. {route['detail']}"
    tile = "x".join(map(str, route["tile"]))
    return f"{route['name']}, tile {tile}, {route['padding']:.0%} padding. {route['detail']}"
