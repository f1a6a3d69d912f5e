"""An expert block in a replayed step: what is fused, and that the result is the block's."""

import io
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.models import gpt_oss, mixtral, qwen3_moe
from mlx_lm.models.switch_layers import SwitchGLU

from autotune import backends
from autotune.families import registry
from autotune.families.family import Family
from autotune.ops.experts.problem import FEATURES
from tests.cuda import cards
from tests.fusion import steps
from tests.metal.conftest import backend  # noqa: F401 (a fixture)

SIZES = {"hidden_size": 64, "intermediate_size": 128, "moe_intermediate_size": 128}
ARGS = SimpleNamespace(
    **SIZES, num_experts=8, num_local_experts=8, num_experts_per_tok=3, norm_topk_prob=True
)
ROUNDING = 1e-5 if mx.default_device() == mx.cpu else 3e-2
DTYPE = mx.float32 if mx.default_device() == mx.cpu else mx.bfloat16


@pytest.fixture(autouse=True)
def families(monkeypatch):
    mx.random.seed(0)
    steps.add_stock_like_families(monkeypatch)
    like = steps.STOCK_LIKE[0]
    for name in ("experts", "router"):
        parts = (f"as_stock_{name}", frozenset(), {}, like.refusal, like.plan)
        family = Family(*parts, operation=name, features=FEATURES)
        monkeypatch.setitem(registry.for_backend(backends.current().name), family.name, family)


def prepared(block, quantized=True, dtype=DTYPE):
    for _, layer in block.named_modules():
        if "bias" in layer:
            layer.bias = 4 * mx.random.normal(layer.bias.shape)
    if quantized:
        # With one group to a row, stock on Hopper compiles a kernel that needs the CUDA toolkit.
        nn.quantize(block, group_size=32 if mx.cuda.is_available() else 64)
    block.set_dtype(dtype)
    mx.eval(block.parameters())
    return block


def inputs(tokens=2):
    return [mx.random.normal((1, tokens, 64), key=mx.random.key(1)).astype(DTYPE)]


def found(db, function, tokens=2):
    """The fused router and expert problems, in words."""
    ran = steps.fused(db, lambda x: [function(x)], inputs(tokens), tolerance=ROUNDING)
    routers = [p.scoring + " first" * p.largest_first for p in ran if p.operation == "router"]
    return [*routers, *(" ".join(p.steps) for p in ran if p.operation == "experts" and p.steps)]


@pytest.mark.parametrize(
    ("block", "quantized", "wanted"),
    [
        (qwen3_moe.Qwen3MoeSparseMoeBlock, True, ["normalized", "swiglu", "combine=3 residual"]),
        (gpt_oss.MLPBlock, True, ["softmax", "bias swiglu_clamped", "bias combine=3 residual"]),
        (mixtral.MixtralSparseMoeBlock, False, ["softmax first", "swiglu", "combine=3 residual"]),
    ],
)
def test_a_block_is_four_launches_and_nothing_that_they_replace_runs(db, block, quantized, wanted):
    block = prepared(block(ARGS), quantized)
    assert found(db, lambda x: x + block(x)) == wanted
    [y], tuned, _ = steps.run(lambda x: [x + block(x)], inputs())
    mx.export_to_dot(graph := io.StringIO(), y)
    # These winners are stock's own calls, so that each kind of node is there once for each.
    assert tuned.total() == 4
    assert graph.getvalue().count("ArgPartition") == 1
    assert graph.getvalue().count("GatherQMM" if quantized else "GatherMM") == 3


def test_each_winner_works_without_the_others(db):
    block = prepared(gpt_oss.MLPBlock(ARGS))

    def step(x):
        return [x + block(x)]

    steps.force(db, [])
    for problem in steps.run(step, inputs())[2]:
        steps.force(db.with_name(f"{abs(hash(problem))}.db"), [problem])
        [y], tuned, _ = steps.run(step, inputs())
        assert problem in tuned
        assert mx.allclose(y, step(*inputs())[0], atol=100 * ROUNDING)


def test_weights_that_are_not_loaded_ask_for_the_same_fusions(db):
    """`tune --model` lists a model's problems without ever computing its weights."""
    block = gpt_oss.MLPBlock(ARGS)
    steps.force(db, [])
    asked = steps.run(lambda x: [block(x)], [mx.zeros((1, 2, 64))])[2]
    fused = {p.steps for p in asked if p.operation == "experts" and p.steps}
    assert fused == {("bias", "swiglu_clamped"), ("bias", "combine=3")}


def test_sorted_rows_fuse_only_the_gate(db):
    assert found(db, prepared(qwen3_moe.Qwen3MoeSparseMoeBlock(ARGS)), tokens=22) == ["swiglu"]


def smallest(gates):
    return mx.argpartition(gates, kth=2, axis=-1)[..., :3]


def largest(gates):
    return mx.argpartition(gates, kth=-3, axis=-1)[..., -3:]


def weighted(y, scores):
    return (y * scores[..., None]).sum(axis=-2)


@pytest.mark.parametrize(
    ("pick", "score", "join", "wanted"),
    [
        (largest, lambda s: s, weighted, ["plain", "swiglu", "combine=3"]),
        (smallest, lambda s: s, weighted, ["swiglu", "combine=3"]),
        (lambda g: largest(2 - g), lambda s: s, weighted, ["swiglu", "combine=3"]),
        (largest, lambda s: s / s.max(-1, keepdims=True), weighted, ["swiglu", "combine=3"]),
        (largest, lambda s: s / s.sum(-2, keepdims=True), weighted, ["swiglu", "combine=3"]),
        (largest, lambda s: s, lambda y, s: (y * s[..., None]).max(-2), ["plain", "swiglu"]),
        (largest, lambda s: s, lambda y, s: (y * s[..., None]).sum(-3), ["plain", "swiglu"]),
        (largest, lambda s: s, lambda y, s: weighted(y, s) + y[..., 0, :], ["plain", "swiglu"]),
    ],
)
def test_only_the_formula_itself_is_fused(db, pick, score, join, wanted):
    experts = prepared(SwitchGLU(64, 128, 8))

    def block(x):
        gates = mx.abs(x[..., :8])
        indices = pick(gates)
        return join(experts(x, indices), score(mx.take_along_axis(gates, indices, axis=-1)))

    assert found(db, block) == wanted


def check_on_kernels(db, device):
    block = prepared(gpt_oss.MLPBlock(ARGS), dtype=mx.bfloat16)
    x = inputs()[0].astype(mx.bfloat16)
    ran = steps.fused(db, lambda x: [x + block(x)], [x], backend=device, tolerance=3e-2)
    assert [p.operation for p in ran] == ["matmul", "router", "experts", "experts"]


@pytest.mark.metal
def test_a_fused_block_on_metal(db, backend):  # noqa: F811
    check_on_kernels(db, backend)


@pytest.mark.parametrize("where", cards.WHERE)
def test_a_fused_block_on_cuda(db, where, request):
    if where == "emulator":
        # It needs its inputs' values, which a trace does not have.
        mx.disable_compile()
        request.addfinalizer(mx.enable_compile)
    check_on_kernels(db, cards.running(where))
