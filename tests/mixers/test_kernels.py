"""The mixers' kernels against float64: on the device, or else simulated."""

from dataclasses import replace

import mlx.core as mx
import pytest

from autotune import backends
from autotune.backends import launch, shared_buffer
from autotune.families import legality, registry
from autotune.ops import registry as operations
from autotune.ops.accuracy import WrongResult, misaligned
from autotune.ops.gated_delta_net.operation import GatedDeltaNet
from autotune.ops.ssm.operation import Ssm
from tests.cuda import cards, sanitizer
from tests.metal.conftest import backend as metal_backend  # noqa: F401

EXAMPLES = [p for name in ("gated_delta_net", "ssm") for p in operations.every()[name].examples]
every_example = pytest.mark.parametrize("problem", EXAMPLES, ids=str)
REAL = {
    "qwen3.5-27b": GatedDeltaNet(16, 48),
    "qwen3-next": GatedDeltaNet(16, 32, projections="qkvz+ba", interleaved=True),
    "kimi-linear": replace(
        EXAMPLES[2], key_heads=32, value_heads=32, key_size=128, value_size=128, dtype="bfloat16"
    ).at(1),
    "nemotron-3-nano": Ssm(8, 64, norm=1e-5),
    "granite-4-h": Ssm(1, 48, least_dt=0.001, most_dt=100),
}
every_model = pytest.mark.parametrize("problem", REAL.values(), ids=REAL)


@pytest.fixture(params=[*cards.WHERE, pytest.param("metal", marks=pytest.mark.metal)])
def backend(request):
    if request.param == "metal":
        return request.getfixturevalue("metal_backend")
    return cards.running(request.param)


def family_of(problem, backend):
    [family] = registry.serving(backend.name, problem.operation).values()
    return family


def points(problem, backend):
    return list(legality.legal_points(family_of(problem, backend), problem, backend))


def first_guess(problem, backend):
    guesses = family_of(problem, backend).first_guesses(problem.compiled, backend)
    return next(guess for guess in guesses if guess in points(problem, backend))


def plan(problem, backend, point=None):
    point = point or first_guess(problem, backend)
    return family_of(problem, backend).plan(problem.compiled, point, backend)


def check(problem, run, hard=True):
    operation = operations.of(problem)
    call = operation.inputs(problem, 0)
    cases = {"ordinary operands": call}
    if hard:
        cases["misaligned views"] = operation.unflatten(problem, misaligned(call.arrays))
        cases |= operation.hard_cases(problem, call)
    for name, case in cases.items():
        print(name)
        operation.verify(problem, case, run(case))


@every_example
def test_every_attribute_and_hard_case(backend, problem):
    check(problem, plan(problem, backend))


@pytest.mark.parametrize("problem", [EXAMPLES[0], EXAMPLES[-3]], ids=str)
def test_the_longest_step_of_a_batch_with_the_fewest_rows(backend, problem):
    problem = replace(problem, value_heads=2, key_size=64, value_size=32, tokens=16, batch=2)
    fewest = [point for point in points(problem, backend) if point["rows"] == 16]
    check(problem, plan(problem, backend, fewest[-1]), hard=False)


@every_example
def test_stock_passes_and_one_wrong_element_in_any_result_fails(problem):
    problem, operation = replace(problem, dtype="float32"), operations.of(problem)
    call = operation.inputs(problem, 0)
    with mx.stream(mx.cpu):
        for case in (*dict(operation.hard_cases(problem, call)).values(), call):
            operation.verify(problem, case, right := operation.stock_call(problem)(*case.arrays))
    for index, array in enumerate(right):
        wrong = mx.array(array)
        wrong[(-1,) * array.ndim] += 0.01
        with pytest.raises(WrongResult):
            operation.verify(problem, call, [*right[:index], wrong, *right[index + 1 :]])


@pytest.mark.parametrize("where", cards.WHERE)
def test_cuda_reads_the_projections_from_their_shared_buffer(where):
    problem, operation = EXAMPLES[0], operations.of(EXAMPLES[0])
    call, run = operation.inputs(problem, 0), plan(problem, cards.running(where))
    forms = [a.shape for a in call.projected], [a.dtype for a in call.projected]
    buffer = mx.concatenate([mx.pad(a.flatten(), (0, -a.size % 64)) for a in call.projected])
    with shared_buffer.tracking(), launch.collecting() as launches:
        found = run(call._replace(projected=tuple(shared_buffer.cut(buffer, *forms))))
    operation.verify(problem, call, found)
    [(only, _)] = launches
    assert all(array is buffer for array in only.inputs[:6])
    assert only.kernel.read_early == range(6, len(only.inputs))


@cards.needs_linux
@pytest.mark.parametrize(
    ("problem", "card"),
    [(REAL["qwen3.5-27b"], cards.H100), (REAL["nemotron-3-nano"].at(4), cards.RTX_4090)],
    ids=["gated_delta_net", "ssm"],
)
def test_nvrtc_compiles_it(problem, card, tmp_path, monkeypatch):
    monkeypatch.setenv("MLX_AUTOTUNE_CACHE", str(tmp_path))
    plan(problem, card)
    assert [path.read_bytes()[:4] for path in tmp_path.rglob("*.cubin")] == [b"\x7fELF"]


@pytest.mark.gpu
@every_model
def test_real_sizes(problem):
    backend = replace(backends.current(), poison=True)
    check(problem, plan(problem, backend))
    for other in (problem.at(4), replace(problem, batch=2)):
        check(other, plan(other, backend), hard=False)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3.5-27b", "nemotron-3-nano"])
def test_the_last_block_norms_alike_whichever_it_is(name):
    """The launches are independent, so they overlap, and each is given recycled memory."""
    problem = REAL[name].at(3)
    run = plan(problem, backends.current(), {"rows": 32, "warps": 4, "lanes": 8})
    calls = [operations.of(problem).inputs(problem, seed) for seed in range(2)]
    firsts = [run(call) for call in calls]
    operations.of(problem).verify(problem, calls[0], firsts[0])
    for _ in range(10):
        same = [mx.array_equal(run(calls[i % 2])[0], firsts[i % 2][0]) for i in range(30)]
        assert mx.stack(same).all()


def launch_the_examples():
    for problem in EXAMPLES:
        # Made on the CPU, so that the sanitizer spends its time on our kernels.
        with mx.stream(mx.cpu):
            mx.eval((call := operations.of(problem).inputs(problem, 0)).arrays)
        mx.eval(plan(problem, backends.current())(call))
    print("launched")


@pytest.mark.gpu
@pytest.mark.slow
@sanitizer.each_tool
def test_the_sanitizer_finds_nothing(tool):
    sanitizer.assert_clean(tool, launch_the_examples)
