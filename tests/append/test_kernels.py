"""The kernels that append, against float64: on the device, or else simulated."""

import random
from dataclasses import replace

import mlx.core as mx
import pytest

from autotune.families import legality, registry
from autotune.measure.harness import Harness
from autotune.measure.session import Session
from autotune.ops.accuracy import misaligned
from autotune.ops.append.operands import random_operands, unflatten
from autotune.ops.append.operation import OPERATION
from autotune.ops.append.problem import Append
from autotune.ops.append.verification import among_nan, hard_cases, verify
from autotune.search import selfcheck
from tests.attention.test_kernels import VIEWS
from tests.cuda import cards
from tests.metal.conftest import backend as metal_backend  # noqa: F401

PLAIN = Append(4, 2, 64, 300, 2, batch=2, causal=True, dims=64, norm=1e-6)
# Points that divide 80 packed rows in different ways.
TEAMS = {
    "cuda": [{"splits": 1, "stages": 1}, {"row_warps": 1, "stages": 3}, {"row_warps": 4}],
    "metal": [{"splits": 1, "row_tiles": 2}, {"splits": 4, "row_tiles": 1}, {"row_tiles": 8}],
}


@pytest.fixture(params=[*cards.WHERE, pytest.param("metal", marks=pytest.mark.metal)])
def backend(request):
    """It claims cores enough to split the keys of a small problem."""
    if request.param == "metal":
        return request.getfixturevalue("metal_backend")
    found = cards.running(request.param)
    return replace(found, device=replace(found.device, cores=64))


def family_of(backend):
    [family] = registry.serving(backend.name, "append").values()
    return family


def plan(problem, backend, **wanted):
    family = family_of(backend)
    points = list(legality.legal_points(family, problem, backend))
    random.Random(problem.key).shuffle(points)
    point = next(p for p in points if wanted.items() <= p.items())
    return family.plan(problem.compiled, point, backend)


def check(problem, run):
    operands = random_operands(problem, 7)
    for name, call in [("ordinary", operands), *hard_cases(problem, operands)]:
        print(problem, name)
        verify(problem, call, run(call))


@pytest.mark.parametrize("problem", OPERATION.examples, ids=str)
def test_every_attribute_and_hard_case(backend, problem):
    if problem.value_norm and backend.name == "metal":
        assert "value_norm" in legality.why_unsupported(family_of(backend), problem, backend)
        return
    check(problem, plan(problem, backend, splits=4))


@pytest.mark.slow
@pytest.mark.parametrize("index", range(3))
def test_many_rows_in_one_team_or_several(backend, index):
    problem = Append(5, 1, 64, 290, 16, causal=True, dims=32)
    check(problem, plan(problem, backend, **TEAMS[backend.name][index]))


def test_a_long_cache_is_joined_by_a_second_launch(backend):
    problem = Append(2, 1, 64, 4097, 2, causal=True, sinks=True, dims=64)
    wanted = {"passes": 2} if backend.name == "cuda" else {}
    run = plan(problem, backend, splits=64, **wanted)
    for bounds in ([3300, 4090, 500, 470, 21], [0, 2, 0, 0, 0]):
        call = among_nan(random_operands(problem, 0), bounds)
        verify(problem, call, run(call))


def test_misaligned_arrays(backend):
    call = random_operands(PLAIN, 1)
    verify(PLAIN, call, plan(PLAIN, backend, splits=4)(unflatten(PLAIN, misaligned(call.arrays))))


@pytest.mark.parametrize("wild", [-(2**31), -5, 2**31 - 1])
def test_wild_bounds_touch_nothing_outside(backend, wild):
    call = random_operands(PLAIN, 4)._replace(bounds=mx.array([0, 300, wild, wild, wild]))
    assert mx.isfinite(plan(PLAIN, backend, splits=4)(call)[0]).all()


@pytest.mark.metal
def test_metal_leaves_the_unused_rows_of_the_page_as_stock_does(metal_backend):  # noqa: F811
    """Or a winner would be withdrawn at its first use, which compares whole outputs."""
    call = random_operands(PLAIN, 2)
    both = plan(PLAIN, metal_backend, splits=4)(call), OPERATION.stock_call(PLAIN)(*call.arrays)
    used = call.bounds[0, 4].item() + PLAIN.rows
    found, wanted = (outputs[1][:, :, used:] for outputs in both)
    assert wanted.any() and mx.array_equal(found, wanted)


@pytest.mark.metal
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_metal_reads_every_input_where_it_lies(metal_backend, dtype):  # noqa: F811
    """This problem fills all of Metal's buffers, and some with arrays of under 8 elements."""
    problem = replace(PLAIN, keys=40, dtype=dtype, sinks=True, dims=6)
    run, arrays = plan(problem, metal_backend, splits=1), random_operands(problem, 1).arrays
    for name, view in VIEWS.items():
        print(name)
        views = [view(a) if a.ndim == 4 else mx.repeat(a, 2, -1)[..., ::2] for a in arrays]
        call = unflatten(problem, views)
        verify(problem, call, run(call))


@pytest.mark.metal
@pytest.mark.slow
def test_metal_counts_the_new_keys_in_its_threadgroup_memory(metal_backend):  # noqa: F811
    problem = Append(4, 1, 512, 20, 16, causal=True, dims=64)
    points = legality.legal_points(family_of(metal_backend), problem, metal_backend)
    largest = max(points, key=lambda p: (p["row_tiles"], p["key_tiles"], -p["chunks"]))
    call = random_operands(problem, 0)
    verify(problem, call, plan(problem, metal_backend, **largest)(call))


@pytest.mark.metal
@pytest.mark.slow
def test_the_selfcheck_runs_every_example_that_metal_serves(metal_backend):  # noqa: F811
    with Session(Harness(metal_backend, (family_of(metal_backend),))) as session:
        checks = [(c.family, c.problem, c.result) for c in selfcheck.run(session)]
    assert checks == [("metal_append", str(problem), "ok") for problem in OPERATION.examples[:-1]]


@pytest.mark.metal
@pytest.mark.parametrize("splits", [6, 88])
def test_metal_splits_between_the_powers_of_two(metal_backend, splits):  # noqa: F811
    problem = Append(2, 1, 32, 1500, dims=32)
    check(problem, plan(problem, metal_backend, splits=splits, key_tiles=2))
