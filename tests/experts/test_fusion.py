"""An expert block in a replayed step: what is fused, and that the result is the block's."""

import io
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.models import (
    deepseek_v3,
    gemma4_text,
    gpt_oss,
    mixtral,
    nemotron_h,
    qwen3_moe,
    qwen3_next,
    switch_layers,
)
from mlx_lm.models.switch_layers import SwitchGLU, SwitchLinear

from autotune import backends
from autotune.compiler import executor
from autotune.compiler.passes import fusing, unsorting
from autotune.families import registry
from autotune.families.family import Family
from autotune.ops.experts.problem import FEATURES, ExpertProduct
from autotune.ops.formats import Quantization
from autotune.ops.router import problem as router
from tests.compiler import steps
from tests.cuda import cards
from tests.metal.conftest import backend  # noqa: F401 (a fixture)

SIZES = {"hidden_size": 64, "intermediate_size": 128, "moe_intermediate_size": 128}
ARGS = SimpleNamespace(
    **SIZES, num_experts=8, num_local_experts=8, num_experts_per_tok=3, norm_topk_prob=True
)
GROUPED = SimpleNamespace(
    **SIZES,
    n_routed_experts=8,
    num_experts_per_tok=3,
    norm_topk_prob=True,
    routed_scaling_factor=2.5,
    n_group=4,
    topk_group=2,
    topk_method="noaux_tc",
    n_shared_experts=None,
)
ROUNDING = 1e-5 if mx.default_device() == mx.cpu else 3e-2
DTYPE = mx.float32 if mx.default_device() == mx.cpu else mx.bfloat16
# With one group to a row, stock on Hopper compiles a kernel that needs the CUDA toolkit.
PACKING = Quantization(4, 32 if mx.cuda.is_available() else 64)


@pytest.fixture(autouse=True)
def families(monkeypatch):
    mx.random.seed(0)
    steps.add_stock_like_families(monkeypatch)
    like = steps.STOCK_LIKE[0]
    for name in ("experts", "router"):
        parts = (f"as_stock_{name}", frozenset(), {}, like.why_unsupported, like.plan)
        family = Family(*parts, operation=name, features=FEATURES | router.FEATURES)
        monkeypatch.setitem(registry.for_backend(backends.current().name), family.name, family)


def prepared(block, quantized=True, dtype=DTYPE):
    for _, layer in block.named_modules():
        if "bias" in layer:
            layer.bias = 4 * mx.random.normal(layer.bias.shape)
    if quantized:
        nn.quantize(block, group_size=PACKING.group_size)
    block.set_dtype(dtype)
    for layer in block.modules():
        if "e_score_correction_bias" in layer:
            layer.weight = (mx.random.normal(layer.weight.shape) / 8).astype(dtype)
            layer.e_score_correction_bias = mx.random.normal(layer.weight.shape[:1]) / 8
    mx.eval(block.parameters())
    return block


def after_a_norm(block, dtype=DTYPE):
    weight = mx.random.uniform(0.5, 1.5, (64,)).astype(dtype)
    mx.eval(weight)
    return lambda x: [x + block(mx.fast.rms_norm(x, weight, 1e-5))]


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
def test_with_no_norm_a_block_is_four_launches(db, block, quantized, wanted):
    block = prepared(block(ARGS), quantized)
    assert found(db, lambda x: x + block(x)) == wanted
    [y], tuned, _ = steps.run(lambda x: [x + block(x)], inputs())
    mx.export_to_dot(graph := io.StringIO(), y)
    # These winners are stock's own calls, so that each kind of node is there once for each.
    assert tuned.total() == 4
    assert graph.getvalue().count("ArgPartition") == 1
    assert graph.getvalue().count("GatherQMM" if quantized else "GatherMM") == 3


def test_a_router_takes_its_norms_unit_offset(db):
    block = prepared(qwen3_moe.Qwen3MoeSparseMoeBlock(ARGS))
    weight = mx.random.uniform(-0.5, 0.5, (64,)).astype(DTYPE)

    def step(x, weight):
        return [block(mx.fast.rms_norm(x, 1 + weight, 1e-5))]

    ran = steps.fused(db, step, [*inputs(), weight], tolerance=ROUNDING)
    assert [p.unit_offset for p in ran if p.operation == "router"] == [True]


class GemmaBlock(nn.Module):
    """Its router has a scale for each expert. Its own norm's weight needs no product here."""

    def __init__(self, args):
        super().__init__()
        self.router, self.experts = nn.Linear(64, 8, bias=False), gemma4_text.Experts(args)
        self.scales = mx.random.uniform(0.5, 2, (8,))

    def __call__(self, x):
        indices = largest(logits := self.router(x))
        scores = mx.softmax(mx.take_along_axis(logits, indices, axis=-1), axis=-1)
        return self.experts(x, indices, scores * self.scales[indices])


