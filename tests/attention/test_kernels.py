"""Both attention kernels against float64: on the device where there is one, or else simulated."""

from dataclasses import replace

import mlx.core as mx
import pytest

from autotune.backends.launch import collecting
from autotune.ops.accuracy import misaligned
from autotune.ops.attention.operands import Operands, random_operands, unflatten
from autotune.ops.attention.problem import Attention
from autotune.ops.attention.verification import among_nan, verify
from tests.attention import cases
from tests.cuda import cards
from tests.metal.conftest import backend as metal_backend  # noqa: F401

PLAIN = Attention(4, 2, 64, 300, 2, batch=2, causal=True)
BOUNDED = replace(PLAIN, bounded=True)
PACKED = replace(PLAIN, quantization=cases.Q8)


@pytest.fixture(params=[*cards.WHERE, pytest.param("metal", marks=pytest.mark.metal)])
def backend(request):
    """It claims cores enough to split the keys of a small problem."""
    if request.param == "metal":
        return request.getfixturevalue("metal_backend")
    found = cards.running(request.param)
    return replace(found, device=replace(found.device, cores=64))


@pytest.mark.parametrize("problem", cases.PROBLEMS, ids=str)
def test_every_attribute(backend, problem):
    cases.check(problem, cases.plan(problem, backend, splits=4))


@pytest.mark.slow
@pytest.mark.parametrize("problem", cases.RARER, ids=str)
def test_rarer_sizes_and_pairings(backend, problem):
    cases.check(problem, cases.plan(problem, backend))


@pytest.mark.parametrize("splits", [1, 4])
def test_the_hard_cases(backend, splits):
    problem = Attention(2, 1, 64, 270, 2, causal=True, mask="boolean", bounded=True)
    cases.check(problem, cases.plan(problem, backend, splits=splits), hard=True)


@pytest.mark.slow
def test_every_value_of_every_parameter(backend):
    problem = Attention(16, 1, 64, 20_000, 8, causal=True, sinks=True)
    untried = {(name, v) for name, values in cases.family(backend).space.items() for v in values}
    points = cases.points(problem, backend)
    while len(untried & (point := max(points, key=lambda p: len(untried & p.items()))).items()):
        untried -= point.items()
        plan = cases.family(backend).plan(problem.compiled, point, backend)
        cases.check(problem.at(531), plan)


def test_a_long_cache_is_joined_by_a_second_launch(backend):
    problem = Attention(2, 1, 64, 4097, 2, causal=True, sinks=True, bounded=True)
    wanted = {"passes": 2} if backend.name == "cuda" else {}
    plan = cases.plan(problem, backend, splits=64, **wanted)
    for bounds in ([3300, 4090, 500], [0, 2, 0]):
        call = among_nan(random_operands(problem, 0), mx.array(bounds))
        verify(problem, call, plan(call))


@pytest.mark.parametrize("where", cards.WHERE)
@pytest.mark.parametrize(
    "problem",
    [
        Attention(8, 1, 64, 301, 8, causal=True, sinks=True),
        Attention(5, 1, 128, 301, 7, "float16", quantization=cases.Q8, mask="boolean"),
        Attention(8, 1, 256, 140, 8, quantization=cases.Q4, causal=True, bounded=True),
    ],
    ids=str,
)
def test_hopper_multiplies_64_rows_at_once(where, problem):
    """Each block takes several tiles, so queries that were lost after the first would show."""
    wanted = {"row_warps": 4, "warp_keys": 64, "splits": 1}
    cases.check(problem, cases.plan(problem, cards.running(where, "cuda_warpgroup"), **wanted))


@pytest.mark.parametrize("where", cards.WHERE)
@pytest.mark.parametrize(
    ("problem", "row_warps", "warp_keys"),
    [
        (Attention(4, 2, 256, 230, 77, causal=True, window=70), 8, 64),
        (Attention(3, 1, 64, 90, 90, "float16", 2, causal=True, window=9, mask="boolean"), 4, 32),
        (Attention(2, 1, 64, 150, 40, quantization=cases.Q4, mask="additive", sinks=True), 4, 64),
        (Attention(2, 1, 64, 99, 99, quantization=cases.Q8, causal=True), 4, 16),
        (Attention(1, 1, 512, 70, 70, causal=True, window=66), 4, 64),
        (Attention(4, 1, 128, 90, 17, batch=2, causal=True, mask="boolean"), 8, 64),
    ],
    ids=str,
)
def test_a_prompt(where, problem, row_warps, warp_keys):
    backend = cards.running(where, "cuda_warpgroup")
    plan = cases.plan(problem, backend, row_warps=row_warps, key_warps=1, warp_keys=warp_keys)
    cases.check(problem, plan, hard=problem.head_size < 128)


@pytest.mark.parametrize("where", cards.WHERE)
@pytest.mark.parametrize(
    ("problem", "row_warps", "key_warps", "warp_keys"),
    [
        (Attention(1, 1, 512, 200, 70, causal=True, window=150), 4, 1, 64),
        (Attention(2, 1, 64, 170, 90, causal=True, mask="boolean"), 4, 2, 16),
    ],
    ids=str,
)
def test_a_prompts_lone_stage_is_refilled_by_halves(
    where, problem, row_warps, key_warps, warp_keys
):
    wanted = {"row_warps": row_warps, "key_warps": key_warps, "warp_keys": warp_keys, "stages": 1}
    cases.check(problem, cases.plan(problem, cards.running(where, "cuda_warpgroup"), **wanted))


