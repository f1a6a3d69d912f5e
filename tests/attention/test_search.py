"""Attention through search and store on Metal. Kernels run; their times are made up."""

import pytest

from autotune.ops.attention.problem import Attention
from autotune.results import Status
from autotune.store import snapshot
from tests.attention import cases
from tests.metal.conftest import backend  # noqa: F401
from tests.metal.test_loop import tune

pytestmark = pytest.mark.metal


def test_a_winner_is_found_verified_and_stored(backend, db):  # noqa: F811
    problem = Attention(2, 1, 64, 200, 2, quantization=cases.Q4, causal=True, bounded=True)
    winners, trials = tune(backend, db, [cases.family(backend)], problem)
    assert {trial.status for trial in trials} == {Status.OK}
    [entry] = snapshot.read_entries(db, backend.device)
    assert entry == winners[problem]
    assert (entry.config.family, entry.problem.size_range) == ("metal_attention", (4, 1024))
