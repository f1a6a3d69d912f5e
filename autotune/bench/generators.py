"""Each job as mlx-lm's own generator runs it, one step at a time and without end."""

import copy
import time
from collections.abc import Generator
from contextlib import closing
from typing import Any, NamedTuple

import mlx.core as mx

from autotune.bench.jobs import Job
from autotune.bench.subject import CACHED_TOKENS, Subject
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


def refusal(subject: Subject, job: Job, cache: Cache) -> str | None:
    if job.name == "batch" and not caches.can_batch(subject.model, cache):
        return "mlx-lm cannot batch this model"
    return None


def start(subject: Subject, job: Job, cache: Cache) -> Steps:
    """The job's steps, after a copy of `cache`."""
    from mlx_lm.models.cache import can_trim_prompt_cache

    if job.name == "prompt":
        return _prompts(subject, job.m)
    if job.name == "batch":
        return _batch(subject, job.m, cache)
    if job.name != "verify":
        return _decode(subject, copy.deepcopy(cache))
    drafts = can_trim_prompt_cache(cache) and job.m - 1 <= _MOST_DRAFTS
    return (_speculate if drafts else _undrafted)(subject, job.m, copy.deepcopy(cache))


def finish() -> None:
    """Wait for the step that a generator has begun ahead of the one that it gave."""
    from mlx_lm.generate import generation_stream

    mx.synchronize(generation_stream)
    mx.synchronize()


def first_inputs(subject: Subject, job: Job, cache: Cache) -> tuple[mx.array, Cache]:
    """Tokens that are the same in every way, so that logits can be compared, and a new cache."""
    # As the samplers give them. Another dtype would be another size of step to a replay.
    tokens = mx.array([subject.tokens(job.m, CACHED_TOKENS)], mx.uint32)
    if job.name == "batch":
        return tokens.T, caches.batched(cache, job.m)
    return tokens, caches.empty(subject.model) if job.name == "prompt" else copy.deepcopy(cache)


def lone_step(subject: Subject, job: Job, cache: Cache) -> LoneStep:
    tokens, cache = first_inputs(subject, job, cache)
    began = time.perf_counter()
    if job.name == "prompt" and job.m > 1:
        subject.model(tokens[:, :-1], cache=cache)
        tokens = tokens[:, -1:]
    replays = dispatcher.steps[REPLAYED]
    logits = subject.model(tokens, cache=cache)
    built = time.perf_counter()
    mx.eval(logits)
    return LoneStep(logits, built - began, dispatcher.steps[REPLAYED] > replays)


def _decode(subject: Subject, cache: Cache) -> Steps:
    from mlx_lm.generate import generate_step

    first = mx.array(subject.tokens(1, CACHED_TOKENS))
    with closing(generate_step(first, subject.model, max_tokens=-1, prompt_cache=cache)) as tokens:
        for token, _ in tokens:
            yield [token]


def _prompts(subject: Subject, count: int) -> Steps:
    """A step is a whole prompt, up to its first token."""
    from mlx_lm.generate import generate_step

    prompt = mx.array(subject.tokens(count))
    while True:
        yield [token for token, _ in generate_step(prompt, subject.model, max_tokens=1)]


def _batch(subject: Subject, count: int, cache: Cache) -> Steps:
    from mlx_lm.generate import BatchGenerator

    sizes = {"completion_batch_size": count, "prefill_batch_size": count}
    with closing(BatchGenerator(subject.model, max_tokens=_ENDLESS, **sizes)) as batch:
        prompts = [[token] for token in subject.tokens(count, CACHED_TOKENS)]
        batch.insert(prompts, caches=[copy.deepcopy(cache) for _ in prompts])
        while True:
            yield [response.token for response in batch.next_generated()]


def _speculate(subject: Subject, count: int, cache: Cache) -> Steps:
    """The draft model costs nothing and always proposes token 0, so the time is the checking's.

    The context is held at one length. On CUDA, stock attention builds a plan for each new number
    of keys, once in a process, and whichever way came to a length first would pay for the others.
    """
    from mlx_lm.generate import speculative_generate_step
    from mlx_lm.models.cache import trim_prompt_cache

    proposal = mx.array([[[1.0, 0.0]]])

    def draft(tokens: mx.array, cache: Any) -> mx.array:
        return proposal

    first = mx.array(subject.tokens(1, CACHED_TOKENS))
    how = {"num_draft_tokens": count - 1, "max_tokens": _ENDLESS, "prompt_cache": cache}
    with closing(speculative_generate_step(first, subject.model, draft, **how)) as tokens:
        for token, _, drafted in tokens:
            trim_prompt_cache(cache, 1)
            # Every step ends with one token of the model's own.
            if not drafted:
                yield [token]


def _undrafted(subject: Subject, count: int, cache: Cache) -> Steps:
    """What the speculative generator asks of a model, for the steps that it cannot make."""
    tokens = mx.array([subject.tokens(count, CACHED_TOKENS)])
    while True:
        yield subject.model(tokens, cache=copy.deepcopy(cache)).argmax(-1)[0].tolist()
