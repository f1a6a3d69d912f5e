"""Works out what tuning a model takes: its problems, its races, and what it can do without."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import mlx.core as mx

from autotune import backends
from autotune.bench import generators, loading, sampling, scaling
from autotune.bench.jobs import FULL_SIZES, Job
from autotune.bench.loading import ModelSpec
from autotune.errors import AutotuneError
from autotune.lm import verdicts
from autotune.lm.model_hook import MOST_TOKENS
from autotune.lm.verdicts import SHORT_CONTEXT
from autotune.ops.append.problem import Append
from autotune.ops.problem import Problem, weights_of
from autotune.results import STOCK, Entry, Verdict
from autotune.search import order
from autotune.search.order import Tier
from autotune.workloads import Workload, caches, model_problems, models, steps, vision

# A race over fewer cached tokens than this would only repeat the short one.
_LEAST_LONG = 512


@dataclass(frozen=True, slots=True)
class ModelPlan:
    """One model's work.

    Attributes:
        model: A `ModelSpec`, or the user's own loaded model.
        as_named: False for a loaded model, or if loading its name would give another format.
        jobs: Its races, the most useful first.
        notes: What is left out, for users.
        label: The name that its verdicts are stored with.
    """

    model: Any
    name: str
    as_named: bool
    fingerprints: tuple[str, ...]
    weight_bytes: int
    trace: model_problems.Trace
    jobs: tuple[Job, ...]
    notes: tuple[str, ...]
    label: str = ""

    @classmethod
    def of(
        cls,
        model: Any,
        ms: Sequence[int] | None = None,
        context: int | None = None,
        kv_bits: int | None = None,
        note: models.Note = lambda remark: None,
    ) -> Self:
        """Trace a `ModelSpec` or a loaded model. Nothing is evaluated."""
        if isinstance(model, ModelSpec):
            name, built, as_named = model.name, model.build(note)[0], not model.converted
        else:
            name, built, as_named = type(model).__module__.rpartition(".")[2], model, False
        weights, notes = built.parameters(), list[str]()
        try:
            if kv_bits and (reason := caches.why_unquantizable(built, kv_bits)):
                kv_bits, notes = None, [f"--kv-bits is left out: {reason}"]
            trace = model_problems.trace(built, ms, context, kv_bits)
            jobs = _fitted(built, _jobs(ms, context, kv_bits), context, notes.append)
        finally:
            built.update(weights)
        if isinstance(model, ModelSpec):
            trace = _with_vision(trace, model, built, (ms, context, kv_bits), notes.append)
        notes += [f"left to MLX: {reason}" for reason in trace.notes]
        size, names = loading.weight_bytes(built), verdicts.fingerprints(built)
        label = models.label(name, built)
        return cls(model, name, as_named, names, size, trace, jobs, tuple(notes), label)

    @property
    def fingerprint(self) -> str:
        """The name under which new verdicts are stored, which every front end finds."""
        return self.fingerprints[0]

    def verdicts(self, stored: Iterable[Verdict]) -> dict[Job, Verdict]:
        """Pick out the verdicts on this model's jobs that were reached with this software."""
        here = backends.current().environment
        by_key = {
            (v.model, v.batch, v.tokens, v.context): v for v in stored if v.environment == here
        }
        keys = {
            job: (verdicts.with_cache(self.fingerprint, job.kv_bits), *job.shape, job.context)
            for job in self.jobs
        }
        return {job: by_key[key] for job, key in keys.items() if key in by_key}

    def unraced(self, stored: Iterable[Verdict], entries: Mapping[str, Entry]) -> list[Job]:
        """List the jobs with no verdict, or with one older than an entry that their steps use."""
        found, tiers = (
            self.verdicts(stored),
            order.tiers(self.trace.calls, bool(self.trace.replayed)),
        )

        def is_current(job: Job, verdict: Verdict) -> bool:
            used = (
                entries[problem.key]
                for problem, tier in tiers.items()
                if problem.key in entries
                and order.tier(problem) in (tier_of(job), order.tier_of_step(job.m, 0))
                and (tier is not Tier.UNREPLAYED or not verdict.way.replays)
            )
            return all(entry.created < verdict.created for entry in used)

        return [job for job in self.jobs if not (job in found and is_current(job, found[job]))]

    def needless(
        self, stored: Iterable[Verdict], entries: Collection[Entry]
    ) -> Callable[[Problem], bool]:
        """Make a test for the problems that no step runs, given that the verdicts are to replay.

        Those are the parts of a fused winner, attention that is not in a replay's own form, and
        even that form for as long as every problem that appends has had a winner.
        """
        found = self.verdicts(stored)
        launched = set(map(weights_of, self.trace.replayed))
        fused = [e for e in entries if weights_of(e.problem) in launched and e.problem.parts]
        won = {weights_of(e.problem) for e in fused if e.config != STOCK and _few(e.problem)}
        lost = {part.key for e in fused if e.config == STOCK for part in _parts(e.problem)}
        parts = [
            (weights_of(part), weights_of(whole) in won)
            for whole in self.trace.replayed
            if order.tier(whole) < Tier.PROMPT
            for part in _parts(whole)
        ]
        # A part may belong to several fused problems, and all of them must have won.
        covered = {part for part, _ in parts} - {part for part, has_won in parts if not has_won}

        appends = {e.config != STOCK for e in entries if isinstance(e.problem, Append)} == {True}
        spare = {weights_of(p.attention) for p in self.trace.replayed if isinstance(p, Append)}
        launched -= spare if appends else set()

        def is_needless(problem: Problem) -> bool:
            raced = [v for job, v in found.items() if (job.m == 1) == (problem.step_tokens == 1)]
            replays = bool(raced) and all(verdict.way.replays for verdict in raced)
            weights = weights_of(problem)
            if not replays or weights in launched:
                return False
            if problem.as_replayed != problem or weights in spare:
                return any(verdict.context > SHORT_CONTEXT for verdict in raced)
            return weights in covered and _few(problem) and problem.key not in lost

        return is_needless


