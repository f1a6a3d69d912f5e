"""A winner that a system update breaks costs one warning, and never the program."""

import warnings
from dataclasses import replace
from types import SimpleNamespace

import pytest

from autotune import explain, tuned_matmul
from autotune.backends import metal
from autotune.dispatch import dispatcher, first_use
from autotune.families import legality
from autotune.ops.matmul.problem import Matmul
from tests import winners
from tests.dispatch.forcing import assert_close, counting, normal
from tests.metal.device import launch_on
from tests.metal.sampling import FAMILIES

pytestmark = pytest.mark.metal

PROBLEMS = [Matmul(m, 24, 128, "float16") for m in (3, 4)]
LOG = (
    "[metal::Device] Unable to build metal library from source\nmetal/x.h:9:1: error: no such type"
)


@pytest.fixture
def system(backend, db, tmp_path, monkeypatch):
    """Starts dispatch afresh on a build of the system, whose kernels pass through `fault`."""
    monkeypatch.setattr(first_use, "locations", SimpleNamespace(cache=lambda: tmp_path))
    family = FAMILIES["skinny"]
    points = [(p, next(legality.legal_points(family, p, backend))) for p in PROBLEMS]
    entries = [winners.made_up(p, family.name, backend, **point) for p, point in points]

    def boot(build, fault):
        def launcher(launch):
            return fault(launch_on(backend, launch))

        monkeypatch.setattr(metal, "system_build", lambda: build)
        booted = replace(backend, launcher=launcher)
        winners.store(db, *entries, backend=booted)

    yield boot
    dispatcher.use(tmp_path / "absent.db")


def multiply():
    w = normal(24, 128)
    for problem in PROBLEMS * 2:
        x = normal(problem.m, 128)
        assert_close(tuned_matmul(x, w, transpose_b=True), x @ w.T)


def test_a_winner_is_proved_once_for_each_build(system):
    for build, proofs in (("25A1", 2), ("25A1", 0), ("25B2", 2)):
        launches = []
        system(build, lambda outputs, seen=launches: seen.append(1) or outputs)
        with counting(tuned=4):
            multiply()
        assert len(launches) == 4 + proofs


def refused(outputs):
    raise RuntimeError(LOG)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (refused, "metal/x.h:9: error: no such type"),
        (lambda outputs: [y * 2 for y in outputs], "differs from stock"),
        (lambda outputs: [y * float("nan") for y in outputs], "differs from stock"),
    ],
)
def test_a_broken_winner_falls_back_with_one_warning(system, fault, cause):
    system("25A1", lambda outputs: outputs)
    multiply()
    system("25B2", fault)
    with warnings.catch_warnings(record=True) as caught, counting(tuned=0, fallback=4):
        warnings.simplefilter("always")
        multiply()
    assert len(caught) == 1 and cause in str(caught[0].message)
    assert cause in explain(normal(4, 128), normal(24, 128), transpose_b=True).reason
