"""Traces one recurrent layer of each kind. Off Metal, each builds a graph for every token."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from mlx.utils import tree_flatten

from autotune.ops.problem import Problem
from autotune.patching import recording


@contextmanager
def traced_once(model: Any) -> Iterator[Counter[Problem]]:
    """For one step, such a layer answers as its like did. The counter gets the calls left out."""
    from mlx_lm.models.cache import ArraysCache

    skipped: Counter[Problem] = Counter()
    answers: dict[object, tuple[Any, Counter[Problem]]] = {}
    layers = {id(layer) for layer in getattr(model, "layers", ())}

    def hook(own: Callable[..., Any]) -> Callable[..., Any]:
        def call(layer: Any, *arguments: Any, **keywords: Any) -> Any:
            given = (*arguments, *keywords.values())
            if id(layer) not in layers or not any(type(each) is ArraysCache for each in given):
                return own(layer, *arguments, **keywords)
            kind = (type(layer), getattr(given[0], "dtype", None), weights_of(layer))
            if kind in answers:
                skipped.update(answers[kind][1])
            else:
                read = recording.meter()
                answers[kind] = own(layer, *arguments, **keywords), recording.problems(read())
            return answers[kind][0]

        return call

    with ExitStack() as stack:
        for owner in {type(layer) for layer in getattr(model, "layers", ())}:
            if own := vars(owner).get("__call__"):
                stack.callback(setattr, owner, "__call__", own)
                owner.__call__ = hook(own)
        yield skipped


def weights_of(layer: Any) -> tuple[object, ...]:
    """Layers that agree in this make the same products."""
    return tuple((path, w.shape, w.dtype) for path, w in tree_flatten(layer.parameters()))
