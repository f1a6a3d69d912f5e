"""Runs one model replayed and in stock MLX, side by side, each on caches of its own."""

import copy
from collections import Counter
from dataclasses import replace

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import CacheList, make_prompt_cache

import autotune
from autotune.compiler import capture
from autotune.lm import loans, model_hook
from autotune.results import Strategy

REPLAYED = None
# A GPU multiplies float32 as TF32 in some kernels and not in others.
_GPU_ROUNDING = 5e-3 if mx.default_device() == mx.gpu else 0


def tokens(count, batch=1):
    return mx.random.randint(0, 96, (batch, count))


def close(found, wanted, tolerance=1e-4):
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    tolerance = max(tolerance, _GPU_ROUNDING)
    found, wanted = (np.array(a.astype(mx.float32)) for a in (found, wanted))
    assert np.linalg.norm(found - wanted) <= tolerance * np.linalg.norm(wanted)


def same_caches(found, wanted, tolerance=1e-4):
    """Equal in everything but their spare slots."""
    for ours, theirs in zip(found, wanted, strict=True):
        assert type(ours) is type(theirs)
        if isinstance(ours, CacheList):
            same_caches(ours.caches, theirs.caches, tolerance)
            continue
        ours = _seen(ours)
        assert vars(ours).keys() == vars(theirs).keys()
        for name in vars(ours).keys() - {"keys", "values"}:
            _same(getattr(ours, name), getattr(theirs, name), tolerance)
        if hasattr(ours, "keys_and_values"):
            _same(ours.keys_and_values(), theirs.keys_and_values(), tolerance)


def _seen(cache):
    """What a program would find in the cache, which itself stays on loan."""
    if (loan := on_loan(cache)) is None:
        return cache
    twin, second = object.__new__(type(cache)), copy.copy(loan)
    _attributes(twin).update(_attributes(cache), **{loans._NAME: second})
    second._caches = [(lambda: twin) if each() is cache else lambda: None for each in loan._caches]
    second.groups = [
        replace(g, buffers=[*map(copy.copy, g.buffers)], positions=[*map(copy.copy, g.positions)])
        for g in loan.groups
    ]
    return twin


def _attributes(cache):
    return object.__getattribute__(cache, "__dict__")


def on_loan(cache):
    return _attributes(cache).get(loans._NAME)


def has_page(cache):
    loan = on_loan(cache)
    return bool(loan) and any(group.pages for group in loan.groups)


def _same(ours, theirs, tolerance):
    if isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            _same(*pair, tolerance)
    elif isinstance(ours, mx.array):
        close(ours, theirs, tolerance)
    else:
        assert (type(ours), ours) == (type(theirs), theirs)


class Twins:
    """`outcomes` counts the steps by why they were not replayed."""

    def __init__(self, model, cache=None, prompt=5, tolerance=1e-4, fuse=True):
        self.model, self.tolerance, self.outcomes = model, tolerance, Counter()
        autotune.fuse(model) if fuse else autotune.patch()
        self.ours = cache or make_prompt_cache(model)
        if prompt:
            self.stock(tokens(prompt), self.ours)
        self.theirs = copy.deepcopy(self.ours)

    def stock(self, given, cache):
        with model_hook.forced(self.model, Strategy.STOCK):
            return self.model(given, cache=cache)

    def step(self, count=1, batch=1):
        """Why the step was not replayed, after comparing its logits and caches with stock's."""
        given, before = tokens(count, batch), autotune.stats()["replayed"]
        found = self.model(given, cache=self.ours)
        outcome = model_hook.why_not_replayed(self.model)
        assert autotune.stats()["replayed"] - before == (outcome is REPLAYED and count <= 16)
        close(found, self.stock(given, self.theirs), self.tolerance)
        same_caches(self.ours, self.theirs, self.tolerance)
        self.outcomes[outcome] += 1
        return outcome

    def replays(self, *counts, batch=1):
        outcomes = [self.step(count, batch) for count in counts]
        assert outcomes == [REPLAYED] * len(counts), outcomes

    def both(self, change):
        """Changes both lists of caches, in place or by returning another."""
        for side in ("ours", "theirs"):
            if isinstance(changed := change(getattr(self, side)), list):
                setattr(self, side, changed)


def merged(model, lengths, make=make_prompt_cache):
    """The batch form of a cache for each prompt, as the batch generator makes it."""
    caches = [make(model) for _ in lengths]
    for cache, length in zip(caches, lengths, strict=True):
        model(tokens(length), cache=cache)
    return [layers[0].merge(layers) for layers in zip(*caches, strict=True)]


def traces(model):
    return [program for _, program in model_hook._runner(model).replayer.programs.values()]


def trusting(monkeypatch, function):
    """Lets a planted fault run in a capture, as if it were our own code."""
    is_ours = capture.is_ours
    monkeypatch.setattr(capture, "is_ours", lambda code: code is function.__code__ or is_ours(code))