def test_one_plan_serves_one_key_and_ragged_counts(backend):
    problem = Attention(2, 1, 64, 1)
    plan = cases.plan(problem, backend, splits=4)
    for keys in (1, 2, 15, 17, 128, 129, 257, 513):
        cases.check(problem.at(keys), plan)


def test_one_key_gives_its_value_exactly(backend):
    problem = Attention(2, 1, 64, 1)
    call = random_operands(problem, 0)
    [found] = cases.plan(problem, backend, splits=4)(call)
    assert mx.array_equal(found, mx.broadcast_to(call.values[0], found.shape))


def every_other(array, axis):
    """The same values, in a view that steps over NaN along one axis."""
    junk = mx.zeros_like(array) if array.dtype == mx.uint32 else mx.full(array.shape, mx.nan)
    shape = [2 * n if i == axis else n for i, n in enumerate(array.shape)]
    both = mx.stack([junk.astype(array.dtype), array], axis=axis + 1).reshape(shape)
    return both[(*[slice(None)] * axis, slice(1, None, 2))]


VIEWS = {
    "sliced": lambda a: every_other(every_other(a, 1), 2),
    "stepped": lambda a: every_other(a, 3),
    "heads last": lambda a: mx.contiguous(a.swapaxes(1, 2)).swapaxes(1, 2),
    "transposed": lambda a: mx.contiguous(a.swapaxes(2, 3)).swapaxes(2, 3),
    "reversed": lambda a: mx.contiguous(a[::-1, :, ::-1])[::-1, :, ::-1],
    "broadcast": lambda a: mx.broadcast_to(a[:1, :1], a.shape),
    "misaligned": lambda a: misaligned([a])[0],
}


@pytest.mark.parametrize("problem", [PLAIN, PACKED], ids=str)
def test_views_are_read_where_they_lie(backend, problem):
    plan, problem = cases.plan(problem, backend, splits=4), problem.at(21)
    for name, view in VIEWS.items():
        print(name)
        call = unflatten(problem, [view(a) for a in random_operands(problem, 1).arrays])
        verify(problem, call, plan(call))


@pytest.mark.parametrize("shape", [(), (21,), (2, 1), (2, 21), (4, 1, 21), (2, 1, 2, 21)])
def test_masks_broadcast(backend, shape):
    problem = replace(PLAIN, keys=21, causal=False, mask="additive")
    mask = mx.random.normal(shape, key=mx.random.key(0)).astype(mx.bfloat16)
    call = random_operands(problem, 2)._replace(mask=mask)
    verify(problem, call, cases.plan(problem, backend, splits=1)(call))


def test_a_cache_that_mlx_quantized(backend):
    plain = random_operands(PLAIN.at(40), 3)
    keys, values = (tuple(mx.quantize(a, 64, 8)) for a in (*plain.keys, *plain.values))
    call = Operands(plain.queries / 2, keys, values, plain.scale, causal=True)
    verify(PACKED, call, cases.plan(PACKED, backend, splits=4)(call))


@pytest.mark.parametrize("size", [2.0**-30, 2.0**30])
def test_a_quantized_cache_of_tiny_or_huge_elements(backend, size):
    call = random_operands(PACKED.at(40), 3)
    run = cases.plan(PACKED, backend, splits=4)
    keys, values = ((c[0], c[1] * size, c[2] * size) for c in (call.keys, call.values))
    [found] = run(call._replace(queries=call.queries / size, keys=keys, values=values))
    verify(PACKED, call, [found / size])


def test_sinks_that_take_nothing_or_everything(backend):
    problem = replace(PLAIN, sinks=True)
    sinks = mx.array([-mx.inf, -200, 12, 200], mx.bfloat16)
    call = random_operands(problem, 3)._replace(sinks=sinks)
    verify(problem, call, cases.plan(problem, backend, splits=4)(call))


def test_a_row_that_sees_nothing_is_zeros_and_wild_bounds_read_nothing_outside(backend):
    plan = cases.plan(BOUNDED, backend, splits=4)
    call = random_operands(BOUNDED.at(40), 4)
    [found] = plan(call._replace(bounds=mx.array([[39, 40, 0], [2**31 - 1, -(2**31), -5]])))
    assert found[0, :, 1].any() and not found[0, :, 0].any() and not found[1].any()
    [found] = plan(call._replace(bounds=mx.array([-(2**31), 2**31 - 1, 2**31 - 1])))
    assert mx.isfinite(found).all()


def test_a_nan_query_spoils_its_own_row_only(backend):
    call = random_operands(PLAIN, 5)
    call.queries[1, 2, 0, 3] = mx.nan
    [found] = cases.plan(PLAIN, backend, splits=4)(call)
    assert mx.isnan(found).sum() == mx.isnan(found[1, 2, 0]).sum() == 64


@pytest.mark.metal
@pytest.mark.parametrize("splits", [6, 88])
def test_metal_splits_between_the_powers_of_two(metal_backend, splits):  # noqa: F811
    problem = Attention(2, 1, 32, 1500, 2, causal=True, sinks=True)
    plan = cases.plan(problem, metal_backend, splits=splits, key_tiles=2)
    with collecting() as launches:
        cases.check(problem, plan)
    assert launches[0][0].grid[1] == splits
