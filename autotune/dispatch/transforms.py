"""Makes a launch plan cheap to call, and as safe under every transform as the stock call."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, partial
from itertools import count
from typing import Any, TypeVar

import mlx.core as mx

from autotune import stock
from autotune.dispatch import probes, thread_exit
from autotune.dispatch.probes import is_placeholder
from autotune.families.family import Plan
from autotune.ops import registry as operations
from autotune.ops.operation import Arrays, Call, ProblemCall
from autotune.ops.problem import Problem

T = TypeVar("T")
# From a call's problem, operands and cotangents to the gradients of its first operands, if any.
Pullback = Callable[[Problem, Arrays, Arrays], Sequence[mx.array]]
Kinds = tuple[tuple[Any, Any], ...]

_MOST_CHECKED = 8
_serials = count()
_bare = ContextVar("bare", default=False)


class Guarded:
    """Runs a plan for the calls that it may serve, and gives no outputs for any other.

    It may serve a call on the `target` device for which `identify` gives a problem and operands.
    """

    def __init__(
        self,
        launch: Call,
        target: mx.DeviceType,
        identify: Callable[..., ProblemCall | None],
        pullback: Pullback | None = None,
        form: Callable[[Arrays], object] | None = None,
    ) -> None:
        self._launch, self._target, self._identify = launch, target, identify
        self._form = form or kinds
        self._with_rules = lru_cache(_MOST_CHECKED)(partial(_with_rules, launch, pullback))
        # Reading takes longer than a small kernel, so the forms of calls that passed are noted.
        self._checked: deque[tuple[object, Problem]] = deque(maxlen=_MOST_CHECKED)

    def outputs(self, arrays: Arrays, transformed: bool) -> Sequence[mx.array]:
        """`transformed` says that a compile, grad or vmap may see the call, so it needs rules."""
        if mx.default_device().type != self._target or not (found := self._read(arrays)):
            return ()
        problem, operands = found
        if not transformed or _bare.get():
            return self._launch(*operands)
        # A plan is made for fixed shapes, and a shapeless trace is replayed with others.
        return () if probes.is_shapeless() else self._with_rules(problem)(*operands)

    def _read(self, arrays: Arrays) -> ProblemCall | None:
        given, present = self._form(arrays), [array for array in arrays if array is not None]
        for checked, problem in self._checked.copy():
            if checked == given:
                return problem, present
        found = self._identify(*arrays)
        if found and [*map(id, found[1])] == [*map(id, present)]:
            self._checked.appendleft((given, found[0]))
        return found


def kinds(arrays: Arrays) -> Kinds:
    """The shape and dtype of each array, and the type of anything else."""
    return tuple([(a.shape, a.dtype) if isinstance(a, mx.array) else (type(a), 0) for a in arrays])


def flat(problem: Problem, plan: Plan) -> Call:
    """The plan as a function of flat arrays. It checks nothing, and has no rules for transforms."""
    unflatten = operations.of(problem).unflatten
    return lambda *arrays: plan(unflatten(problem, arrays))


def guard(problem: Problem, plan: Plan, target: mx.DeviceType) -> Guarded:
    """Guard a plan that is given its problem's own operands."""
    operation = operations.of(problem)

    def identify(*arrays: mx.array) -> ProblemCall | None:
        matches = operation.matches(problem, operation.unflatten(problem, arrays))
        return (problem, arrays) if matches else None

    return Guarded(flat(problem, plan), target, identify)


def traced(
    run: Callable[[Arrays, bool], T], note_trace: Callable[[], None] = lambda: None
) -> Callable[..., T]:
    """Put `run` behind `mx.compile`, which replays its graph without running any Python.

    MLX runs `body` in two ways. For ordinary arrays it traces it once on placeholders, and no
    transform ever sees that graph, so the bare plan will do. For the arrays of an outer
    compile, grad or vmap it runs it inline on every call, and the plan then needs its rules.
    MLX traces again for any new shape, dtype or default stream, so checks cost nothing a call.
    """

    def body(marker: mx.array, serial: int, *arrays: Any) -> T:
        thread_exit.note()
        if placeholder := is_placeholder(marker):
            note_trace()
        return run(arrays, not placeholder)

    # Each thread caches traces by the function's address, which a later function may reuse.
    return partial(stock.compile(body), probes.scalar(), next(_serials))


def compiled(problem: Problem, plan: Plan, target: mx.DeviceType) -> Call:
    """The plan as dispatch would call it."""
    return traced(guard(problem, plan, target).outputs)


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


def _with_rules(forward: Call, pullback: Pullback | None, problem: Problem) -> Call:
    """Give `forward` the derivatives and the batched form of the problem's stock call."""
    operation = operations.of(problem)
    fallback, function = operation.stock_call(problem), mx.custom_function(forward)

    @lru_cache(64)
    def has_gradient(forms: Kinds, index: int) -> bool:
        """Stock has none for packed weights, nor for scales where x is a vector."""
        if not mx.issubdtype(forms[index][1], mx.floating):
            return False
        if operation.differentiable:
            return True
        try:
            _differentiate(fallback, forms, index)
        except (ValueError, RuntimeError):
            return False
        return True

    @function.vjp
    def vjp(given: Any, cotangents: Any, outputs: Any) -> tuple[mx.array, ...]:
        primals = _listed(given)
        forms = kinds(primals)
        gradients = dict(enumerate(pullback(problem, primals, cotangents) if pullback else ()))
        if floats := [i for i in range(len(gradients), len(primals)) if has_gradient(forms, i)]:
            call = _varying(fallback, primals, floats)
            _, found = stock.vjp(call, [primals[i] for i in floats], list(cotangents))
            gradients.update(zip(floats, found, strict=True))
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
        rows = [mx.moveaxis(inputs, axes, 0)] if operation.rowwise else None
        if rows and operation.matches(problem, operation.unflatten(problem, rows)):
            outputs = function(*rows)
        else:
            outputs = mx.vmap(fallback, in_axes=tuple(_listed(axes)))(*_listed(inputs))
        return outputs, [0] * len(outputs)

    def call(*arrays: mx.array) -> Sequence[mx.array]:
        forms = kinds(arrays)
        watched = [
            _watched(array, partial(_differentiate, fallback, forms, index))
            if probes.is_traced(array) and not has_gradient(forms, index)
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


def _differentiate(fallback: Call, forms: Kinds, index: int) -> None:
    """Raise whatever stock raises for the gradient of one input. Nothing is evaluated."""
    arrays = [mx.zeros(shape, dtype) for shape, dtype in forms]
    stock.vjp(_varying(fallback, arrays, [index]), [arrays[index]], list(fallback(*arrays)))
