"""The kernels that add a norm to the residual stream, and the rule that finds them."""

import mlx.core as mx
import pytest

from autotune.errors import AutotuneError
from autotune.families import registry
from autotune.ops import accuracy
from autotune.ops.post_norm.operation import OPERATION
from tests.compiler import steps
from tests.cuda import cards
from tests.metal.conftest import backend  # noqa: F401

every_problem = pytest.mark.parametrize("problem", OPERATION.examples, ids=str)


def check(problem, device):
    [family] = registry.serving(device.name, "post_norm").values()
    plan, operands = family.plan(problem.compiled, {}, device), OPERATION.inputs(problem, 0, None)
    moved = OPERATION.unflatten(problem, accuracy.misaligned(operands.arrays))
    for case in (moved, *dict(OPERATION.hard_cases(problem, operands)).values()):
        assert OPERATION.verify(problem, case, plan(case)) < 4e-3


@every_problem
@pytest.mark.parametrize("where", cards.WHERE)
def test_cuda(problem, where):
    check(problem, cards.running(where))


@every_problem
@pytest.mark.metal
def test_metal(problem, backend):  # noqa: F811
    check(problem, backend)


@every_problem
def test_stock_passes_and_a_missing_residual_fails(problem):
    operands, call = OPERATION.inputs(problem, 0, None), OPERATION.stock_call(problem)
    assert OPERATION.verify(problem, operands, call(*operands)) < 8e-3
    with pytest.raises(accuracy.WrongResult):
        OPERATION.verify(problem, operands, call(*operands[:2], 0))


def test_a_record_is_read_back_and_a_bad_one_is_named():
    record = OPERATION.examples[0].to_record()
    assert OPERATION.problem.from_record(record) == OPERATION.examples[0]
    with pytest.raises(AutotuneError, match="epsilon"):
        OPERATION.problem.from_record(record | {"norm": None})
    with pytest.raises(AutotuneError, match="width is missing"):
        OPERATION.problem.from_record({"tokens": 1})


@pytest.mark.parametrize(
    ("after", "count"),
    [
        (lambda normed, other: [other + normed], 1),
        (lambda normed, other: [normed + other, normed], 0),
        (lambda normed, other: [normed + other[:1]], 0),
        (lambda normed, other: [normed - other], 0),
    ],
    ids=["added", "read elsewhere", "broadcast", "subtracted"],
)
def test_only_a_norm_that_is_just_added_is_fused(db, monkeypatch, after, count):
    steps.add_stock_like_families(monkeypatch)
    weight, *inputs = (mx.random.normal(shape) for shape in ((16,), (3, 16), (3, 16)))
    mx.eval(weight)

    def step(x, other):
        return after(mx.fast.rms_norm(x, weight, 1e-6), other)

    assert steps.fused(db, step, inputs).total() == count
