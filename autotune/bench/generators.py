"""Runs each job through mlx-lm's own generator, one step at a time and without end."""

import copy
import itertools
import time
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any, NamedTuple

import mlx.core as mx

from autotune.bench.jobs import Job
from autotune.bench.loading import LoadedModel, lengthened
from autotune.dispatch import dispatcher
from autotune.dispatch.state import REPLAYED
from autotune.lm.verdicts import SHORT_CONTEXT
from autotune.workloads import caches
from autotune.workloads.caches import Cache

# Each item is the tokens of one step.
Steps = Generator[list[int], None, None]
Sampler = Callable[[mx.array], mx.array]

_SAMPLED = {"temp": 0.7, "top_p": 0.8, "top_k": 20}
_ENDLESS = 2**31
# Each draft costs the generator a few launches of its own, which would swamp a longer step.
_MOST_DRAFTS = 15


class LoneStep(NamedTuple):
    """A step outside any generator: its logits, the time to build its graph, and how it ran."""

    logits: mx.array
    graph_seconds: float
    replayed: bool


def why_unsupported(model: Any, job: Job, cache: Cache) -> str | None:
    """Say why mlx-lm cannot run this job, or give None."""
    if job.name == "batch" and job.kv_bits:
        return "mlx-lm cannot batch a quantized cache"
    if job.name == "batch" and not caches.can_batch(model, cache):
        return "mlx-lm cannot batch this model"
    return None


def start(loaded: LoadedModel, job: Job, short: Cache) -> Steps:
    """Start the job, on a copy of a short cache that is brought to the job's length and format."""
    if job.name == "prompt":
        return _prompts(loaded, job)
    cache = _own_cache(loaded, job, short)
    if job.name == "batch":
        return _batch(loaded, job.m, cache)
    if job.name != "verify":
        return _decode(loaded, cache, _sampler() if job.name == "sampled" else None)
    drafts = caches.can_trim(short, job.context) and job.m - 1 <= _MOST_DRAFTS
    return (_speculate if drafts else _undrafted)(loaded, job.m, cache)


def finish() -> None:
    """Wait for the device, on which a generator runs one step ahead of the tokens it gives."""
    from mlx_lm.generate import generation_stream

    mx.synchronize(generation_stream)
    mx.synchronize()


def first_inputs(loaded: LoadedModel, job: Job, cache: Cache) -> tuple[mx.array, Cache]:
    """Give fixed tokens, so that logits can be compared between strategies, and a new cache."""
    # As the samplers give them. Another dtype would be another size of step to a replay.
    tokens = mx.array([loaded.tokens(job.m, SHORT_CONTEXT)], mx.uint32)
    cache = _own_cache(loaded, job, cache)
    return (tokens.T, caches.batched(cache, job.m)) if job.name == "batch" else (tokens, cache)


def _own_cache(loaded: LoadedModel, job: Job, short: Cache) -> Cache:
    if job.name == "prompt":
        return caches.quantized(caches.empty(loaded.model), job.kv_bits)
    return lengthened(short, job.context, job.kv_bits)


def lone_step(loaded: LoadedModel, job: Job, cache: Cache) -> LoneStep:
    """Take the job's first step outside its generator."""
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


def _sampler() -> Sampler:
    """Make mlx-lm's sampler. Each draw is seeded, since the strategies share one random state."""
    from mlx_lm.sample_utils import make_sampler

    sampler, seeds = make_sampler(**_SAMPLED), itertools.count()

    def sample(logprobs: mx.array) -> Any:
        mx.random.seed(next(seeds))
        return sampler(logprobs)

    return sample


def _decode(loaded: LoadedModel, cache: Cache, sampler: Sampler | None) -> Steps:
    from mlx_lm.generate import generate_step

    first = mx.array(loaded.tokens(1, SHORT_CONTEXT))
    how = {"max_tokens": -1, "prompt_cache": cache, "sampler": sampler}
    with closing(generate_step(first, loaded.model, **how)) as tokens:
        for token, _ in tokens:
            yield [token]


def _prompts(loaded: LoadedModel, job: Job) -> Steps:
    """Read a whole prompt in each step, up to the first token of its reply."""
    from mlx_lm.generate import generate_step

    prompt = mx.array(loaded.tokens(job.m))
    while True:
        how = {"max_tokens": 1, "prompt_cache": _own_cache(loaded, job, [])}
        yield [token for token, _ in generate_step(prompt, loaded.model, **how)]


def _batch(loaded: LoadedModel, count: int, cache: Cache) -> Steps:
    from mlx_lm.generate import BatchGenerator

    sizes = {"completion_batch_size": count, "prefill_batch_size": count}
    with closing(BatchGenerator(loaded.model, max_tokens=_ENDLESS, **sizes)) as batch:
        prompts = [[token] for token in loaded.tokens(count, SHORT_CONTEXT)]
        batch.insert(prompts, caches=[copy.deepcopy(cache) for _ in prompts])
        # The generator merges them into a batch, and this copy would only take up memory.
        cache.clear()
        while True:
            yield [response.token for response in batch.next_generated()]


def _speculate(loaded: LoadedModel, count: int, cache: Cache) -> Steps:
    """Check the drafts of a model that costs nothing, and always proposes token 0.

    The context is held at one length. On CUDA, stock attention builds a plan for each new number
    of keys, once in a process, and the first strategy to reach a length would pay for the others.
    """
    from mlx_lm.generate import speculative_generate_step
    from mlx_lm.models.cache import trim_prompt_cache

    proposal = mx.array([[[1.0, 0.0]]])

    def draft(tokens: mx.array, cache: Any) -> mx.array:
        return proposal

    first = mx.array(loaded.tokens(1, SHORT_CONTEXT))
    how = {"num_draft_tokens": count - 1, "max_tokens": _ENDLESS, "prompt_cache": cache}
    with closing(speculative_generate_step(first, loaded.model, draft, **how)) as tokens:
        for token, _, drafted in tokens:
            trim_prompt_cache(cache, 1)
            # Every step ends with one token of the model's own.
            if not drafted:
                yield [token]


def _undrafted(loaded: LoadedModel, count: int, cache: Cache) -> Steps:
    """Make the calls of speculative decoding by hand, where mlx-lm's generator cannot.

    Each step is trimmed off again. A recurrent state or a full window cannot be, but does not grow.
    """
    tokens = mx.array([loaded.tokens(count, SHORT_CONTEXT)])
    while True:
        yield loaded.model(tokens, cache=cache).argmax(-1)[0].tolist()
        for layer in cache:
            if layer.is_trimmable():
                layer.trim(count)
