"""Every CUDA family against float64: on the GPU where there is one, otherwise emulated."""

import mlx.core as mx
import pytest

from autotune.ops.formats import Quantization
from autotune.ops.matmul.operands import random_operands
from autotune.ops.matmul.problem import Matmul
from tests.accuracy import assert_matches_float64, offset_operands
from tests.cuda import cards, cases
from tests.quantized_cases import FORMATS, extreme_operands

pytestmark = pytest.mark.parametrize("where", cards.WHERE)
every_family = pytest.mark.parametrize("name", cases.FAMILIES)


def check(name, backend, chosen, make=random_operands):
    assert chosen
    for problem, params in chosen:
        print(problem, params)
        plan = cases.FAMILIES[name].plan(problem.compiled, params, backend)
        operands = make(problem, 7)
        assert_matches_float64(problem, operands, plan(operands))
        assert_matches_float64(problem, operands, plan(offset_operands(problem, operands)))


@every_family
def test_edge_sizes_epilogues_and_groups(where, name):
    backend = cards.running(where, name)
    check(name, backend, cases.one_point_each(name, cases.EDGES, backend))


@pytest.mark.slow
@every_family
def test_every_value_of_every_parameter(where, name):
    backend = cards.running(where, name)
    check(name, backend, cases.every_value(name, backend))


@pytest.mark.slow
@pytest.mark.parametrize("name", cases.UNPACKING)
@pytest.mark.parametrize("packing", FORMATS, ids=str)
def test_every_format_with_extreme_codes(where, name, packing):
    backend = cards.running(where, name)
    problems = cases.format_problems(formats=[packing])
    check(name, backend, cases.one_point_each(name, problems, backend), extreme_operands)


@pytest.mark.parametrize("mode", ["mxfp4", "mxfp8"])
@pytest.mark.parametrize(("dtype", "shift"), [("bfloat16", -90), ("bfloat16", 90), ("float16", 9)])
def test_scales_far_from_one(where, mode, dtype, shift):
    problem = Matmul(3, 20, 256, dtype, quantization=Quantization.of(None, None, mode))

    def make(problem, seed):
        operands = random_operands(problem, seed)
        weight = operands.weights[0]
        scales = (weight.scales.astype(mx.int32) + shift).astype(mx.uint8)
        x = (operands.x.astype(mx.float32) * 2.0**-shift).astype(operands.x.dtype)
        return operands._replace(x=x, weights=(weight._replace(scales=scales),))

    backend = cards.running(where)
    check("cuda_skinny", backend, cases.one_point_each("cuda_skinny", [problem], backend), make)


@pytest.mark.parametrize("name", ["cuda_tiled", "cuda_split_k", "cuda_warpgroup"])
def test_one_plan_serves_a_whole_range_of_m(where, name):
    backend, top = cards.running(where, name), Matmul(64, 40, 512, quantization=cases.Q4)
    [(_, params)] = cases.one_point_each(name, [top], backend)
    plan = cases.FAMILIES[name].plan(top, params, backend)
    for m in (33, 47, 64):
        problem = Matmul(m, 40, 512, quantization=cases.Q4)
        operands = random_operands(problem, m)
        operands = operands._replace(x=operands.x[None])
        assert_matches_float64(problem, operands, plan(operands))


@pytest.mark.parametrize("name", ["cuda_split_k", "cuda_warpgroup"])
def test_a_part_of_k_may_start_within_a_span_of_scales(where, name):
    backend, problem = cards.running(where, name), Matmul(40, 270, 2304, quantization=cases.Q4)
    wanted = {"bk": 128, "splits": 2, "stages": 4}.items()
    point = next(p for p in cases.points(name, problem, backend) if wanted <= p.items())
    check(name, backend, [(problem, point)])


@pytest.mark.parametrize("name", cases.UNPACKING)
def test_a_nan_in_one_token_reaches_no_other(where, name):
    m = 20 if name == "cuda_warpgroup" else 3
    backend, problem = cards.running(where, name), Matmul(m, 20, 576, quantization=cases.Q4)
    [(_, params)] = cases.one_point_each(name, [problem], backend)
    operands = random_operands(problem, 0)
    operands.x[1, 0] = float("nan")
    [y] = cases.FAMILIES[name].plan(problem, params, backend)(operands)
    assert mx.isnan(y).sum(axis=1).tolist() == [0, 20] + [0] * (m - 2)
