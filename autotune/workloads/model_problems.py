"""Finds a model's problems by building the graphs of its steps, which are never run."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map_with_path

from autotune.dispatch import dispatcher
from autotune.errors import AutotuneError
from autotune.lm import model_hook
from autotune.lm import problems as replayed
from autotune.ops.attention.problem import Attention
from autotune.ops.formats import DTYPE_NAMES
from autotune.ops.matmul.problem import Matmul
from autotune.ops.problem import Problem
from autotune.ops.sampling.problem import Sampling
from autotune.patching import hooks, layouts, recording
from autotune.patching.patcher import Hooks, patcher
from autotune.results import Strategy
from autotune.workloads import Workload, caches, layers, models, steps, without_weights
from autotune.workloads.steps import Step

Calls = dict[Step, Counter[Problem]]

# mlx-lm decodes up to this many rows together. Beyond is prefill, whose logits it never evaluates.
_LARGEST_BATCH = 32
# A recurrent layer's graph grows with the sequence, and its products depend only on M.
_LONGEST_TRAINED = 64
# Some models evaluate as they go, to save memory, which here would run all their layers.
_NEVER_EVALUATING: Hooks = dict.fromkeys(
    [(mx, "eval"), (mx, "async_eval")], lambda own: lambda *arrays: None
)
_RUN_AND_TUNE = "`run --tune` tunes what a program really runs"


class Trace(NamedTuple):
    """A model's problems.

    Attributes:
        calls: All of them, with their calls in the assumed mix of steps.
        notes: The reason for each kind of call that is never tuned.
        plain: The calls of each step, as the model's own code makes them.
        replayed: Those that a replayed step launches when its fused problems have winners.
    """

    calls: Workload
    notes: list[str]
    plain: Calls
    replayed: set[Problem]


def trace(
    model: Any, ms: Sequence[int] | None, context: int | None = None, kv_bits: int | None = None
) -> Trace:
    """List the problems at each M, or in typical use. The model loses its weights."""
    found = Trace(Counter(), [], {}, set())
    with watching(model):
        for step in steps.fresh(ms):
            found.plain[step] = calls = _evaluated(model, step, caches.empty(model), ms)
            found.calls.update({problem: count * step.times for problem, count in calls.items()})
        prompts = steps.more_prompts(ms, context or models.longest_context(model), kv_bits)
        # A model that cannot take one of these is never given one.
        with suppress(AutotuneError):
            for step, cache in _after_a_prompt(model, prompts, caches.empty(model)):
                for problem, count in _evaluated(model, step, cache, ms).items():
                    if not isinstance(problem, Attention) or problem.prompt:
                        found.calls.setdefault(problem, count * step.times)
        # Only from here do the reasons matter: most prompts' attention is MLX's own.
        read = dispatcher.meter()
        generating = steps.generating(ms, models.longest_context(model), context, kv_bits)
        for step, cache in _after_a_prompt(model, generating, caches.empty(model)):
            found.plain[step], logits = _calls(model, step, cache)
            found.calls.setdefault(_sampling(logits), step.times)
        found.notes.extend(sorted(reason for reason in read() if isinstance(reason, str)))
        replays = _replays(model, steps.replayed(generating, ms), found.plain)
        for calls in replays.values():
            found.replayed.update(_outermost(calls))
        for step in filter(found.plain.__contains__, generating):
            for problem, count in (replays.get(step, Counter()) | found.plain[step]).items():
                for each in _on_the_way(problem, step):
                    found.calls.setdefault(each, count * step.times)
    if not found.calls:
        raise AutotuneError(f"the model's step has no product to tune; {models.RECORD_INSTEAD}")
    return found._replace(calls=_one_for_each_entry(found.calls))


def with_steps_of(found: Trace, other: Trace) -> Trace:
    """Add the problems that only another front end's steps of the same model run."""
    known = {problem.key for problem in found.calls}
    new = {problem: calls for problem, calls in other.calls.items() if problem.key not in known}
    return found._replace(calls={**found.calls, **new}, replayed=found.replayed | other.replayed)