def _with_vision(
    trace: model_problems.Trace, spec: ModelSpec, built: Any, usage: Any, note: models.Note
) -> model_problems.Trace:
    """Add a model's vision tower, and its steps as mlx-vlm takes them, whose fusions may differ."""
    try:
        if not isinstance(built, vision.TextOnly):
            if not models.has_vision(built):
                return trace
            if not vision.is_installed():
                raise AutotuneError(vision.NOT_INSTALLED)
            built, _ = models.build(spec.name, spec.dtype, spec.packing, sighted=True)
            trace = model_problems.with_steps_of(trace, model_problems.trace(built, *usage))
        return model_problems.with_tower(trace, built.whole(), usage[0], note)
    except AutotuneError as error:
        note(f"the vision tower is left out: {error}")
        return trace


def tier_of(job: Job) -> Tier:
    """Give the stage of the search after which this job can be raced."""
    return order.tier_of_step(job.m, job.context)


def combined(named: Workload, plans: Sequence[ModelPlan]) -> Workload:
    """Add up the calls of the named problems and of each model."""
    calls = dict(named)
    for problem, count in (item for plan in plans for item in plan.trace.calls.items()):
        calls[problem] = calls.get(problem, 0) + count
    return calls


def _few(problem: Problem) -> bool:
    return Tier.LONG_CONTEXT < order.tier(problem) < Tier.PROMPT


def _parts(problem: Problem) -> Iterator[Problem]:
    for part in problem.parts:
        yield part
        yield from _parts(part)


def _jobs(ms: Sequence[int] | None, context: int | None, kv_bits: int | None) -> list[Job]:
    """List one step of each kind that is tuned, over a short cache and a long one."""
    few = [m for m in ms or (1, 4) if m <= MOST_TOKENS]
    size = min((m for m in few if m > 1), key=lambda m: abs(m - 4), default=None)
    usual = scaling.SLOW_CONTEXT if backends.current().name == "cpu" else FULL_SIZES["long"]
    longest = context - scaling.GENERATED if context else usual
    long, jobs = min(usual, longest), []
    if 1 in few:
        jobs += [Job("decode", None, cached) for cached in (SHORT_CONTEXT, long, longest)]
    if size:
        jobs += [Job("verify", size), Job("batch", size), Job("verify", size, long)]
        jobs.append(Job("batch", size, min(long, steps.MIDDLING - scaling.GENERATED)))
    # mlx-lm quantizes a cache only once it is long, so the plain one is raced as well.
    jobs += [replace(job, kv_bits=kv_bits) for job in jobs if kv_bits and job.name != "batch"]
    return sorted(jobs, key=lambda job: job.m > 1)


def _fitted(model: Any, jobs: list[Job], context: int | None, note: models.Note) -> tuple[Job, ...]:
    """Keep the jobs that mlx-lm can run, with contexts that the model and the memory allow."""
    cache = caches.empty(model)
    with loading.failing_plainly(), model_problems.watching(model):
        model(mx.zeros((1, 1), mx.int32), cache=cache)
        reasons = {job: generators.why_unsupported(model, job, cache) for job in jobs}
    positions = models.longest_context(model)
    if context and positions and context > positions:
        note(f"contexts over {positions:,} tokens are left out, since the model allows no more")
    if any(job.kv_bits for job in jobs) and (reason := caches.why_partly_quantized(cache)):
        note(reason)
    fitted = []
    for job in jobs:
        if reasons[job]:
            continue
        if job.cached != SHORT_CONTEXT:
            job = replace(job, cached=min(job.cached, (positions or 2**31) - scaling.GENERATED))
            # Where mlx-lm cannot speculate, one verdict on such steps is enough.
            drafts = job.name != "verify" or caches.can_trim(cache, job.cached)
            if job.cached < _LEAST_LONG or not drafts:
                continue
            if (
                fits := scaling.context_that_fits(model, job, cache, len(sampling.strategies()))
            ) < job.cached:
                instead = f"cut to {fits:,}" if fits >= _LEAST_LONG else "left out"
                note(f"the race for {job} is {instead}, to fit in memory")
                if fits < _LEAST_LONG:
                    continue
            job = replace(job, cached=fits)
        fitted.append(job)
    for reason in dict.fromkeys(filter(None, reasons.values())):
        note(f"batches are left out: {reason}")
    return tuple(dict.fromkeys(fitted))
