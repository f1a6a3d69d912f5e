"""Launches that write one buffer, and those that read it at an offset."""

from dataclasses import replace

import mlx.core as mx
import pytest

from autotune.backends import shared_buffer
from autotune.families import legality, registry
from autotune.ops import registry as operations
from autotune.ops.append.problem import Append
from autotune.ops.experts.problem import ExpertProduct
from autotune.ops.matmul.problem import Matmul
from autotune.ops.router.problem import Router
from tests.cuda import cards, cases

SHAPES, DTYPES = [(3, 5), (2,), (1, 2, 70)], [mx.uint32, mx.float32, mx.uint16]


def test_pieces_of_any_dtype_start_on_lines_of_their_own():
    assert shared_buffer.starts(SHAPES, DTYPES) == [0, 128, 256, 640]
    buffer = mx.arange(shared_buffer.buffer_shape(SHAPES, DTYPES)[0], dtype=mx.uint32)
    first, second, third = shared_buffer.cut(buffer, SHAPES, DTYPES)
    assert first.tolist() == mx.arange(15).reshape(3, 5).tolist()
    assert second.view(mx.uint32).tolist() == [32, 33]
    assert third[0, 1, :3].tolist() == [99, 0, 100]


def test_a_piece_is_known_only_while_it_is_tracked():
    buffer = mx.zeros(160, mx.uint32)
    with shared_buffer.tracking():
        first, second, _ = shared_buffer.cut(buffer, SHAPES, DTYPES)
        assert shared_buffer.as_inputs([shared_buffer.reshaped(first, (15,))])[0] is buffer
        assert shared_buffer.as_inputs([second])[0] is second
        assert shared_buffer.place(second).start == 128
    assert shared_buffer.as_inputs([first])[0] is first


def prepared(where, problems, **params):
    """Each one's plan and operands, and the emulator's launches as their inputs and outputs."""
    backend, launches = cards.running(where), []
    emulate = backend.launcher

    def noting(launch):
        launches.append((launch.inputs, outputs := emulate(launch)))
        return outputs

    backend = replace(backend, launcher=noting) if backend.simulated else backend
    plans, operands = [], []
    for name, problem in problems.items():
        family = registry.for_backend("cuda")[name]
        points = legality.legal_points(family, problem, backend)
        point = next(p for p in points if all(p.get(k, v) == v for k, v in params.items()))
        plans.append(family.plan(problem.compiled, point, backend))
        operands.append(operations.of(problem).inputs(problem, 0, None))
    return plans, operands, launches


@pytest.mark.parametrize("where", cards.WHERE)
@pytest.mark.parametrize("passes", [1, 2])
def test_a_block_s_launches_hand_on_whole_buffers_and_change_no_bit(where, passes):
    problems = {
        "cuda_skinny": Matmul(3, 432, 128, quantization=cases.Q4, group=(288, 72, 72)),
        "cuda_append": Append(4, 1, 72, 200 if passes == 1 else 9000, 3, causal=True, dims=72),
        "cuda_gemv": Matmul(3, 50, 288),
    }
    plans, operands, launches = prepared(where, problems, passes=passes)

    def block():
        q, k, v = plans[0](operands[0]._replace(x=operands[0].x[None]))
        attended, _ = plans[1](operands[1]._replace(queries=q, new_keys=k, new_values=v))
        return plans[2](operands[2]._replace(x=shared_buffer.reshaped(attended, (3, 288))))[0]

    wanted = block()
    launches.clear()
    with shared_buffer.tracking():
        assert mx.array_equal(block(), wanted)
    if where == "emulator":
        assert all(array is launches[0][1][0] for array in launches[1][0][:3])
        assert launches[2][0][0] is launches[1][1][0]
        assert [len(outputs) for _, outputs in launches[:2]] == [1, 2]


@pytest.mark.parametrize("where", cards.WHERE)
@pytest.mark.parametrize("k", [0, 192])
def test_the_experts_read_a_router_s_whole_buffer_and_change_no_bit(where, k):
    product = {"k": k, "norm": 1e-6} if k else {}
    problems = {
        "cuda_router_product" if k else "cuda_router": Router(3, 12, 3, **product),
        "cuda_gather_skinny": ExpertProduct(9, 64, 192, 12, quantization=cases.Q4),
        "cuda_gather_combine": ExpertProduct(3, 40, 64, 12, quantization=cases.Q4, combine=3),
    }
    plans, operands, launches = prepared(where, problems)

    def block():
        indices, scores, *others = plans[0](operands[0])
        x = shared_buffer.reshaped(others[0] if k else operands[1].x[:3], (3, 1, 1, 192))
        [hidden] = plans[1](operands[1]._replace(x=x, indices=indices))
        return plans[2](operands[2]._replace(x=hidden, indices=indices, scores=scores))[0]

    wanted = block()
    launches.clear()
    with shared_buffer.tracking():
        assert mx.array_equal(block(), wanted)
    if where == "emulator":
        [(_, [buffer]), (first, _), (second, _)] = launches
        assert all(array is buffer for array in (first[-1], *second[-2:]))
        assert (first[0] is buffer) == bool(k)
