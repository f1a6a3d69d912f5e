"""Forces in a winner that runs on this machine: a kernel of ours on a GPU, else a rewrite."""

from contextlib import contextmanager

import mlx.core as mx
import numpy as np
import pytest

import autotune
from autotune import backends
from autotune.families import legality, registry
from autotune.ops.accuracy import to_float64
from tests import winners


def force_any(db, *problems):
    backend, entries = backends.current(), []
    families = sorted(registry.serving(backend.name, "matmul").values(), key=_preference)
    for problem in problems:
        family, point = next(
            (f, p) for f in families for p in legality.legal_points(f, problem, backend)
        )
        entries.append(winners.made_up(problem, family.name, **point))
    winners.store(db, *entries)


def _preference(family):
    return not family.sources, "split" in family.name, family.name != "upcast"


@contextmanager
def counting(tuned, fallback=0):
    before = autotune.stats()
    yield
    after = autotune.stats()
    made = [after[key] - before[key] for key in ("tuned", "fallback")]
    assert made == [tuned, fallback]


def normal(*shape, dtype=mx.float16, seed=0):
    values = mx.random.normal(shape, key=mx.random.key(seed + sum(shape))).astype(dtype)
    mx.eval(values)
    return values


def assert_close(got, want):
    """Equal in shape and dtype, and in value up to a different order of summation."""
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    tolerance = 4e-2 if got.dtype == mx.bfloat16 else 6e-3
    got, want = to_float64(got), to_float64(want)
    scale = np.abs(want).max(initial=0, where=np.isfinite(want))
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale)


def also_on_gpu(test):
    """The test runs anywhere, and is among those of `-m gpu` where there is one."""
    return pytest.mark.gpu(test) if mx.cuda.is_available() else test
