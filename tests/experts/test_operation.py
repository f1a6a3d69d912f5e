"""Expert products as problems: their records, the calls that pose them, and their verification."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from autotune.errors import AutotuneError
from autotune.families.rewrites import convert
from autotune.ops import registry
from autotune.ops.accuracy import WrongResult
from autotune.ops.experts import calls, routing
from autotune.ops.experts.operands import Operands, random_operands
from autotune.ops.experts.operation import OPERATION
from autotune.ops.experts.problem import ExpertProduct
from tests.experts import cases
from tests.experts.cases import Q4

SMALL = ExpertProduct(8, 20, 64, 4, "float32", Q4)
RECORD = {"op": "gather_qmm", "m": 8, "n": 768, "k": 2048, "experts": 128, "bits": 4}


@pytest.fixture(autouse=True)
def on_the_cpu():
    with mx.stream(mx.cpu):
        yield


def test_every_attribute_is_in_the_record_and_the_key():
    problems = [*OPERATION.examples, *cases.EDGES, SMALL, replace(SMALL, sorted=True)]
    assert [registry.from_record(problem.to_record()) for problem in problems] == problems
    assert len({problem.key for problem in problems}) == len(problems)
    assert registry.from_record(RECORD).key == "128x8x768x2048/bfloat16/affine:4:64//"
    assert SMALL.at(5).key == SMALL.key != SMALL.at(9).key


@pytest.mark.parametrize("top_k", [2, 4, 10])
def test_a_step_is_counted_in_the_top_k_of_its_call(top_k):
    gated = replace(SMALL, m=4 * top_k, activation="swiglu")
    operands = random_operands(gated, 0)
    routed = operands._replace(x=operands.x[:4, None], indices=operands.indices.reshape(4, top_k))
    problem = calls.read(routed, Q4, activation="swiglu")
    assert problem == gated
    assert [each.step_tokens for each in (problem, *problem.parts)] == [4, 4, 4]
    assert replace(SMALL, m=4, combine=top_k).parts[0].step_tokens == 4


def test_a_workload_keeps_the_top_k_and_a_result_does_not():
    posed = replace(SMALL, top_k=2)
    assert posed.to_workload_row(3) == SMALL.to_record() | {"calls": 3, "top_k": 2}
    assert "top_k" not in posed.to_record() | SMALL.to_workload_row(3)


def test_the_command_line_names_one_by_its_fields():
    text = "experts:m=8,n=768,k=2048,experts=128,sorted"
    assert registry.from_text(text, {"bits": 4}) == registry.from_record(RECORD | {"sorted": True})
    assert registry.from_text(text + ",top_k=2", {}).step_tokens == 4
    with pytest.raises(AutotuneError, match="no field 'tokens'"):
        registry.from_text(text + ",tokens=8", {})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"experts": 0}, "experts must be a whole number"),
        ({"op": "gather_mm"}, "gather_mm takes no bits"),
        ({"bits": None}, "gather_qmm needs bits"),
        ({"k": 100}, "not a multiple of the group size"),
        ({"sorted": 1}, "sorted flag"),
        ({"activation": "relu"}, "activation of experts"),
        ({"residual": True}, "only with combine"),
        ({"top_k": 0}, "top_k must be a whole number"),
        ({"top_k": "4"}, "top_k must be a whole number"),
        ({"combine": None}, "combine must be"),
        ({"combine": 2, "sorted": True}, "unsorted"),
    ],
)
def test_a_bad_record_is_refused_with_its_cause(change, message):
    with pytest.raises(AutotuneError, match=message):
        registry.from_record(RECORD | change)


@pytest.mark.parametrize(
    ("rows", "indices", "fanout"),
    [((2, 4, 1), (2, 4, 3), 3), ((2, 3), (2, 3), 1), ((), (2, 3), 6), ((1, 1, 6), (6,), 1)],
)
def test_rows_that_broadcast_along_the_last_axes_are_read_as_stock_reads_them(
    rows, indices, fanout
):
    drawn = random_operands(SMALL.at(int(np.prod(indices))), 0)
    x = mx.random.normal((*rows, 1, SMALL.k))
    operands = Operands(x, drawn.weights, drawn.indices.reshape(indices))
    problem = calls.read(operands, Q4, promised_sorted=False)
    assert (problem.m, operands.fanout) == (drawn.indices.size, fanout)
    cases.assert_matches_float64(problem, operands, OPERATION.stock_call(problem)(*operands.arrays))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": mx.ones((8, 2, 64))}, "one row for each index"),
        ({"x": mx.ones((1, 4, 1, 64)), "indices": mx.ones((2, 4), mx.uint32)}, "broadcast"),
        ({"x": mx.ones((8, 1, 1, 64))}, "broadcast"),
        ({"x": mx.ones((8, 1, 128))}, "shape of weights.values does not fit"),
        ({"x": mx.ones((8, 1, 64), mx.float16)}, "dtypes are mixed"),
        ({"indices": mx.ones(8, mx.int64)}, "32 bits"),
        ({"indices": mx.ones(0, mx.uint32)}, "empty"),
        ({"indices": [0] * 8}, "MLX arrays"),
        ({"scores": mx.ones((8,))}, "shape of scores does not fit"),
    ],
)
def test_no_kernel_is_given_arrays_that_it_would_misread(change, message):
    operands = random_operands(SMALL, 0)._replace(**change)
    with pytest.raises(AutotuneError, match=message):
        calls.read(operands, Q4)
    assert not OPERATION.matches(SMALL, operands)


@pytest.mark.parametrize("problem", OPERATION.examples, ids=str)
def test_stock_and_the_reference_agree_on_every_hard_case(problem):
    problem = replace(problem, dtype="float32")
    operands, stock = random_operands(problem, 1), OPERATION.stock_call(problem)
    assert OPERATION.matches(problem, operands)
    assert OPERATION.verify(problem, operands, stock(*operands.arrays)) > 0

    def call(case):
        if not problem.shared:
            return convert.GATHER_UPCAST.plan(problem, {}, None)(case)
        indices = mx.minimum(case.indices.astype(mx.uint32), problem.experts - 1)
        return stock(*case._replace(indices=indices).arrays)

    for _, case in OPERATION.hard_cases(problem, operands):
        assert OPERATION.matches(problem, case)
        OPERATION.verify(problem, case, call(case))


def test_one_row_from_the_wrong_expert_is_caught_wherever_it_is():
    problem = replace(SMALL, m=60)
    operands = random_operands(problem, 0)
    for row in range(0, 60, 7):
        indices = mx.array(operands.indices)
        indices[row] = (indices[row] + 1) % problem.experts
        found = OPERATION.stock_call(problem)(*operands._replace(indices=indices).arrays)
        with pytest.raises(WrongResult):
            OPERATION.verify(problem, operands, found)


def test_timing_alternates_routings_and_the_floor_counts_what_they_touch():
    even, skewed = (np.bincount(routing.draw(16384, 128, seed)) for seed in (0, 1))
    assert even.max() < 200 < 1000 < skewed.max()
    reached = np.mean([len(set(routing.draw(64, 128, seed))) for seed in range(200)])
    assert routing.touched(64, 128) == pytest.approx(reached, rel=0.02)
    decode = registry.from_record(RECORD)
    assert decode.moved_bytes < decode.weight_bytes / 15 < decode.moved_bytes * decode.variants / 14
