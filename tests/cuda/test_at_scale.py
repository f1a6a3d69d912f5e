"""What only a real GPU can show: offsets past 2^31, NVIDIA's sanitizer, and repeatability."""

from dataclasses import replace

import mlx.core as mx
import pytest

from autotune import backends
from autotune.families import legality
from autotune.ops.matmul.operands import Weight, random_operands
from autotune.ops.matmul.problem import Matmul
from tests.accuracy import assert_matches_float64
from tests.cuda import cards, cases, sanitizer

pytestmark = pytest.mark.gpu
# A prime number of rows, repeated: an offset that wraps lands on other values.
PERIOD = 67
KINDS = {
    "cuda_gemv": {"dtype": "float32"},
    "cuda_gemv_nn": {"layout": "nn"},
    "cuda_extended": {"dtype": "float32", "layout": "nn", "precision": "extended"},
}


def check_repeated(name, small, repeats):
    """The weight is `small`'s, many times over, so every stretch of the output is known."""
    if mx.device_info()["total_memory"] < 60 * 2**30:
        pytest.skip("needs a GPU with 60 GiB")
    backend, family = replace(backends.current(), poison=True), cases.FAMILIES[name]
    cards.skip_unless_it_runs(name, backend)
    problem, operands = replace(small, n=small.n * repeats), random_operands(small, 0)

    def repeated(part):
        rows, columns = part.shape
        if small.layout == "nt":
            return mx.broadcast_to(part, (repeats, rows, columns)).reshape(rows * repeats, columns)
        wide = mx.broadcast_to(part[:, None], (rows, repeats, columns))
        return wide.reshape(rows, columns * repeats)

    weight = Weight(*(None if part is None else repeated(part) for part in operands.weights[0]))
    params = list(legality.legal_points(family, problem, backend))[-1]
    outputs = family.plan(problem.compiled, params, backend)(operands._replace(weights=(weight,)))
    for turn in (0, repeats // 2, repeats - 1):
        stretch = [y[:, turn * PERIOD : (turn + 1) * PERIOD] for y in outputs]
        assert_matches_float64(small, operands, stretch)
    del weight, outputs, stretch
    mx.clear_cache()


def rows(name, usual):
    return 17 if name == "cuda_warpgroup" else usual


@pytest.mark.slow
@pytest.mark.parametrize("name", cases.FAMILIES)
def test_a_weight_past_2_to_the_31(name):
    check_repeated(name, Matmul(rows(name, 3), PERIOD, 2**17, **KINDS.get(name, {})), repeats=255)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*cases.UNPACKING, "cuda_split_k"])
def test_a_packed_weight_past_2_to_the_31_bytes(name):
    check_repeated(name, Matmul(rows(name, 3), PERIOD, 2**18, quantization=cases.Q4), repeats=255)


# Split-K is never legal for so large an output: its partial sums would pass the memory cap.
# A ring takes too few rows, and stores them as `cuda_skinny` does.
@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(cases.FAMILIES.keys() - {"cuda_split_k", "cuda_ring"}))
def test_an_output_past_2_to_the_31(name):
    small = Matmul(
        rows(name, 16), PERIOD, 32 if name == "cuda_skinny" else 8, **KINDS.get(name, {})
    )
    check_repeated(name, small, repeats=2**31 // 15 // PERIOD + 2)


@pytest.mark.parametrize("name", cases.FAMILIES)
def test_the_same_inputs_give_the_same_bits(name):
    backend = cards.running("gpu", name)
    problem, params = cases.every_value(name, backend)[0]
    plan = cases.FAMILIES[name].plan(problem.compiled, params, backend)
    operands = random_operands(problem, 0)
    first = plan(operands)[0]
    assert all(mx.array_equal(plan(operands)[0], first) for _ in range(20))


def launch_ragged_cases():
    backend, launched = cards.running("gpu"), 0
    for name, family in cases.FAMILIES.items():
        for problem, params in cases.one_point_each(name, cases.EDGES, backend):
            # Made on the CPU, so that the sanitizer spends its time on our kernels.
            with mx.stream(mx.cpu):
                operands = random_operands(problem, 0)
                mx.eval(operands.arrays)
            mx.eval(family.plan(problem.compiled, params, backend)(operands))
            launched += 1
    print(f"launched {launched}")


@pytest.mark.slow
@sanitizer.each_tool
def test_the_sanitizer_finds_nothing_on_ragged_shapes(tool):
    sanitizer.assert_clean(tool, launch_ragged_cases)