def with_tower(found: Trace, whole: Any, ms: Sequence[int] | None, note: models.Note) -> Trace:
    """Add the products of the linear layers outside the language model, for each size of image.

    Each architecture's tower takes its image in another form, so the layers are called one by one.
    """
    linear = {
        path: layer
        for path, layer in whole.named_modules()
        if isinstance(layer, nn.Linear | nn.QuantizedLinear)
        and not path.startswith("language_model.")
    }
    seeing = [layer for path, layer in linear.items() if "audio" not in path]
    sizes = [m for m in ms or steps.PATCHES if m > _LARGEST_BATCH]
    if len(seeing) < len(linear):
        note(f"the audio tower is left out; {_RUN_AND_TUNE}")
    if seeing and not sizes:
        note(f"the vision tower is left out, since --m has no size over {_LARGEST_BATCH}")
    elif seeing:
        note(f"the vision tower's attention and convolutions are left out; {_RUN_AND_TUNE}")
    with watching(whole):
        read = dispatcher.meter()
        for layer, m in product(seeing, sizes):
            width = layer.weight.shape[1] * 32 // getattr(layer, "bits", 32)
            # Only affine scales are in the activations' dtype.
            dtype = layer.get("biases", layer.weight).dtype
            layer(mx.zeros((m, width), mx.bfloat16 if dtype == mx.uint32 else dtype))
        calls = Counter(found.calls) + recording.problems(read())
    # mlx-vlm's server runs top-p in float32.
    calls |= {replace(p, dtype="float32"): calls[p] for p in calls if isinstance(p, Sampling)}
    return found._replace(calls=_one_for_each_entry(calls))


