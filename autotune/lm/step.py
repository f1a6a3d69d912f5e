"""Captures one call of a model, on a shadow of it and on stand-ins for its caches."""

import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import islice
from types import FunctionType
from typing import Any, NamedTuple

import mlx.core as mx

from autotune.backends.backend import Shape
from autotune.compiler import capture, trees
from autotune.compiler.graph import Graph, Node, ordered
from autotune.compiler.passes.rope_tables import as_rotations
from autotune.compiler.passes.simplify import simplify
from autotune.errors import Fallback
from autotune.lm import provenance
from autotune.lm.caches import Layout
from autotune.lm.frontends import FRONT_ENDS
from autotune.lm.reads import Reads
from autotune.lm.shadow import CHANGES_ITSELF, Shadow, Slot
from autotune.lm.standins import StandIns, making_masks
from autotune.patching.patcher import Hooks, Maker, Place, is_native, patcher

RANDOM = "it draws random numbers, as dropout does in training mode, and a replay would repeat them"
CHANGES_ARGUMENT = "it changes one of its arguments in place, which a replay would skip"
_ATTENTION = mx.fast, "scaled_dot_product_attention"
_SETTINGS = frozenset({bool, int, float, str, type(None)})
_TOKEN_DTYPES = mx.int32, mx.uint32
# Stands for an array in a result that is kept as a template.
_ARRAY = type("Array", (), {})
# The stand-ins of the capture in progress, if they hand out terse masks.
_terse: ContextVar[StandIns | None] = ContextVar("terse", default=None)


class Call(NamedTuple):
    """A call of a model, or of its backbone.

    Attributes:
        forward: The `__call__` of the model's class.
        size: Its sequences, and the tokens of each.
        where: The keyword or the position of its cache, which is left out of the arguments.
    """

    forward: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    cache: Any
    size: tuple[int, ...]
    where: str | int = "cache"

    @property
    def is_batch(self) -> bool:
        """Whether it decodes several sequences, one token of each."""
        return self.size[0] > self.size[1] == 1

    @property
    def has_tokens(self) -> bool:
        """Whether its first argument is an array of 32-bit integers."""
        first: Any = self.arguments and self.arguments[0]
        return type(first) is mx.array and first.dtype in _TOKEN_DTYPES

    def signed(self) -> "Call":
        """Give the same call with signed tokens. That launches nothing."""
        if self.has_tokens and self.arguments[0].dtype == mx.uint32:
            return self.with_tokens(self.arguments[0].view(mx.int32))
        return self

    def with_tokens(self, tokens: mx.array) -> "Call":
        forward, (_, *rest), keywords, cache, _, where = self
        return Call(forward, (tokens, *rest), keywords, cache, tokens.shape[:2], where)

    def arrays(self) -> list[mx.array]:
        found: list[mx.array] = []
        for value in (*self.arguments, *self.keywords.values()):
            trees.arrays(value, found)
        return found

    def form(self) -> tuple[Any, ...]:
        """Give all that a graph assumes of the arguments."""
        return self.where, _form(self.arguments), *self.keywords, _form([*self.keywords.values()])

    def run(self, model: Any) -> Any:
        if isinstance(self.where, str):
            return self.forward(model, *self.arguments, **self.keywords, **{self.where: self.cache})
        before, after = self.arguments[: self.where], self.arguments[self.where :]
        return self.forward(model, *before, self.cache, *after, **self.keywords)


def _form(value: Any) -> Any:
    if (kind := type(value)) is mx.array:
        return value.shape, value.dtype
    if kind in _SETTINGS:
        return kind, value
    if kind in (list, tuple):
        return kind, *map(_form, value)
    raise Fallback(f"it was given a {kind.__name__}, which is neither an array nor a plain value")


