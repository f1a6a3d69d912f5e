"""Spares tracing the work of layers that repeat one another."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from mlx.utils import tree_flatten

from autotune.ops.problem import Problem
from autotune.patching import recording


@contextmanager
def recurrent_once(model: Any) -> Iterator[Counter[Problem]]:
    """For one step, a recurrent layer answers as its like did. The counter gets the calls left out.

    Off Metal, such a layer builds a graph for every token.
    """
    from mlx_lm.models.cache import ArraysCache

    skipped: Counter[Problem] = Counter()
    answers: dict[object, tuple[Any, Counter[Problem], list[Any]]] = {}
    layers = {id(layer) for layer in getattr(model, "layers", ())}

    def hook(own: Callable[..., Any]) -> Callable[..., Any]:
        def call(layer: Any, *arguments: Any, **keywords: Any) -> Any:
            given = (*arguments, *keywords.values())
            cache = next((each for each in given if type(each) is ArraysCache), None)
            if id(layer) not in layers or cache is None:
                return own(layer, *arguments, **keywords)
            kind = (getattr(given[0], "dtype", None), _kind(layer))
            if kind in answers:
                _, calls, state = answers[kind]
                skipped.update(calls)
                cache.cache = list(state)
            else:
                read = recording.meter()
                answer = own(layer, *arguments, **keywords)
                answers[kind] = answer, recording.problems(read()), cache.cache
            return answers[kind][0]

        return call

    with ExitStack() as stack:
        for owner in {type(layer) for layer in getattr(model, "layers", ())}:
            if own := vars(owner).get("__call__"):
                stack.callback(setattr, owner, "__call__", own)
                owner.__call__ = hook(own)
        yield skipped


@contextmanager
def first_of_each_kind(model: Any) -> Iterator[int]:
    """Within this, the model has only as many layers as it takes to have one of each kind."""
    whole = list(getattr(model, "layers", ()))
    kinds = [_kind(layer) for layer in whole]
    count = max((kinds.index(kind) + 1 for kind in set(kinds)), default=0)
    with ExitStack() as stack:
        for module in model.modules():
            for name, value in list(module.items()):
                if whole and isinstance(value, list) and value and value[0] is whole[0]:
                    stack.callback(module.__setitem__, name, value)
                    module[name] = value[:count]
        yield count


def _kind(layer: Any) -> tuple[object, ...]:
    """Its weights, and the switches that say such things as whether its attention slides."""
    weights = ((path, w.shape, w.dtype) for path, w in tree_flatten(layer.parameters()))
    settings = (item for module in layer.modules() for item in vars(module).items())
    return type(layer), *weights, *(item for item in settings if isinstance(item[1], bool | str))
