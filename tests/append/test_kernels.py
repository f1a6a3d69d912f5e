"""The kernels that append, against float64: on the device, or else simulated."""

import random
from dataclasses import replace

import mlx.core as mx
import pytest

from autotune.families import legality, registry
from autotune.ops.accuracy import misaligned
from autotune.ops.append import inputs
from autotune.ops.append.operands import unflatten
from autotune.ops.append.operation import OPERATION
from autotune.ops.append.problem import Append
from autotune.ops.append.verification import verify
from tests.cuda import cards

PLAIN = Append(4, 2, 64, 300, 2, batch=2, causal=True, dims=64, norm=1e-6)


@pytest.fixture(params=cards.WHERE)
def backend(request):
    """It claims cores enough to split the keys of a small problem."""
    found = cards.running(request.param)
    return replace(found, device=replace(found.device, cores=64))


def plan(problem, backend, **wanted):
    [family] = registry.serving(backend.name, "append").values()
    points = list(legality.legal_points(family, problem, backend))
    random.Random(problem.key).shuffle(points)
    point = next(p for p in points if wanted.items() <= p.items())
    return family.plan(problem.compiled, point, backend)


def check(problem, run):
    operands = inputs.random_operands(problem, 7)
    for name, call in [("ordinary", operands), *inputs.hard_cases(problem, operands)]:
        print(problem, name)
        verify(problem, call, run(call))


@pytest.mark.parametrize("problem", OPERATION.examples, ids=str)
def test_every_attribute_and_hard_case(backend, problem):
    check(problem, plan(problem, backend, splits=4))


@pytest.mark.slow
@pytest.mark.parametrize(
    "wanted", [{"splits": 1, "stages": 1}, {"row_warps": 1, "stages": 3}, {"row_warps": 4}], ids=str
)
def test_many_rows_in_one_team_or_several(backend, wanted):
    problem = Append(5, 1, 64, 290, 16, causal=True, dims=32)
    check(problem, plan(problem, backend, **wanted))


def test_a_long_cache_is_joined_by_a_second_launch(backend):
    problem = Append(2, 1, 64, 4097, 2, causal=True, sinks=True, dims=64)
    run = plan(problem, backend, splits=64, passes=2)
    for bounds in ([3300, 4090, 500, 470, 21], [0, 2, 0, 0, 0]):
        call = inputs.among_nan(inputs.random_operands(problem, 0), bounds)
        verify(problem, call, run(call))


def test_misaligned_arrays(backend):
    call = inputs.random_operands(PLAIN, 1)
    verify(PLAIN, call, plan(PLAIN, backend, splits=4)(unflatten(PLAIN, misaligned(call.arrays))))


@pytest.mark.parametrize("wild", [-(2**31), -5, 2**31 - 1])
def test_wild_bounds_touch_nothing_outside(backend, wild):
    call = inputs.random_operands(PLAIN, 4)._replace(bounds=mx.array([0, 300, wild, wild, wild]))
    assert mx.isfinite(plan(PLAIN, backend, splits=4)(call)[0]).all()
