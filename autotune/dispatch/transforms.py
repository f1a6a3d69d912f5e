"""Makes a launch plan cheap to call, and as safe under every transform as the stock call."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, partial
from itertools import count
from typing import Any

import mlx.core as mx

from autotune import stock
from autotune.dispatch import probes, thread_exit
from autotune.dispatch.probes import is_placeholder
from autotune.families.family import Plan
from autotune.ops import registry as operations
from autotune.ops.operation import Call
from autotune.ops.problem import Problem

# From a call's arrays and its outputs' cotangents to the first's gradient; None for stock's.
Pullback = Callable[[Sequence[mx.array], Sequence[mx.array]], mx.array | None]
Kinds = tuple[tuple[tuple[int, ...], mx.Dtype], ...]

_serials = count()
_bare = ContextVar("bare", default=False)


class Guarded:
    """A plan that takes flat arrays, and gives no outputs for a call that it must not serve.

    That is a call off the `target` device, or one whose arrays do not pose the problem.
    """

    def __init__(
        self, problem: Problem, plan: Plan, target: mx.DeviceType, pullback: Pullback | None = None
    ) -> None:
        operation = operations.of(problem)

        def bare(*arrays: mx.array) -> Sequence[mx.array]:
            return plan(operation.unflatten(problem, arrays))

        self.bare, self.target = bare, target
        self._matches = lambda arrays: operation.matches(
            problem, operation.unflatten(problem, arrays)
        )
        self._with_rules = _with_rules(bare, operation.stock_call(problem), pullback)

    def outputs(self, arrays: Sequence[mx.array], transformed: bool) -> Sequence[mx.array]:
        if mx.default_device().type != self.target or not self._matches(arrays):
            return ()
        if _bare.get() or not transformed:
            return self.bare(*arrays)
        # A plan is made for fixed shapes, and a shapeless trace is replayed with others.
        return () if probes.is_shapeless() else self._with_rules(*arrays)

    def eager(self, *arrays: mx.array) -> Sequence[mx.array]:
        return self.outputs(arrays, probes.is_traced(*arrays))

    def compiled(self, traced: Callable[[], None] = lambda: None) -> Call:
        """The call behind `mx.compile`, which replays its graph without running any Python.

        MLX runs `body` in two ways. For ordinary arrays it traces it once on placeholders, and no
        transform ever sees that graph, so the bare plan will do. For the arrays of an outer
        compile, grad or vmap it runs it inline on every call, and the plan then needs its rules.
        MLX traces again for any new shape, dtype or default stream, so checks cost nothing a call.
        """

        def body(marker: mx.array, serial: int, *arrays: mx.array) -> Sequence[mx.array]:
            thread_exit.note()
            if placeholder := is_placeholder(marker):
                traced()
            return self.outputs(arrays, not placeholder)

        # Each thread caches traces by the function's address, which a later function may reuse.
        return partial(stock.compile(body), probes.scalar(), next(_serials))


def compiled(problem: Problem, plan: Plan, target: mx.DeviceType) -> Call:
    """The plan as dispatch would call it."""
    return Guarded(problem, plan, target).compiled()


@contextmanager
def bare_plans() -> Iterator[None]:
    """Within this, plans are put in with no rules. Only for a trace that no transform will see."""
    token = _bare.set(True)
    try:
        yield
    finally:
        _bare.reset(token)


def _varying(call: Call, primals: Sequence[mx.array], chosen: list[int]) -> Call:
    """`call` as a function of the chosen arrays alone."""

    def narrowed(*values: mx.array) -> Sequence[mx.array]:
        given = dict(zip(chosen, values, strict=True))
        return call(*(given.get(index, fixed) for index, fixed in enumerate(primals)))

    return narrowed


def _listed(given: Any) -> Sequence[Any]:
    """MLX gives the rules of a function with one argument that argument alone."""
    return given if isinstance(given, tuple | list) else [given]


def _kinds(arrays: Sequence[mx.array]) -> Kinds:
    return tuple((array.shape, array.dtype) for array in arrays)


def _with_rules(forward: Call, fallback: Call, pullback: Pullback | None) -> Call:
    """`forward`, whose derivatives and batched form are those of `fallback`."""
    function = mx.custom_function(forward)

    @lru_cache(64)
    def has_gradient(kinds: Kinds, index: int) -> bool:
        """Stock has none for packed weights, nor for scales where x is a vector."""
        if not mx.issubdtype(kinds[index][1], mx.floating):
            return False
        try:
            _differentiate(fallback, kinds, index)
        except (ValueError, RuntimeError):
            return False
        return True

    @function.vjp
    def vjp(given: Any, cotangents: Any, outputs: Any) -> tuple[mx.array, ...]:
        primals = _listed(given)
        kinds = _kinds(primals)
        floats = [i for i in range(len(primals)) if has_gradient(kinds, i)]
        call = _varying(fallback, primals, floats)
        _, found = probes.vjp(call, [primals[i] for i in floats], list(cotangents))
        gradients = dict(zip(floats, found, strict=True))
        if pullback and (first := pullback(primals, cotangents)) is not None:
            gradients[0] = first
        # MLX needs an array for every input, packed integers included.
        return tuple(gradients.get(i, mx.zeros_like(a)) for i, a in enumerate(primals))

    @function.jvp
    def jvp(given: Any, directions: Any) -> Any:
        primals, tangents = _listed(given), _listed(directions)
        moving = [i for i, tangent in enumerate(tangents) if tangent is not None]
        call = _varying(fallback, primals, moving)
        return mx.jvp(call, [primals[i] for i in moving], [tangents[i] for i in moving])[1]

    @function.vmap
    def vmap(inputs: Any, axes: Any) -> Any:
        outputs = mx.vmap(fallback, in_axes=tuple(_listed(axes)))(*_listed(inputs))
        return outputs, [0] * len(outputs)

    def call(*arrays: mx.array) -> Sequence[mx.array]:
        kinds = _kinds(arrays)
        watched = [
            _watched(array, partial(_differentiate, fallback, kinds, index))
            if probes.is_traced(array) and not has_gradient(kinds, index)
            else array
            for index, array in enumerate(arrays)
        ]
        outputs: Sequence[mx.array] = function(*watched)
        return outputs

    return call


def _watched(array: mx.array, asked: Callable[[], None]) -> mx.array:
    """The same array, which calls `asked` if its gradient is wanted. A rule is not told that."""
    same = mx.custom_function(lambda array: array)

    @same.vjp
    def vjp(primal: mx.array, cotangent: mx.array, output: mx.array) -> mx.array:
        asked()
        return cotangent

    watched: mx.array = same(array)
    return watched


def _differentiate(fallback: Call, kinds: Kinds, index: int) -> None:
    """Raise whatever stock raises for the gradient of one input. Nothing is evaluated."""
    arrays = [mx.zeros(shape, dtype) for shape, dtype in kinds]
    probes.vjp(_varying(fallback, arrays, [index]), [arrays[index]], list(fallback(*arrays)))
