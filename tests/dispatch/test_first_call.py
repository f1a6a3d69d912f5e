"""An entry is judged at its first call, wherever in a program that falls."""

import mlx.core as mx
import pytest

from autotune import explain, tuned_matmul
from autotune.dispatch import dispatcher, probes
from autotune.families import digest
from autotune.ops.matmul.problem import Matmul
from tests.dispatch.forcing import assert_close, counting, force_any, normal

PROBLEM = Matmul(4, 24, 128, "float16")
WITHIN = {
    "compile": mx.compile,
    "shapeless": lambda f: mx.compile(f, shapeless=True),
    "grad": lambda f: mx.grad(lambda x: f(x).sum()),
    "vmap": lambda f: lambda x: mx.vmap(f)(x[None]),
}


@pytest.fixture
def fresh(db):
    force_any(db, PROBLEM)
    caches = probes.probes_work, digest.of
    for cached in caches:
        cached.cache_clear()
    yield normal(4, 128), normal(24, 128)
    probes.probes_work.cache_clear()


@pytest.mark.parametrize("within", WITHIN)
def test_a_first_call_within_a_transform_spoils_nothing(fresh, within):
    x, w = fresh
    hits = int(within != "shapeless")
    with counting(tuned=hits, fallback=1 - hits):
        mx.eval(WITHIN[within](lambda x: tuned_matmul(x, w.T))(x))
    with counting(tuned=1):
        assert_close(tuned_matmul(x, w.T), x @ w.T)


def test_only_the_entries_that_are_called_are_judged(fresh, db):
    x, w = fresh
    force_any(db, *(PROBLEM.at(m) for m in range(5, 12)))
    digest.of.cache_clear()
    dispatcher.use(db.with_name("absent.db"))
    dispatcher.use(db)
    tuned_matmul(x, w, transpose_b=True)
    assert digest.of.cache_info().misses == 1


@pytest.mark.parametrize("probe", ["is_placeholder", "is_shapeless"])
@pytest.mark.parametrize("answer", [True, False])
def test_a_probe_that_no_longer_works_leaves_calls_to_mlx(fresh, monkeypatch, probe, answer):
    x, w = fresh
    monkeypatch.setattr(probes, probe, lambda *arguments: answer)
    with counting(tuned=0, fallback=1):
        assert mx.array_equal(tuned_matmul(x, w.T), x @ w.T)
    assert "traces calls" in explain(x, w.T).reason
