"""The whole product over the Metal back end: search, store and dispatch, and the selfcheck.

Kernels really run and are verified. Their times are made up, and stay in the test's database.
"""

import random
from dataclasses import replace

import pytest

from autotune.dispatch import dispatcher
from autotune.dispatch.tuned import tuned_matmul, tuned_quantized_matmul
from autotune.measure.harness import Harness
from autotune.measure.session import Session
from autotune.ops.ceilings import Ceilings
from autotune.ops.formats import Quantization
from autotune.ops.matmul.operands import random_operands
from autotune.ops.matmul.problem import Matmul
from autotune.results import STOCK, Status
from autotune.search import selfcheck, tuner
from autotune.search.effort import Effort
from autotune.store.database import open_store
from tests.accuracy import assert_matches_float64
from tests.metal.sampling import FAMILIES

pytestmark = pytest.mark.metal

DENSE = Matmul(4, 37, 264)
QUANTIZED = Matmul(24, 37, 256, "float16", quantization=Quantization())
MADE_UP_US = {STOCK.family: 100.0, "metal_skinny_mma": 50.0, "metal_quantized_gemm": 25.0}


def made_up_timer(stage, contender):
    time_us = MADE_UP_US.get(contender.config.family, 90.0)
    return lambda: time_us * random.uniform(0.999, 1.001)


def made_up_ceilings(backend):
    return Ceilings(bandwidth=1e11, flops=1e13, launch_us=1.0)


def tune(backend, db, families, *problems):
    harness = Harness(
        replace(backend, poison=False), tuple(families), made_up_timer, made_up_ceilings
    )
    with Session(harness) as session, open_store(db) as store:
        outcomes = tuner.tune(session, store, dict.fromkeys(problems, 1), Effort(trials=4))
        return {outcome.problem: outcome.entry for outcome in outcomes}, store.trials()


@pytest.fixture
def dispatching(tmp_path):
    """Leaves dispatch with no winners for the tests that follow."""
    yield
    dispatcher.use(tmp_path / "absent.db")


def test_search_store_and_dispatch(backend, db, dispatching):
    names = ("skinny", "skinny_mma", "quantized_gemm")
    winners, trials = tune(backend, db, map(FAMILIES.get, names), DENSE, QUANTIZED)
    assert {trial.status for trial in trials} == {Status.OK}
    assert {trial.config.family for trial in trials} == {f"metal_{name}" for name in names}
    assert winners[DENSE].config.family == "metal_skinny_mma"
    assert winners[QUANTIZED].speedup == pytest.approx(4, rel=0.01)

    dispatcher.use(db, backend)
    before = dispatcher.stats()["tuned"]
    x, (w,), *_ = operands = random_operands(DENSE, 1)
    for y in (tuned_matmul(x, w.values, transpose_b=True), tuned_matmul(x, w.values.T)):
        assert_matches_float64(DENSE, operands, [y])
    # The winner at M=24 serves its whole range.
    other = replace(QUANTIZED, m=19)
    x, (w,), *_ = operands = random_operands(other, 1)
    assert_matches_float64(other, operands, [tuned_quantized_matmul(x, *w[:3])])
    assert dispatcher.stats()["tuned"] == before + 3


def plan_of_bad_source(problem, params, backend):
    return FAMILIES["skinny_mma"].plan(problem, {**params, "bn": 12}, backend)


def test_source_that_does_not_compile_is_a_failed_trial(backend, db):
    broken = replace(FAMILIES["skinny_mma"], name="metal_broken", plan=plan_of_bad_source)
    winners, trials = tune(backend, db, [broken], DENSE)
    assert trials
    assert all("the fragments cover the tile" in trial.detail for trial in trials)
    assert winners[DENSE] is None


@pytest.mark.parametrize(
    "names",
    [["skinny", "quantized_gemv"], pytest.param(list(FAMILIES), marks=pytest.mark.slow)],
    ids=["two families", "every family"],
)
def test_the_selfcheck_passes(names, backend):
    with Session(Harness(backend, tuple(map(FAMILIES.get, names)))) as session:
        checks = list(selfcheck.run(session))
    assert [check for check in checks if check.result != "ok"] == []
    assert {check.family for check in checks} == {f"metal_{name}" for name in names}
