"""Hooks the calls of front ends' models, and has the switches for how their steps run."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, TypeVar
from weakref import finalize

import mlx.core as mx

from autotune.dispatch import background, dispatcher, probes
from autotune.errors import AutotuneError, Fallback, warn
from autotune.lm import caches, frontends, loans, prompts, provenance
from autotune.lm.guards import Guards
from autotune.lm.reads import Reads
from autotune.lm.runner import Runner
from autotune.lm.shadow import Shadow
from autotune.lm.step import RANDOM, Call, capture_step
from autotune.patching import hooks
from autotune.patching.patcher import Maker, Place, bracket, patcher
from autotune.results import Strategy

Model = TypeVar("Model")

# The most tokens of each sequence in a step. Longer calls keep the device busy by themselves.
MOST_TOKENS = 16

# By the id of each model that lives. A module is a dictionary, and cannot be a key.
_runners: dict[int, Runner] = {}
_keepers: list[None] = []
# A model may wrap another, and then only the outer one's call is a step. This holds True within a
# step, and the runner of a model that leaves the step to its backbone.
_inside: ContextVar[Runner | bool] = ContextVar("inside", default=False)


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
    other = f"{type(model).__name__} holds no language model that replay knows"
    # A whole model is listed before its backbone.
    if reason := _why_never(found[0]) if found else other:
        warn(f"this model stays unfused: {reason}")
    hooks.patch()
    return model


def _why_never(model: Any) -> str | None:
    """Capture a call with no cache, to learn whether it runs the user's code or draws at random."""
    shadow, reads = Shadow(model), Reads()
    call = Call(type(model).__call__, (mx.zeros((1, 1), mx.int32),), {}, None, (1, 1))
    try:
        capture_step(call, shadow, reads, None)
        found = Guards(model, shadow, reads, ()).unguarded
    except Fallback as fallback:
        found = fallback
    reason = found.reason if found else ""
    return reason if reason == RANDOM or reason.endswith(provenance.WOULD_SKIP) else None


@contextmanager
def forced(model: Any, strategy: Strategy) -> Iterator[None]:
    """While MLX is patched, run the model by this strategy, whatever its verdict."""
    runner = _runner(_stepped(model))
    earlier, runner.forced = runner.forced, strategy
    try:
        hooks.refresh()
        yield
    finally:
        runner.forced = earlier


@contextmanager
def keeping_captures() -> Iterator[None]:
    """Let captures outlive `unpatch()`, as a race needs."""
    _keepers.append(None)
    try:
        yield
    finally:
        _keepers.pop()
        hooks.refresh()


def why_not_replayed(model: Any) -> str | None:
    """Say why the model's latest step was not replayed."""
    known = _is_model(type(model := _stepped(model)))
    return _runner(model).reason if known else "it is not a language model that replay knows"


def _stepped(model: Any) -> Any:
    """Find the language model within a model that wraps one, as mlx-vlm's do."""
    if _is_model(type(model)):
        return model
    return next((module for module in model.modules() if _is_model(type(module))), model)


def _runner(model: Any) -> Runner:
    if (runner := _runners.get(id(model))) is None:
        runner = _runners[id(model)] = Runner()
        finalize(model, _runners.pop, id(model), None)
    return runner


def _is_model(kind: type) -> bool:
    return any(map(_is_model_class, kind.__mro__))


def _is_model_class(kind: type) -> bool:
    return frontends.is_model(kind) or frontends.is_backbone(kind)


def _stepping(own: Callable[..., Any]) -> Callable[..., Any]:
    """Make the hook for a model's `__call__`."""
    names = list(inspect.signature(own).parameters)[1:]
    place = names.index("cache") if "cache" in names else len(names)

    def call(model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], outer: Any) -> Any:
        runner, rest, others = _runner(model), arguments, dict(keywords)
        where: Any = "cache" if len(arguments) <= place else place
        if where == place:
            cache, rest = arguments[place], arguments[:place] + arguments[place + 1 :]
        else:
            cache = others.pop(where, None)
        size = _size(rest, others) if isinstance(cache, list | tuple) else None
        if size and size[1] <= MOST_TOKENS:
            step = Call(own, rest, others, cache, size, where)
            if outer:
                runner.fused, runner.forced, outer.backbone = outer.fused, outer.forced, runner
            if (
                runner.split
                and runner.split.get(size)
                and (runner.forced or Strategy.REPLAY).replays
            ):
                return _around_backbone(runner, model, step)
            return runner.step(model, step)
        runner.review()
        work = partial(own, model, *arguments, **keywords)
        if runner.forced is Strategy.STOCK:
            return hooks.unhooked(work)
        if size and caches.on_cuda():
            work = partial(prompts.pipelined, model, cache, work)
        return runner.blocks.fusing(model, size, work) if size else work()

    @wraps(own)
    def hook(model: Any, *arguments: Any, **keywords: Any) -> Any:
        if (outer := _inside.get()) is True or probes.capturing.get():
            return own(model, *arguments, **keywords)
        return bracket(_enter, partial(call, model, arguments, keywords, outer), _leave)

    return hook


_enter, _leave = partial(_inside.set, True), partial(_inside.set, False)


def _around_backbone(runner: Runner, model: Any, call: Call) -> Any:
    """Run the model's own code, and take its call of the backbone for the step."""
    runner.backbone = None
    _inside.set(runner)
    result = call.run(model)
    if runner.backbone:
        runner.reason = runner.backbone.reason
    else:
        runner.split[call.size] = False
        runner.note(runner.reason)
    return result


def _size(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[int, ...] | None:
    """Give a call's sequences and tokens, from its tokens or embeddings, if it has any."""
    if arguments and type(first := arguments[0]) is mx.array:
        shape = first.shape
    else:
        given = (*arguments, *keywords.values())
        shape = next((each.shape for each in given if type(each) is mx.array), ())
    return shape[:2] if len(shape) > 1 and all(shape[:2]) else None


def _model_classes(kind: Any) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        if _is_model_class(subclass) and "__call__" in vars(subclass):
            yield subclass
        yield from _model_classes(subclass)


def _noticing_models(own: Callable[..., None]) -> Callable[..., None]:
    """Make the hook for `nn.Module.__init__`: an architecture is imported as it is loaded."""

    @wraps(own)
    def hook(module: Any) -> None:
        own(module)
        if _is_model(type(module)):
            hooks.refresh()
            # Its weights are read next, and MLX lets other threads run meanwhile.
            if any(v.way is Strategy.GRAPH for v in dispatcher.current_table().verdicts):
                background.load_driver()

    return hook


def _has_work() -> bool:
    if dispatcher.counting or any(r.fused or r.forced for r in list(_runners.values())):
        return True
    known = dispatcher.current_table()
    return bool(known.verdicts) or known.has_winners()


def _refresh(active: bool) -> None:
    wanted: dict[Place, Maker] = {}
    if active and _has_work():
        from mlx.nn import Module

        wanted[Module, "__init__"] = _noticing_models
        wanted |= {(kind, "__call__"): _stepping for kind in _model_classes(Module)}
    patcher.request("models", wanted)
    if not active:
        loans.give_all_back()
        if not _keepers:
            _forget()


def _forget() -> None:
    for runner in list(_runners.values()):
        runner.forget()


hooks.extensions.append(_refresh)
dispatcher.listeners.append(_forget)
