"""Small faults in a launch are caught, and rounding is not taken for one."""

import mlx.core as mx
import pytest
from mlx_lm.models import qwen3_moe

from autotune.compiler import check, executor
from autotune.compiler.passes import fusing
from autotune.dispatch import dispatcher
from autotune.ops import registry as operations
from tests.compiler import steps
from tests.experts.test_fusion import ARGS, after_a_norm, families, prepared  # noqa: F401
from tests.lm.architectures import build
from tests.lm.conftest import paged, pristine  # noqa: F401
from tests.lm.twins import Twins, has_page


def one_element(y):
    flat = y.flatten()
    return flat.at[3].add(mx.abs(flat).mean() / 2 + mx.abs(flat[3])).reshape(y.shape)


FAULTS = {
    "3% too large": lambda y: y * 1.03,
    "one element": one_element,
    "a NaN": lambda y: (
        one_element(y) * mx.where(one_element(y) == y, 1, float("nan")).astype(y.dtype)
    ),
    "the last column": lambda y: y.at[..., -1].multiply(0),
    "shifted": lambda y: mx.roll(y, 1, -1),
}


def plant(monkeypatch, chosen, fault, output=0):
    """Every problem runs as stock does, but for one output of those that are `chosen`."""

    def plan(problem):
        call = operations.of(problem).stock_call(problem)

        def faulty(*arrays):
            outputs = list(call(*arrays))
            outputs[output] = fault(outputs[output])
            return outputs

        return faulty if chosen(problem) else call

    monkeypatch.setattr(dispatcher, "plan", plan)


def checked(step, inputs):
    record = check.Record()
    fused = check.fuse(steps.graph_of(step, inputs), fusing.general_rules(), lambda: inputs, record)
    return executor.build(fused.graph, inputs), record.failed


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float32])
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    "chosen",
    [
        lambda p: p.operation == "matmul" and p.gated,
        lambda p: p.operation == "matmul" and p.epilogue.residual,
        lambda p: p.operation == "rope",
        lambda p: p.operation == "attention",
    ],
    ids=["gate", "residual", "rope", "attention"],
)
def test_a_faulty_launch_is_left_out(monkeypatch, dtype, fault, chosen):
    step, inputs = steps.of_model(build("qwen3", dtype), length=4)
    plant(monkeypatch, chosen, FAULTS[fault])
    with pytest.warns(RuntimeWarning, match="differed from the operations that it replaces"):
        [found], failed = checked(step, inputs)
    assert failed and all(map(chosen, failed))
    assert mx.allclose(found, step(*inputs)[0], atol=0.2 if dtype == mx.bfloat16 else 1e-2)


def test_a_kernel_that_a_new_size_brings_in_is_checked(monkeypatch):
    model, record, rules = build("qwen3"), check.Record(), fusing.general_rules()
    plant(monkeypatch, lambda p: p.operation == "matmul" and p.gated and p.m > 2, FAULTS["shifted"])

    def gates(length):
        step, inputs = steps.of_model(model, length=length)
        fused = check.fuse(steps.graph_of(step, inputs), rules, lambda: inputs, record)
        return sum(calls for problem, calls in fused.tuned.items() if getattr(problem, "gated", 0))

    assert gates(2) == len(model.layers)
    with pytest.warns(RuntimeWarning, match="differed"):
        assert gates(4) == 0


@pytest.mark.parametrize(
    ("output", "fault", "caught"),
    [
        (0, lambda indices: (indices + 1) % 8, True),
        (1, lambda scores: scores[..., ::-1, :], True),
        (3, lambda logits: logits + 0.1, True),
        (0, lambda indices: indices, False),
    ],
)
def test_a_router_is_judged_by_how_its_choices_rank(monkeypatch, recwarn, output, fault, caught):
    step = after_a_norm(
        prepared(qwen3_moe.Qwen3MoeSparseMoeBlock(ARGS), dtype=mx.float32), mx.float32
    )
    plant(monkeypatch, lambda p: p.operation == "router" and p.k, fault, output)
    _, failed = checked(step, [mx.random.normal((1, 2, 64))])
    assert [problem.operation for problem in failed] == ["router"] * caught


def test_attention_that_rounding_alone_moves_far_is_kept(monkeypatch):
    """With large scores, stock's own rounding of them moves the result by several percent."""
    inputs = [(4 * mx.random.normal((1, 4, n, 64))).astype(mx.bfloat16) for n in (4, 32, 32)]

    def step(q, k, v):
        return [mx.fast.scaled_dot_product_attention(q, k, v, scale=0.3)]

    def precise(*arrays):
        return [step(*(array.astype(mx.float32) for array in arrays))[0].astype(mx.bfloat16)]

    monkeypatch.setattr(dispatcher, "plan", lambda problem: precise)
    [found], failed = checked(step, inputs)
    assert not failed and mx.array_equal(found, precise(*inputs)[0])
    assert mx.default_device() == mx.gpu or not check.agree([found], step(*inputs))


@pytest.mark.parametrize("fault", ["no mask", "the page"])
def test_a_faulty_append_never_reaches_a_step(paged, monkeypatch, fault):  # noqa: F811
    plan = dispatcher.plan

    def faulty(problem):
        if problem.operation != "append":
            return plan(problem)

        def call(*arrays):
            longer = [*arrays[:6], arrays[6] + mx.array([0, 1, 0, 0, 0]), *arrays[7:]]
            output, page = plan(problem)(*(longer if fault == "no mask" else arrays))
            return output, page * (1.02 if fault == "the page" else 1)

        return call

    monkeypatch.setattr(dispatcher, "plan", faulty)
    twins = Twins(build("llama", mx.float16), prompt=20, tolerance=5e-3)
    with pytest.warns(RuntimeWarning, match="differed"):
        twins.replays(1, 1)
    assert not has_page(twins.ours[0])
