"""The rotation kernels against float64, and the reference against MLX."""

import mlx.core as mx
import pytest

from autotune.families import registry
from autotune.ops import accuracy
from autotune.ops.rope.operation import OPERATION
from autotune.ops.rope.problem import Rope
from tests.compiler import steps
from tests.cuda import cards
from tests.metal.conftest import backend  # noqa: F401

PROBLEMS = [*OPERATION.examples, Rope(1, 1, 1, 2, 2), Rope(8, 4, 1, 256, 256, "float16", norm=1e-5)]
every_problem = pytest.mark.parametrize("problem", PROBLEMS, ids=str)


def check(problem, call):
    for seed in (0, 1):
        operands = OPERATION.inputs(problem, seed, None)
        assert OPERATION.matches(problem, operands)
        assert (
            OPERATION.verify(problem, operands, call(*accuracy.misaligned(operands.arrays))) < 8e-3
        )
    for _, case in OPERATION.hard_cases(problem, operands):
        assert OPERATION.verify(problem, case, call(*case.arrays)) < 1e-2


def check_family(problem, device):
    [family] = registry.serving(device.name, "rope").values()
    plan = family.plan(problem.compiled, {}, device)
    check(problem, lambda *arrays: plan(OPERATION.unflatten(problem, arrays)))


@every_problem
def test_the_reference_agrees_with_mlx(problem):
    operands = OPERATION.inputs(problem, 0, None)
    found = OPERATION.stock_call(problem)(*operands.arrays)
    assert OPERATION.verify(problem, operands, found) < 8e-3


@every_problem
@pytest.mark.parametrize("where", cards.WHERE)
def test_cuda(problem, where):
    check_family(problem, cards.running(where))


@every_problem
@pytest.mark.metal
def test_metal(problem, backend):  # noqa: F811
    check_family(problem, backend)


def test_a_rotation_by_the_wrong_position_fails():
    problem = PROBLEMS[0]
    operands = OPERATION.inputs(problem, 0, None)
    found = OPERATION.stock_call(problem)(*operands._replace(offsets=operands.offsets + 1).arrays)
    with pytest.raises(accuracy.WrongResult):
        OPERATION.verify(problem, operands, found)


@every_problem
def test_a_problem_survives_its_record(problem):
    assert OPERATION.problem.from_record(problem.to_record()) == problem


@pytest.mark.parametrize(("added", "folded"), [((1, 1), True), ((1, 2), False), ((2, 1), False)])
def test_a_unit_offset_is_folded_only_if_both_norms_have_one(db, monkeypatch, added, folded):
    steps.add_stock_like_families(monkeypatch)

    def rotated(x, weight):
        heads = mx.fast.rms_norm(x.reshape(1, 3, 2, 8), weight, 1e-6).transpose(0, 2, 1, 3)
        return mx.fast.rope(heads, 8, traditional=False, base=1e4, scale=1.0, offset=2)

    def step(queries, keys, weight):
        return [rotated(queries, added[0] + weight), rotated(keys, added[1] + weight)]

    inputs = [mx.random.normal(shape) for shape in ((1, 3, 16), (1, 3, 16), (8,))]
    assert [(p.norm, p.unit_offset) for p in steps.fused(db, step, inputs)] == [(1e-6, folded)]


def test_operands_of_another_shape_or_dtype_pose_nothing():
    problem = PROBLEMS[0]
    operands = OPERATION.inputs(problem, 0, None)
    for change in (
        {"keys": operands.keys[..., :-1]},
        {"offsets": operands.offsets.astype(mx.int64)},
        {"offsets": mx.zeros(3, mx.int32)},
        {"key_norm": None},
    ):
        assert not OPERATION.matches(problem, operands._replace(**change))
