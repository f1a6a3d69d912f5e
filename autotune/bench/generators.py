"""Each job as mlx-lm's own generator runs it, one step at a time and without end."""

import copy
import time
from collections.abc import Generator
from contextlib import closing
from typing import Any, NamedTuple

import mlx.core as mx

from autotune.bench.jobs import Job
from autotune.bench.loading import CACHED_TOKENS, LoadedModel
from autotune.dispatch import dispatcher
from autotune.dispatch.state import REPLAYED
from autotune.workloads import caches
from autotune.workloads.caches import Cache

# Each item is the greedy tokens of one step.
Steps = Generator[list[int], None, None]

_ENDLESS = 2**31
# Each draft costs the generator a few launches of its own, which would swamp a longer step.
_MOST_DRAFTS = 15


class LoneStep(NamedTuple):
    """A step outside any generator: its logits, the time to build its graph, and how it ran."""

    logits: mx.array
    graph_seconds: float
    replayed: bool


def refusal(loaded: LoadedModel, job: Job, cache: Cache) -> str | None:
    if job.name == "batch" and not caches.can_batch(loaded.model, cache):
        return "mlx-lm cannot batch this model"
    return None


def start(loaded: LoadedModel, job: Job, cache: Cache) -> Steps:
    """The job's steps, after a copy of `cache`."""
    from mlx_lm.models.cache import can_trim_prompt_cache

    if job.name == "prompt":
        return _prompts(loaded, job.m)
    if job.name == "batch":
        return _batch(loaded, job.m, cache)
    if job.name != "verify":
        return _decode(loaded, copy.deepcopy(cache))
    drafts = can_trim_prompt_cache(cache) and job.m - 1 <= _MOST_DRAFTS
    return (_speculate if drafts else _undrafted)(loaded, job.m, copy.deepcopy(cache))


def finish() -> None:
    """Wait for the step that a generator has begun ahead of the one that it gave."""
    from mlx_lm.generate import generation_stream

    mx.synchronize(generation_stream)
    mx.synchronize()


def first_inputs(loaded: LoadedModel, job: Job, cache: Cache) -> tuple[mx.array, Cache]:
    """Give fixed tokens, so that logits can be compared between strategies, and a new cache."""
    # As the samplers give them. Another dtype would be another size of step to a replay.
    tokens = mx.array([loaded.tokens(job.m, CACHED_TOKENS)], mx.uint32)
    if job.name == "batch":
        return tokens.T, caches.batched(cache, job.m)
    return tokens, caches.empty(loaded.model) if job.name == "prompt" else copy.deepcopy(cache)


def lone_step(loaded: LoadedModel, job: Job, cache: Cache) -> LoneStep:
    tokens, cache = first_inputs(loaded, job, cache)
    began = time.perf_counter()
    if job.name == "prompt" and job.m > 1:
        loaded.model(tokens[:, :-1], cache=cache)
        tokens = tokens[:, -1:]
    replays = dispatcher.steps[REPLAYED]
    logits = loaded.model(tokens, cache=cache)
    built = time.perf_counter()
    mx.eval(logits)
    return LoneStep(logits, built - began, dispatcher.steps[REPLAYED] > replays)


def _decode(loaded: LoadedModel, cache: Cache) -> Steps:
    from mlx_lm.generate import generate_step

    first = mx.array(loaded.tokens(1, CACHED_TOKENS))
    with closing(generate_step(first, loaded.model, max_tokens=-1, prompt_cache=cache)) as tokens:
        for token, _ in tokens:
            yield [token]


def _prompts(loaded: LoadedModel, count: int) -> Steps:
    """A step is a whole prompt, up to its first token."""
    from mlx_lm.generate import generate_step

    prompt = mx.array(loaded.tokens(count))
    while True:
        yield [token for token, _ in generate_step(prompt, loaded.model, max_tokens=1)]


def _batch(loaded: LoadedModel, count: int, cache: Cache) -> Steps:
    from mlx_lm.generate import BatchGenerator

    sizes = {"completion_batch_size": count, "prefill_batch_size": count}
    with closing(BatchGenerator(loaded.model, max_tokens=_ENDLESS, **sizes)) as batch:
        prompts = [[token] for token in loaded.tokens(count, CACHED_TOKENS)]
        batch.insert(prompts, caches=[copy.deepcopy(cache) for _ in prompts])
        while True:
            yield [response.token for response in batch.next_generated()]


def _speculate(loaded: LoadedModel, count: int, cache: Cache) -> Steps:
    """The draft model costs nothing and always proposes token 0, so the time is the checking's.

    The context is held at one length. On CUDA, stock attention builds a plan for each new number
    of keys, once in a process, and the first strategy to reach a length would pay for the others.
    """
    from mlx_lm.generate import speculative_generate_step
    from mlx_lm.models.cache import trim_prompt_cache

    proposal = mx.array([[[1.0, 0.0]]])

    def draft(tokens: mx.array, cache: Any) -> mx.array:
        return proposal

    first = mx.array(loaded.tokens(1, CACHED_TOKENS))
    how = {"num_draft_tokens": count - 1, "max_tokens": _ENDLESS, "prompt_cache": cache}
    with closing(speculative_generate_step(first, loaded.model, draft, **how)) as tokens:
        for token, _, drafted in tokens:
            trim_prompt_cache(cache, 1)
            # Every step ends with one token of the model's own.
            if not drafted:
                yield [token]


def _undrafted(loaded: LoadedModel, count: int, cache: Cache) -> Steps:
    """What the speculative generator asks of a model, for the steps that it cannot make."""
    tokens = mx.array([loaded.tokens(count, CACHED_TOKENS)])
    while True:
        yield loaded.model(tokens, cache=copy.deepcopy(cache)).argmax(-1)[0].tolist()
