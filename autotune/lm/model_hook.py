"""The hook on the calls of mlx-lm's models, and the switches for the way in which they run."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import wraps
from typing import Any, TypeVar
from weakref import finalize

import mlx.core as mx

from autotune.dispatch import dispatcher, table
from autotune.errors import AutotuneError
from autotune.lm import provenance, watch
from autotune.lm.refusal import Refusal
from autotune.lm.runner import Runner
from autotune.patching import hooks
from autotune.results import Strategy

Model = TypeVar("Model")

# The most tokens of each sequence in a step. Longer calls keep the device busy by themselves.
MOST_TOKENS = 16
_OTHER_ARGUMENTS = "it was given more than tokens and a cache"

# By the id of each model that lives. A module is a dictionary, and cannot be a key.
_runners: dict[int, Runner] = {}
_keepers: list[None] = []
# A model may wrap another, and then only the outer one's call is a step.
inside = ContextVar("inside", default=False)


def fuse(model: Model) -> Model:
    """`patch()`, and replay this model's steps with their launches fused, whatever its verdict.

    A model that cannot be replayed is left alone, with a warning. The parameters stay as they are.

    Returns:
        The same model.
    """
    import mlx.nn as nn

    if not isinstance(model, nn.Module):
        raise AutotuneError(f"fuse needs an mlx.nn.Module, not {type(model).__name__}")
    found = [module for module in model.modules() if _is_model(type(module))]
    for module in found:
        _runner(module).fused = True
    try:
        modules = found[0].modules() if found else [model]
        provenance.inspect(modules, provenance.namespaces(map(type, modules)))
        if not found:
            raise Refusal(f"{type(model).__name__} is not a whole mlx-lm model")
    except Refusal as refusal:
        table.warn(f"this model stays unfused: {refusal.reason}")
    hooks.patch()
    return model


@contextmanager
def forced(model: Any, way: Strategy) -> Iterator[None]:
    """While MLX is patched, the model runs this way, whatever its verdict."""
    runner = _runner(model)
    earlier, runner.forced = runner.forced, way
    try:
        hooks.refresh()
        yield
    finally:
        runner.forced = earlier


@contextmanager
def keeping_traces() -> Iterator[None]:
    """Traces outlive `unpatch()`. No weight may be written meanwhile: nothing would see it."""
    _keepers.append(None)
    try:
        yield
    finally:
        _keepers.pop()
        hooks.refresh()


def refusal(model: Any) -> str | None:
    """Why the model's latest step was not replayed."""
    return _runner(model).refusal if _is_model(type(model)) else "it is not an mlx-lm model"


def _runner(model: Any) -> Runner:
    if (runner := _runners.get(id(model))) is None:
        runner = _runners[id(model)] = Runner()
        finalize(model, _runners.pop, id(model), None)
    return runner


def _is_model(kind: type) -> bool:
    return any(map(_is_model_class, kind.__mro__))


def _is_model_class(kind: type) -> bool:
    return kind.__name__ == "Model" and kind.__module__.startswith("mlx_lm.models.")


def _stepping(own: Callable[..., Any]) -> Callable[..., Any]:
    """In place of a model's `__call__`."""
    parameters = inspect.signature(own).parameters
    second_is_cache = list(parameters)[2:3] == ["cache"]
    optional = {name for name, parameter in parameters.items() if parameter.default is None}

    @wraps(own)
    def hook(model: Any, *arguments: Any, **keywords: Any) -> Any:
        if inside.get():
            return own(model, *arguments, **keywords)
        runner, token = _runner(model), inside.set(True)
        try:
            tokens, rest = arguments[0] if arguments else None, dict(keywords)
            by_place = second_is_cache and len(arguments) == 2 and "cache" not in rest
            cache = arguments[1] if by_place else rest.pop("cache", None)
            if not (isinstance(cache, list | tuple) and _is_short(tokens)):
                runner.review(model)
            elif len(arguments) > 1 + by_place or not _all_default(rest, optional):
                runner.note(_OTHER_ARGUMENTS)
            else:
                return runner.step(model, own, tokens, cache)
            with hooks.suspended() if runner.forced is Strategy.STOCK else nullcontext():
                return own(model, *arguments, **keywords)
        finally:
            inside.reset(token)

    return hook


def _is_short(tokens: Any) -> bool:
    if not (isinstance(tokens, mx.array) and tokens.ndim == 2):
        return False
    return tokens.size > 0 and tokens.shape[1] <= MOST_TOKENS


def _all_default(keywords: dict[str, Any], optional: set[str]) -> bool:
    return all(value is None and name in optional for name, value in keywords.items())


def _model_classes(kind: Any) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        if _is_model_class(subclass) and "__call__" in vars(subclass):
            yield subclass
        yield from _model_classes(subclass)


def _noticing_models(own: Callable[..., None]) -> Callable[..., None]:
    """In place of `nn.Module.__init__`, since mlx-lm imports an architecture as it loads one."""

    @wraps(own)
    def hook(module: Any) -> None:
        own(module)
        if _is_model(type(module)):
            hooks.refresh()

    return hook


def _has_work() -> bool:
    if dispatcher.counting or any(r.fused or r.forced for r in list(_runners.values())):
        return True
    known = dispatcher.current_table()
    return bool(known.verdicts) or known.has_winners()


def _wanted(active: bool) -> dict[hooks.Place, hooks.Maker]:
    if not active:
        if not _keepers:
            _forget()
        return {}
    if not _has_work():
        return {}
    from mlx.nn import Module

    wanted: dict[hooks.Place, hooks.Maker] = {(Module, "__init__"): _noticing_models}
    wanted |= {(kind, "__call__"): _stepping for kind in _model_classes(Module)}
    if watch.is_watching():
        wanted |= {(mx.array, name): watch.noting_writes for name in watch.IN_PLACE}
        wanted |= {(Module, name): watch.noting_stores for name in watch.STORES}
    return wanted


def _forget() -> None:
    for runner in list(_runners.values()):
        runner.forget()


hooks.patcher.extensions.append(_wanted)
dispatcher.listeners.append(_forget)