@dataclass(frozen=True, slots=True)
class Step:
    """A call of a model as a graph.

    Its inputs are the call's arrays, those of `Caches.inputs`, and the weights, in that order. Its
    outputs are the result's arrays, and then those of `Caches.commit`.

    Attributes:
        slots: Where the model holds each weight.
        result: What the call returns, with a mark in place of each array.
        results: How many arrays that is.
        kept: For each array of a state, whether the model changes it in place.
        stored: For each weight that the model stores anew, its node and that of its new value.
        counted: Whether the model's code read a shape that holds a buffer's capacity.
    """

    graph: Graph
    slots: Sequence[Slot]
    result: Any
    results: int
    kept: Sequence[bool]
    stored: Sequence[tuple[Node, Node]]
    counted: bool

    def returned(self, outputs: Any) -> Any:
        """Take the call's result from an iterator over the graph's outputs."""
        return trees.refilled(self.result, outputs, _ARRAY)


def capture_step(
    call: Call,
    shadow: Shadow,
    reads: Reads,
    layout: Layout | None,
    caches: Sequence[mx.array] = (),
    offsets: Sequence[int] | None = None,
    terse: bool = False,
) -> Step:
    """Capture the call. With no layout it has no cache, and with `offsets` those are numbers.

    With `terse`, its code is given a mask's array only where a real cache would make one.
    """
    given, found = call.arrays(), dict[str, Any]()
    capacities = {array.shape[2] for array in caches if array.ndim == 4}
    counted: list[Shape] = []

    def run(*arrays: mx.array) -> list[mx.array]:
        handles = iter([array.__copy__() for array in arrays])
        own = list(islice(handles, len(given)))
        arguments, keywords = trees.refilled((call.arguments, call.keywords), iter(own))
        standins = layout and StandIns(layout, call.size[1], handles, offsets, terse)
        _terse.set(standins if terse else None)
        model = capture.unobserved(partial(shadow.copy, list(handles)))
        entries = standins and standins.entries
        before = _items(passed := (arguments, keywords))
        result = call._replace(arguments=arguments, keywords=keywords, cache=entries).run(model)
        if [*map(id, _items(passed))] != [*map(id, before)]:
            raise Fallback(CHANGES_ARGUMENT)
        found["results"] = len(outputs := trees.arrays(result))
        outputs += standins.outputs() if standins else []
        found.update(result=_template(result), kept=standins.kept if standins else ())
        return [*outputs, *own, *capture.unobserved(shadow.arrays)]

    inputs = [*given, *caches, *(slot.array for slot in shadow.slots)]
    shapes = {(mx.array, "shape"): partial(_noting, capacities, counted)}
    masks = dict.fromkeys([_ATTENTION, *_quantized_attentions()] * terse, _masking)
    whole = capture.capture(run, inputs, reads, step=_hooks(), shapes=shapes, masks=masks)
    return _trimmed(whole, len(given), shadow.slots, counted=bool(counted), **found)


def capture_either_way(
    call: Call, shadow: Shadow, reads: Reads, layout: Layout, caches: Sequence[mx.array]
) -> tuple[Step, Callable[..., Step]]:
    """Capture the call. Also give a function that does so for other `caches` and `offsets`."""
    again = partial(capture_step, call, shadow, reads, layout)
    try:
        return again(caches), again
    except Fallback as fallback:
        if fallback.reason != capture.NEEDS_VALUES:
            raise
    # Some models cut their mask to the cache's offset, but only if that mask is an array.
    again = partial(again, terse=True)
    return again(caches), again


def _items(tree: Any) -> list[Any]:
    """List a tree's containers and all that they hold."""
    return [tree, *(item for part in trees.parts(tree) or () for item in _items(part))]


def _template(result: Any) -> Any:
    def require_plain(value: Any) -> None:
        parts = trees.parts(value)
        if parts is None and type(value) not in (mx.array, *_SETTINGS):
            raise Fallback(f"it returns a {type(value).__name__}, which a replay cannot make")
        for part in parts or ():
            require_plain(part)

    require_plain(result)
    return trees.refilled(result, iter(_ARRAY, None))


