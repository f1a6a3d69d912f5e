"""The drop-in form of any function that poses an operation's problems."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any

import mlx.core as mx

from autotune.dispatch import dispatcher
from autotune.dispatch.route import Route
from autotune.ops.operation import Function

_SETTINGS = (bool, int, float, str, type(None), mx.Dtype)


@dataclass(slots=True, eq=False)
class _Picking(Route):
    """The way from one form of call to its problem's `shared` route.

    Attributes:
        places: Where its arrays lie among the arguments; None if it must be read each time.
    """

    shared: Route | None = None
    places: Sequence[int] | None = None


def drop_in(function: Function, own: Callable[..., Any]) -> Callable[..., Any]:
    """`own`, through the winner of each call's problem if there is one."""
    routes, token = dispatcher.routes, object()
    odd = Route(dispatcher.tally(f"{function.name} is given arguments that no kernel takes"))

    def learn(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Route:
        try:
            problem, arrays = function.read(*arguments, **keywords)
        except TypeError:
            return odd
        shared = dispatcher.route(problem)
        given = [id(value) for value in (*arguments, *keywords.values())]
        passed_on = all(given.count(id(array)) == 1 for array in arrays)
        places = [given.index(id(array)) for array in arrays] if passed_on else None
        return _Picking(shared.tally, problem, shared=shared if shared.run else None, places=places)

    @wraps(own)
    def call(*arguments: Any, **keywords: Any) -> Any:
        named = keywords
        if "stream" in keywords:
            named = {name: value for name, value in keywords.items() if name != "stream"}
        values, route = (*arguments, *named.values()), None
        kinds: list[object] = [token, *named]
        for value in values:
            if isinstance(value, mx.array):
                kinds += value.shape, value.dtype
            elif isinstance(value, _SETTINGS):
                kinds += type(value), value
            else:
                route = odd
        key = tuple(kinds)
        route = route or routes.get(key) or dispatcher.learn(key, learn, arguments, named)
        if not isinstance(route, _Picking) or route.shared is None:
            route.tally.fallback += 1
            return own(*arguments, **keywords)
        if route.places is None:
            arrays = function.read(*arguments, **named)[1]
        else:
            arrays = [values[place] for place in route.places]
        if outputs := route.shared.call(keywords.get("stream"), *arrays):
            return outputs[0] if len(outputs) == 1 else tuple(outputs)
        return own(*arguments, **keywords)

    return call
