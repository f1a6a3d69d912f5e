"""What is known of particular arrays and layers. It is kept beside them, and ends when they do."""

import weakref
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from autotune.dispatch import dispatcher
from autotune.dispatch.dispatcher import Route

# A model has hundreds of layers, and a server meets ever new lengths of prompt.
_MOST_ROUTES = 2**15

# By the shape and dtype of a call's input and the `id` of each of its weights.
routes: dict[Hashable, Route] = {}


@dataclass(slots=True)
class Notes:
    """Notes on one array or layer.

    Attributes:
        keys: The keys of `routes` that hold its `id`.
        transposed: For a dense matrix, whether it is stored by columns, once that is known.
        weights: For a dense layer, how many weights it has settled on.
    """

    reference: weakref.ref[object]
    keys: set[Hashable] = field(default_factory=set)
    transposed: bool | None = None
    weights: int = 0


noted: dict[int, Notes] = {}


def notes(subject: object) -> Notes:
    address = id(subject)
    if found := noted.get(address):
        return found

    # This runs before the address can be used again. Its defaults outlast the module's names.
    def erase(_: object, known: dict[int, Notes] = noted, kept: dict = routes) -> None:
        for key in tuple(known.pop(address).keys):
            kept.pop(key, None)

    return noted.setdefault(address, Notes(weakref.ref(subject, erase)))


@dataclass(slots=True)
class Era:
    """The time between two calls of `forget`, and how many routes were kept in it."""

    kept: int = 0


era = Era()


def keep(key: Hashable, route: Route, weights: Iterable[object], learnt: Era) -> None:
    """Keep a route while its weights live, unless the era in which it was learnt is over."""
    for weight in weights:
        notes(weight).keys.add(key)
    routes[key] = route
    learnt.kept += 1
    if learnt is not era:
        routes.pop(key, None)
    elif learnt.kept > _MOST_ROUTES:
        forget()


def forget() -> None:
    """Drop every route. Layouts stay known."""
    global era
    for known in noted.copy().values():
        known.keys.clear()
    era = Era()
    routes.clear()


dispatcher.listeners.append(forget)