def trace_training(model: Any, ms: Sequence[int] | None) -> Workload:
    """List the products of `mlx_lm.lora`, forward and backward, but for the tiny adapters' own."""
    calls: Counter[Problem] = Counter()
    model.train()
    with watching(model):
        for m, times in (dict.fromkeys(ms, 1) if ms else steps.TRAINING).items():
            length = max(size for size in range(1, _LONGEST_TRAINED + 1) if m % size == 0)
            read = dispatcher.meter()
            with models.explaining("its training step cannot be traced"):
                tokens = mx.zeros((m // length, length), mx.int32)
                patcher.call(partial(model, tokens), lazy=_NEVER_EVALUATING)
            for problem, count in recording.problems(read()).items():
                both = filter(None, (problem, problem.backward))
                calls.update(dict.fromkeys(both, count * times))
    return dict(calls)


@contextmanager
def watching(model: Any) -> Iterator[None]:
    """Replace the model's weights by ones that take no memory, and count its calls."""
    model.update(tree_map_with_path(partial(_hollow, {}), model.parameters()))
    tracing = dispatcher.paused("a model is being traced")
    with tracing, hooks.counting(), model_hook.forced(model, Strategy.TUNED):
        yield


def _replays(model: Any, chosen: list[Step], plain: Calls) -> Calls:
    """List each step's problems when replayed. To save time, only the first layers are traced."""
    whole, cached = len(getattr(model, "layers", ())), len(caches.empty(model))
    found: Calls = {}
    with suppress(AutotuneError), layers.first_of_each_kind(model) as count:
        cache = caches.empty(model)
        few = _replayed(model, chosen, cache[:count] if len(cache) == cached else cache)
        found = {step: _scaled(calls, whole / count, plain[step]) for step, calls in few.items()}
    # Some models count on having all their layers.
    return found if any(found.values()) else _replayed(model, chosen, caches.empty(model))


def _replayed(model: Any, chosen: list[Step], empty: caches.Cache) -> Calls:
    found = {}
    for step, cache in _after_a_prompt(model, chosen, empty):
        # One step brings a sliding window's buffer to the size that it will keep.
        _calls(model, step, cache)
        if step.m == 1:
            # No layer is skipped here, since mlx-vlm's each prepare a weight at their first token.
            patcher.call(partial(model, _tokens(step), cache=cache), lazy=_NEVER_EVALUATING)
        found[step] = replayed.problems(model, _tokens(step), cache)
    return found


def _outermost(calls: Counter[Problem]) -> Counter[Problem]:
    """Drop the parts of fused calls, which are counted too while those have no winner."""
    return calls - Counter(part for problem in calls.elements() for part in problem.parts)


def _scaled(few: Counter[Problem], ratio: float, plain: Counter[Problem]) -> Counter[Problem]:
    """Scale a few layers' calls to the whole model, but never past those of a call's parts."""

    def calls(problem: Problem) -> int:
        known = [plain[each] for each in problem.parts or [problem] if each in plain]
        return min([round(few[problem] * ratio), *known])

    return Counter({problem: calls(problem) for problem in few})


def _after_a_prompt(
    model: Any, chosen: list[Step], begun: caches.Cache
) -> Iterator[tuple[Step, caches.Cache]]:
    _calls(model, Step(1, 4, 0, 1), begun)
    with layers.once(model, every=False):
        batches = any(step.batch > 1 for step in chosen) and caches.can_batch(model, begun)
    longer: dict[object, caches.Cache] = {(0, None): caches.empty(model)}
    for step in chosen:
        if (kind := (step.cached, step.kv_bits)) not in longer:
            longer[kind] = caches.lengthened(begun, *kind)
        if step.batch == 1 or batches:
            yield step, caches.batched(longer[kind], step.batch)


def _on_the_way(problem: Problem, step: Step) -> list[Problem]:
    """Add the sizes that a problem passes through as its context grows.

    A replay's buffers may have fewer spare slots than those of the layers that stood in here.
    """
    if problem.size < step.cached:
        return [problem]
    return [problem, *(problem.at(size) for size in steps.PASSED if size < problem.size)]


def _sampling(logits: mx.array) -> Sampling:
    """Name the filters that a sampler runs on these logits. One entry serves any step's rows."""
    return Sampling(1, logits.shape[-1], DTYPE_NAMES[logits.dtype])


def _tokens(step: Step) -> mx.array:
    return mx.zeros((step.batch, step.tokens), mx.int32)


def _evaluated(
    model: Any, step: Step, cache: caches.Cache, ms: Sequence[int] | None
) -> Counter[Problem]:
    """Give the calls of a step by itself. A prompt's logits count only at an M that was named."""
    calls, logits = _calls(model, step, cache, alone=True)
    if not ms and step.m > _LARGEST_BATCH:
        calls -= Counter(p for p in calls if isinstance(p, Matmul) and p.n == logits.shape[-1])
    return calls


def _calls(
    model: Any, step: Step, cache: caches.Cache, alone: bool = False
) -> tuple[Counter[Problem], mx.array]:
    """Build one step, which moves the cache on. Return its calls and its logits.

    A step that is `alone` has none before or after it.
    """
    read = dispatcher.meter()
    failure = f"its step cannot be traced at M={step.m}"
    with models.explaining(failure), layers.once(model, every=alone) as skipped:
        logits = patcher.call(partial(model, _tokens(step), cache=cache), lazy=_NEVER_EVALUATING)
    calls = recording.problems(read()) + skipped
    return calls - Counter({p: calls[p] for p in calls if _is_in_a_scan(p, step)}), logits


def _is_in_a_scan(problem: Problem, step: Step) -> bool:
    """Say whether a batched product is one of the many tiny ones that a recurrence poses.

    Over a prompt, its rows are a fixed chunk's. For one token, it is a dot or an outer product.
    """
    if not isinstance(problem, Matmul) or problem.batch == 1:
        return False
    return problem.m % step.tokens > 0 or 1 in (problem.n, problem.k)


def _one_for_each_entry(calls: Workload) -> Workload:
    """Merge the problems that share an entry into the largest of them."""
    shared: dict[str, list[Problem]] = {}
    for problem in calls:
        shared.setdefault(problem.key, []).append(problem)
    return {
        max(alike, key=lambda p: p.size): sum(calls[p] for p in alike) for alike in shared.values()
    }


def _hollow(transposed: dict[object, bool], path: str, weight: mx.array) -> mx.array:
    """Make a memoryless copy of a weight. `transposed` caches layouts, which are slow to read."""
    hollow = without_weights.hollow(weight.shape, weight.dtype)
    if (role := (re.sub(r"\d+", "", path), weight.shape, weight.dtype)) not in transposed:
        packed = path.endswith(("scales", "biases"))
        transposed[role] = not packed and without_weights.is_transposed(weight)
    layouts.notes(hollow).transposed = transposed[role]
    return hollow