def _trimmed(whole: Graph, given: int, slots: Sequence[Slot], **found: Any) -> Step:
    """Drop the outputs that only show whether the step changed an input, and the unread weights."""
    fixed, ends = len(whole.inputs) - len(slots), len(whole.outputs) - len(slots) - given
    weights = dict(zip(whole.inputs[fixed:], slots, strict=True))
    if list(whole.outputs[ends : ends + given]) != list(whole.inputs[:given]):
        raise Fallback(CHANGES_ARGUMENT)
    after = zip(weights, whole.outputs[ends + given :], strict=True)
    stored = [(old, new) for old, new in after if new is not old]
    for old, new in stored:
        from_weights = set(whole.inputs[:fixed]).isdisjoint(ordered([new]))
        if not from_weights or (old.shape, old.dtype) != (new.shape, new.dtype):
            raise Fallback(CHANGES_ITSELF)
    needed = ordered([*whole.outputs[:ends], *(node for pair in stored for node in pair)])
    if any(node.kind == "RandomBits" for node in needed):
        raise Fallback(RANDOM)
    read = weights.keys() & needed
    used = [node for node in weights if node in read]
    graph = as_rotations(simplify(Graph([*whole.inputs[:fixed], *used], whole.outputs[:ends])))
    return Step(graph, [weights[node] for node in used], stored=stored, **found)


def _hooks() -> Hooks:
    """Make each of a front end's composite calls one node, and forbid random numbers."""
    from autotune.compiler.passes.attention import QUANTIZED

    def one_node(kind: str, own: Any) -> Any:
        if type(own) is not FunctionType:
            return own
        return capture.composite(kind, own, *own.__code__.co_varnames[: own.__code__.co_argcount])

    drawing = (name for name, value in patcher.unhooked(mx.random).items() if is_native(value))
    hooks: dict[Place, Maker] = {(mx.random, name): _forbidden for name in drawing}
    for front in FRONT_ENDS:
        for path, _, name in (each.rpartition(".") for each in front.composites):
            if hasattr(module := front.module(path), name):
                hooks[module, name] = partial(one_node, name)
        for path, kind, name in (each.rsplit(".", 2) for each in front.mask_makers):
            if hasattr(owner := getattr(front.module(path), kind, None), name):
                hooks[owner, name] = making_masks
    return hooks | dict.fromkeys(_quantized_attentions(), partial(one_node, QUANTIZED))


def _quantized_attentions() -> list[Place]:
    name = "quantized_scaled_dot_product_attention"
    return [(base, name) for front in FRONT_ENDS if hasattr(base := front.module("base"), name)]


def _masking(own: Any) -> Any:
    """Wrap a function of attention, so that a terse mask over a stand-in's keys is spelled out."""

    def hook(*arguments: Any, **keywords: Any) -> Any:
        if (standins := _terse.get()) and len(arguments) == 3:
            keywords["mask"] = standins.mask_for(*arguments[:2], keywords.get("mask"))
        return own(*arguments, **keywords)

    return hook


def _forbidden(own: Any) -> Any:
    """A capture must not use up random numbers that the model's own step will draw."""

    def hook(*arguments: Any, **keywords: Any) -> Any:
        if capture.is_recording():
            raise Fallback(RANDOM)
        return own(*arguments, **keywords)

    return hook


def _noting(capacities: set[int], found: list[Shape], own: Any) -> property:
    """Stand in for `mx.array.shape`, and note the reads that may be of a buffer's or a mask's."""
    read = own.fget

    def shape(array: mx.array) -> Shape:
        sizes: Shape = read(array)
        # Hidden states have three axes, and may be as wide as a buffer is long.
        if len(sizes) in (2, 4, 5) and (sizes[-1] in capacities or sizes[-2] in capacities):
            caller = sys._getframe(1).f_globals.get("__name__")
            if capture.is_recording() and provenance.is_library(caller):
                found.append(sizes)
        return sizes

    return property(shape)
