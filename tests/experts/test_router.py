"""The router's kernels, on a GPU where there is one, and otherwise emulated and simulated."""

import mlx.core as mx
import pytest

from autotune.families import registry
from autotune.ops import registry as operations
from autotune.ops.accuracy import WrongResult
from autotune.ops.router.operation import OPERATION, Operands
from autotune.ops.router.problem import Router
from tests.cuda import cards
from tests.metal.conftest import backend  # noqa: F401 (a fixture)

every_example = pytest.mark.parametrize("problem", OPERATION.examples, ids=str)


def check(problem, device):
    [family] = registry.serving(device.name, "router").values()
    plan, operands = family.plan(problem.compiled, {}, device), OPERATION.inputs(problem, 3, None)
    for _, case in [("", operands), *OPERATION.hard_cases(problem, operands)]:
        OPERATION.verify(problem, case, plan(case))
    gates = mx.array(operands.gates)
    gates[0, 1], gates[0, 2], gates[0, 3] = float("nan"), float("inf"), -float("inf")
    order = mx.argsort(-gates if problem.largest_first else gates, stream=mx.cpu)
    wanted = order[:, : problem.top_k] if problem.largest_first else order[:, -problem.top_k :]
    assert plan(Operands(gates))[0].tolist() == wanted.tolist()


@every_example
@pytest.mark.parametrize("where", cards.WHERE)
def test_cuda_picks_as_stock_does(where, problem):
    check(problem, cards.running(where))


@every_example
@pytest.mark.metal
def test_metal_picks_as_stock_does(backend, problem):  # noqa: F811
    check(problem, backend)


def test_a_tie_broken_the_other_way_is_caught():
    problem, gates = Router(1, 4, 2, "float32"), Operands(mx.ones((1, 4)))
    scores = mx.ones((1, 2, 1))
    OPERATION.verify(problem, gates, [mx.array([[2, 3]], mx.uint32), scores])
    with pytest.raises(WrongResult, match="other experts"):
        OPERATION.verify(problem, gates, [mx.array([[0, 1]], mx.uint32), scores])


@every_example
def test_a_record_gives_the_problem_back(problem):
    assert operations.from_record(problem.to_record()) == problem
