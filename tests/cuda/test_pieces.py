"""Launches that write one buffer, and those that read it at an offset."""

from dataclasses import replace

import mlx.core as mx
import pytest

from autotune.backends import pieces
from autotune.families import legality, registry
from autotune.ops import registry as operations
from autotune.ops.append.problem import Append
from autotune.ops.matmul.problem import Matmul
from tests.cuda import cards, cases

SHAPES, DTYPES = [(3, 5), (2,), (1, 2, 70)], [mx.uint32, mx.float32, mx.uint16]


def test_pieces_of_any_dtype_start_on_lines_of_their_own():
    assert pieces.starts(SHAPES, DTYPES) == [0, 128, 256, 640]
    buffer = mx.arange(pieces.buffer_shape(SHAPES, DTYPES)[0], dtype=mx.uint32)
    first, second, third = pieces.cut(buffer, SHAPES, DTYPES)
    assert first.tolist() == mx.arange(15).reshape(3, 5).tolist()
    assert second.view(mx.uint32).tolist() == [32, 33]
    assert third[0, 1, :3].tolist() == [99, 0, 100]


def test_a_piece_is_known_only_while_it_is_tracked():
    buffer = mx.zeros(160, mx.uint32)
    with pieces.tracking():
        first, second, _ = pieces.cut(buffer, SHAPES, DTYPES)
        assert pieces.as_input(pieces.reshaped(first, (15,))) is buffer
        assert pieces.as_input(second) is second
        assert pieces.place(second).start == 128
    assert pieces.as_input(first) is first


@pytest.mark.parametrize("where", cards.WHERE)
@pytest.mark.parametrize("passes", [1, 2])
def test_a_block_s_launches_hand_on_whole_buffers_and_change_no_bit(where, passes):
    backend, launches = cards.running(where), []
    launch = backend.launcher or mx.fast.precompiled_cuda_kernel

    def noting(**call):
        launches.append((call["inputs"], outputs := launch(**call)))
        return outputs

    backend = replace(backend, launcher=noting) if backend.simulated else backend
    problems = {
        "cuda_skinny": Matmul(3, 432, 128, quantization=cases.Q4, group=(288, 72, 72)),
        "cuda_append": Append(4, 1, 72, 200 if passes == 1 else 9000, 3, causal=True, dims=72),
        "cuda_gemv": Matmul(3, 50, 288),
    }
    plans, operands = [], []
    for name, problem in problems.items():
        family = registry.for_backend("cuda")[name]
        points = legality.legal_points(family, problem, backend)
        point = next(p for p in points if p.get("passes", passes) == passes)
        plans.append(family.plan(problem.compiled, point, backend))
        operands.append(operations.of(problem).inputs(problem, 0, None))

    def block():
        q, k, v = plans[0](operands[0]._replace(x=operands[0].x[None]))
        attended, _ = plans[1](operands[1]._replace(queries=q, new_keys=k, new_values=v))
        return plans[2](operands[2]._replace(x=pieces.reshaped(attended, (3, 288))))[0]

    wanted = block()
    launches.clear()
    with pieces.tracking():
        assert mx.array_equal(block(), wanted)
    if backend.simulated:
        assert all(array is launches[0][1][0] for array in launches[1][0][:3])
        assert launches[2][0][0] is launches[1][1][0]
        assert [len(outputs) for _, outputs in launches[:2]] == [1, 2]