def changed(args, **changes):
    return SimpleNamespace(**vars(args) | changes)


NEMOTRON = {"moe_latent_size": None, "mlp_bias": False, "moe_shared_expert_intermediate_size": 256}
BLOCKS = {
    "qwen3": (qwen3_moe.Qwen3MoeSparseMoeBlock, ARGS),
    "gpt-oss": (gpt_oss.MLPBlock, ARGS),
    "deepseek": (deepseek_v3.DeepseekV3MoE, GROUPED),
    "gemma": (GemmaBlock, ARGS),
    "shared": (deepseek_v3.DeepseekV3MoE, changed(GROUPED, n_shared_experts=1)),
    "shared with a gate": (
        qwen3_next.Qwen3NextSparseMoeBlock,
        changed(ARGS, shared_expert_intermediate_size=128),
    ),
    "two shared": (nemotron_h.NemotronHMoE, changed(GROUPED, n_shared_experts=1, **NEMOTRON)),
}


def named_block(name, dtype=DTYPE):
    make, arguments = BLOCKS[name]
    return after_a_norm(prepared(make(arguments), dtype=dtype), dtype)


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_with_its_norm_is_three_launches_and_no_view(db, name):
    launches = []

    def launch(launch):
        launches.append(launch.kernel.name.rpartition("_")[0].removeprefix("autotune_"))
        outputs = map(mx.zeros, launch.shapes, launch.dtypes)
        return mx.depends(list(outputs), launch.inputs)

    card, step = replace(cards.H100, launcher=launch), named_block(name, mx.bfloat16)
    x = [inputs()[0].astype(mx.bfloat16)]
    steps.force(db, [], card)
    steps.force(db, steps.run(step, x)[2], card)
    graph = fusing.fuse(steps.graph_of(step, x), fusing.general_rules()).graph
    launches.clear()
    mx.export_function((events := []).append, lambda *given: executor.build(graph, given), *x)
    nodes = Counter(event["name"] for event in events if event["type"] == "primitive")
    assert launches == ["router_product", "gather_skinny", "gather_combine"]
    # The rest are this launcher's zeros.
    del nodes["Broadcast"], nodes["Full"]
    assert nodes == {"Depends": 3}


@pytest.mark.parametrize(
    ("select", "change", "wanted"),
    [
        (deepseek_v3, {}, "groups=2/4 normalized factor=2.5"),
        (deepseek_v3, {"n_group": 1, "routed_scaling_factor": 1.8}, "normalized factor=1.8"),
        (deepseek_v3, {"topk_group": 3, "norm_topk_prob": False}, "groups=3/4 plain factor=2.5"),
        (nemotron_h, {}, "groups=2/4 normalized guard=1e-20 factor=2.5"),
    ],
)
def test_sigmoid_routers_are_read_with_their_settings(db, monkeypatch, select, change, wanted):
    monkeypatch.setattr(deepseek_v3, "group_expert_select", select.group_expert_select)
    block = prepared(deepseek_v3.DeepseekV3MoE(changed(GROUPED, **change)))
    ran = steps.fused(db, after_a_norm(block), inputs(), tolerance=ROUNDING)
    [chosen] = (problem for problem in ran if problem.operation == "router")
    assert chosen.kind.endswith(f"norm=1e-05 sigmoid-gated {wanted} largest-first")


@pytest.mark.parametrize(
    ("best", "fill", "fused"), [(2, 0.0, True), (1, 0.0, False), (2, -1.0, False)]
)
def test_groups_that_are_dropped_by_another_rule_stay_stocks(db, best, fill, fused):
    experts, gate = prepared(SwitchGLU(64, 128, 8)), prepared(nn.Linear(64, 8))
    correction = mx.random.normal((8,))
    mx.eval(correction)

    def block(x):
        gates = mx.sigmoid(gate(x).astype(mx.float32))
        grouped = mx.unflatten(gates + correction, -1, (2, 4))
        totals = mx.topk(grouped, best, axis=-1).sum(axis=-1, keepdims=True)
        lowest = mx.argpartition(totals, kth=0, axis=-2)[..., :1, :]
        kept = mx.put_along_axis(grouped, lowest, mx.array(fill), axis=-2)
        indices = largest(mx.flatten(kept, -2, -1))
        scores = mx.take_along_axis(gates, indices, axis=-1)
        return x + weighted(experts(x, indices), scores).astype(x.dtype)

    assert ("plain" in found(db, block)) == fused


