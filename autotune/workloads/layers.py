"""Makes listing a model's problems quicker, by building only one of each kind of layer."""

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from copy import copy
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from autotune.dispatch import dispatcher
from autotune.lm.adapters import ROLES, STATE
from autotune.ops.gated_delta import stock as gated_delta
from autotune.ops.gated_delta.problem import token_range
from autotune.ops.problem import Problem
from autotune.patching import recording
from autotune.patching.patcher import Maker, Place, patcher

# Each living layer's kind by its `id`, and a number for each kind.
_kinds: dict[int, int] = {}
_numbers: dict[object, int] = {}
# Whether this thread builds a graph only to count its calls. A hook is seen by every thread.
_never_run = ContextVar("never_run", default=False)


@contextmanager
def once(model: Any, every: bool) -> Iterator[Counter[Problem]]:
    """For one step, reuse the output of the first layer of each kind, and count the calls saved.

    Recurrent layers are always reused, since off Metal they build a graph for every token. Pass
    `every` to reuse the others too, if the cache was empty and will not be used again.
    """
    skipped: Counter[Problem] = Counter()
    answers: dict[object, tuple[Any, Counter[Problem], Any]] = {}
    layers = {id(layer) for layer in getattr(model, "layers", ())}

    def hook(own: Callable[..., Any]) -> Callable[..., Any]:
        def call(layer: Any, *arguments: Any, **keywords: Any) -> Any:
            given = (*arguments, *keywords.values())
            cache = next((each for each in given if hasattr(type(each), "is_trimmable")), None)
            if id(layer) not in layers or not (every or ROLES[type(cache)] is STATE):
                return own(layer, *arguments, **keywords)
            forms = tuple(getattr(each, "dtype", type(each)) for each in given)
            kind = (forms, getattr(cache, "max_size", None), _kind(layer))
            if kind in answers:
                _, calls, filled = answers[kind]
                skipped.update(calls)
                if cache is not None:
                    vars(cache).update({name: copy(part) for name, part in vars(filled).items()})
            else:
                read = dispatcher.meter()
                answer = own(layer, *arguments, **keywords)
                answers[kind] = answer, recording.problems(read()), cache
            return answers[kind][0]

        return call

    kinds = {type(layer) for layer in getattr(model, "layers", ())}
    wanted: dict[Place, Maker] = {(k, "__call__"): hook for k in kinds if "__call__" in vars(k)}
    if hasattr(module := sys.modules.get(gated_delta.MODULE), gated_delta.LOOP):
        wanted[module, gated_delta.LOOP] = _shortening
    token = _never_run.set(True)
    try:
        patcher.request("layers", wanted)
        yield skipped
    finally:
        patcher.request("layers", {})
        _never_run.reset(token)


def _shortening(own: Callable[..., Any]) -> Callable[..., Any]:
    """Cut mlx-lm's loop over tokens to the fewest that pose the same problem."""

    def loop(q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any = None, mask: Any = None) -> Any:
        if not _never_run.get():
            return own(q, k, v, g, beta, state, mask)
        least, _ = token_range(v.shape[1])
        *first, mask = (a if a is None else a[:, :least] for a in (q, k, v, g, beta, mask))
        output, state = own(*first, state, mask)
        return mx.broadcast_to(output[:, :1], v.shape), state

    return loop


@contextmanager
def first_of_each_kind(model: Any) -> Iterator[int]:
    """Cut the model, for a while, to the fewest first layers that include one of each kind."""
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


def _kind(layer: Any) -> int:
    """Number a layer by its weights' shapes and its switches, such as a sliding window."""
    if (noted := _kinds.get(id(layer))) is None:
        weights = ((path, w.shape, w.dtype) for path, w in tree_flatten(layer.parameters()))
        settings = (item for module in layer.modules() for item in vars(module).items())
        switches = (item for item in settings if isinstance(item[1], bool | str))
        noted = _kinds[id(layer)] = _numbers.setdefault(
            (type(layer), *weights, *switches), len(_numbers)
        )
        weakref.finalize(layer, _kinds.pop, id(layer))
    return noted