def test_indices_that_something_else_reads_stay_stocks(db):
    experts = prepared(SwitchGLU(64, 128, 8))

    def block(x):
        indices = largest(gates := mx.abs(x[..., :8]))
        y = weighted(experts(x, indices), mx.take_along_axis(gates, indices, axis=-1))
        return y * mx.max(indices).astype(y.dtype)

    assert found(db, block) == ["swiglu", "combine=3"]


@pytest.mark.parametrize("name", ["gpt-oss", "deepseek", "shared with a gate"])
def test_each_winner_works_without_the_others(db, name):
    step = named_block(name)
    steps.force(db, [])
    asked = steps.run(step, inputs())[2]
    choices = [p.choice for p in asked if p.operation == "router"]
    for problem in (*asked, *choices):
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


MANY = changed(ARGS, num_experts=40, num_local_experts=40)


@pytest.mark.parametrize(
    ("block", "quantized", "wanted"),
    [
        (gpt_oss.MLPBlock, True, ["softmax", "bias swiglu_clamped", "bias combine=3"]),
        (mixtral.MixtralSparseMoeBlock, False, ["softmax first", "swiglu", "combine=3"]),
    ],
)
def test_few_rows_for_each_expert_are_not_sorted(db, block, quantized, wanted):
    assert found(db, prepared(block(MANY), quantized), tokens=22) == wanted


def test_rows_stay_sorted_until_unsorted_ones_have_winners(db):
    block = prepared(qwen3_moe.Qwen3MoeSparseMoeBlock(MANY))
    steps.force(db, [winner := ExpertProduct(66, 64, 128, 40, str(DTYPE)[9:], PACKING, True)])
    _, tuned, missed = steps.run(lambda x: [block(x)], inputs(22))
    assert list(tuned) == [winner]
    assert not any(problem.sorted for problem in missed if problem.operation == "experts")


@pytest.mark.parametrize(
    ("between", "unsorts"),
    [
        (lambda y: mx.tanh(y) * mx.arange(128), True),
        (lambda y: y * mx.arange(66)[:, None, None], False),
        (lambda y: mx.cumsum(y, axis=0), False),
        (lambda y: y[::-1], False),
        (lambda y: y.reshape(2, -1) * mx.arange(33 * 128), False),
    ],
)
def test_a_sort_stays_if_its_order_could_show(between, unsorts):
    layer = prepared(SwitchLinear(64, 128, 40))

    def step(x, indices):
        rows, experts, inverse = switch_layers._gather_sort(mx.expand_dims(x, (-2, -3)), indices)
        y = between(layer(rows, experts, sorted_indices=True))
        return [y.reshape(66, 1, 128)[inverse]]

    given = [*inputs(22), mx.random.randint(0, 40, (1, 22, 3))]
    graph = unsorting.unsorted(steps.graph_of(step, given))
    assert (not graph.of_kind("ArgSort")) == unsorts
    assert mx.allclose(executor.build(graph, given)[0], step(*given)[0], ROUNDING, 100 * ROUNDING)


@pytest.mark.parametrize(
    ("width", "join", "wanted"),
    [
        (128, lambda y, s, g: y + s * mx.sigmoid(g), "combine=3 shared=1 shared_gate"),
        (256, lambda y, s, g: s + y, "combine=3 shared=2"),
        (128, lambda y, s, g: y + s * mx.tanh(g), "combine=3 residual"),
        (128, lambda y, s, g: (y + s) * s, "combine=3 residual"),
        (192, lambda y, s, g: y + s, "combine=3"),
    ],
)
def test_only_a_shared_expert_that_is_just_added_joins_the_sum(db, width, join, wanted):
    routed = prepared(qwen3_moe.Qwen3MoeSparseMoeBlock(ARGS))
    shared = prepared(qwen3_moe.MLP(64, width))
    *_, first, last = found(db, lambda x: join(routed(x), shared(x), x[..., :1]))
    assert (first, last) == ("swiglu" + f" fanout=3 shared={width // 128}" * (width != 192), wanted)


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


def check_on_kernels(db, device, name):
    step, x = named_block(name, mx.bfloat16), inputs()[0].astype(mx.bfloat16)
    ran = steps.fused(db, step, [x], backend=device, tolerance=3e-2)
    assert sorted(p.operation for p in ran) == ["experts", "experts", "router"]


@pytest.mark.metal
@pytest.mark.parametrize("name", [name for name in BLOCKS if name != "two shared"])
def test_a_fused_block_on_metal(db, backend, name):  # noqa: F811
    check_on_kernels(db, backend, name)


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("where", cards.WHERE)
def test_a_fused_block_on_cuda(db, where, name):
    check_on_kernels(db, cards.running(where), name)
