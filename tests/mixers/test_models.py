"""The rule that finds a mixer, and replayed steps of small models with the mixers' kernels."""

import copy
import subprocess
import sys
from collections import Counter
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.models import qwen3_5
from mlx_lm.models.cache import ArraysCache, make_prompt_cache

import autotune
from autotune.backends import launch
from autotune.compiler import capture
from autotune.compiler.passes import fusing, mixers, stretches
from autotune.compiler.passes.simplify import simplify
from autotune.dispatch import dispatcher
from autotune.lm import model_hook
from autotune.lm.problems import problems
from autotune.ops.matmul.problem import Matmul
from autotune.ops.mixer import Mixer
from autotune.results import Strategy
from autotune.workloads import model_problems
from tests.compiler import steps
from tests.compiler.joining import NO_FUSE, set_compile_mode
from tests.cuda import cards, graphs
from tests.lm import vision
from tests.lm.architectures import CONFIGS, build
from tests.lm.conftest import pristine  # noqa: F401
from tests.lm.test_kernels import run_uncompiled
from tests.lm.twins import Twins, close, tokens, traces
from tests.metal.conftest import backend as metal_backend  # noqa: F401
from tests.metalsim import UNAVAILABLE, mac

_HEADS = {"linear_num_value_heads": 4, "linear_num_key_heads": 2}
_GRANITE = {
    **{f"mamba_{name}": 32 for name in ("d_head", "d_state")},
    "model_type": "granitemoehybrid",
    "layer_types": ["mamba", "attention"],
    "mamba_n_heads": 2,
    "mamba_n_groups": 1,
    "mamba_d_conv": 4,
    "mamba_conv_bias": True,
    "mamba_proj_bias": False,
    "attention_bias": False,
    **dict.fromkeys([f"{n}_multiplier" for n in ("embedding", "attention", "residual")], 1.0),
    "logits_scaling": 1.0,
}
_KIMI = {
    "model_type": "kimi_linear",
    "linear_attn_config": {"kda_layers": [1], "num_heads": 2, "head_dim": 32},
    "model_max_length": 4096,
    "num_experts": 0,
    "qk_nope_head_dim": 32,
}
# Each is a small architecture, and the changes to its config.
MODELS = {
    "qwen3_5": ("qwen3_5", {"text_config": CONFIGS["qwen3_5"]["text_config"] | _HEADS}),
    "qwen3_next": ("qwen3_next", _HEADS | {"num_experts": 0}),
    "kimi_linear": ("deepseek_v3", _KIMI),
    "nemotron_h": (
        "nemotron_h",
        {"mamba_num_heads": 4, "n_groups": 2, "hybrid_override_pattern": "M*"},
    ),
    "granite": ("llama", _GRANITE),
}
KINDS = {
    "qwen3_5": "gated delta net bfloat16 qkv+z+b+a taps=4 norm=1e-06",
    "qwen3_next": "gated delta net bfloat16 qkvz+ba interleaved taps=4 norm=1e-06",
    "kimi_linear": "gated delta net bfloat16 q+k+v+z+b+a taps=4 norm=1e-06 vector gates sigmoid",
    "nemotron_h": "ssm bfloat16 zvkqa taps=4 bias norm=1e-05",
    "granite": "ssm bfloat16 zvkqa taps=4 bias dt=0.001..100",
}
every_model = pytest.mark.parametrize("name", MODELS)


def model_of(name, dtype=mx.float32, bits=None):
    """A model whose small weights are random, so that no mix-up of two of them goes unseen."""
    model = build(MODELS[name][0], dtype, bits, **MODELS[name][1])
    for _, layer in model.named_modules():
        for key, array in layer.items():
            if isinstance(array, mx.array) and array.ndim == 1:
                layer[key] = (array + 0.3 * mx.random.normal(array.shape)).astype(array.dtype)
    mx.eval(model.parameters())
    return model


def prompted(model, batch=1):
    model(tokens(3, batch), cache=(cache := make_prompt_cache(model)))
    return cache


def only_mixers(calls):
    return [problem for problem in calls if isinstance(problem, Mixer)]


def layer_step(model, length=2, padding=None):
    """A function of a model's first mixer with its projections, and inputs for it."""
    layer = next(each for each in model.modules() if "A_log" in each)
    states = prompted(model, 2)[0].cache

    def step(x, *arrays):
        cache = ArraysCache(len(states))
        cache.cache, cache.left_padding = list(arrays[: len(states)]), padding and arrays[-1]
        return [layer(x, cache.make_mask(length), cache), *cache.cache]

    x = mx.random.normal((2, length, 64)).astype(states[0].dtype)
    return step, [x, *states, *([mx.array(padding)] if padding else [])]


def found_in(step, inputs):
    graph = simplify(capture.capture(step, inputs))
    return [fusion for fusion in mixers.fusions(graph) if fusion.problem]


@every_model
@pytest.mark.parametrize("padding", [None, [1, 0]], ids=["plain", "padded"])
def test_no_operation_is_left_between_the_products(name, padding):
    step, inputs = layer_step(model_of(name, mx.bfloat16, 4), padding=padding)
    [fusion] = found_in(step, inputs)
    assert fusion.problem.kind == KINDS[name]
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(dispatcher, "plan", lambda problem: problem == fusion.problem)
        fused = fusing.fuse(simplify(capture.capture(step, inputs)), fusing.general_rules())
    kinds = Counter(node.kind for node in fused.graph.nodes)
    # Granite's norm spans the row, so its output projection fuses that.
    others = {"QuantizedMatmul", "item", "constant", "Reshape", *["rms_norm"] * (name == "granite")}
    assert kinds.pop("launch") == 1 and kinds.keys() <= others


def _with_kept_result(own, kept):
    return lambda *arguments: kept.append(own(*arguments)) or kept[-1]


# Each replaces a function that the layer calls, given that function and a list of more outputs.
OTHER_LAYERS = {
    "another activation": (nn, "silu", lambda own, kept: nn.relu),
    "a convolution that is read elsewhere": (nn, "silu", _with_kept_result),
    "channels in another order": (
        nn,
        "silu",
        lambda own, kept: lambda x: mx.concatenate(own(x).split([16], -1)[::-1], -1),
    ),
    "queries and keys swapped": (
        qwen3_5,
        "normalize_qk",
        lambda own, kept: lambda q, k, **how: own(k, q, **how),
    ),
    "another scale": (
        qwen3_5,
        "normalize_qk",
        lambda own, kept: lambda q, k, inv_scale, eps: own(q, k, inv_scale=0.18, eps=eps),
    ),
    "beta up to 2": (
        qwen3_5,
        "gated_delta_update",
        lambda own, kept: partial(own, allow_neg_eigval=True),
    ),
    "another decay": (
        qwen3_5,
        "gated_delta_update",
        lambda own, kept: partial(own, lower_bound=-5),
    ),
    "a mask that the recurrence lacks": (
        qwen3_5,
        "gated_delta_update",
        lambda own, kept: lambda *arguments, **how: own(*arguments[:-1], **how),
    ),
    "padding on the right": (
        ArraysCache,
        "make_mask",
        lambda own, kept: lambda cache, length: mx.arange(length) < cache.left_padding[:, None],
    ),
}


@pytest.mark.parametrize("change", OTHER_LAYERS.values(), ids=OTHER_LAYERS)
def test_a_layer_that_computes_something_else_is_left_alone(monkeypatch, change):
    step, inputs = layer_step(model_of("qwen3_5"), padding=[1, 0])
    (owner, name, make), kept = change, []
    assert found_in(step, inputs)
    monkeypatch.setattr(owner, name, make(getattr(owner, name), kept))
    assert not found_in(lambda *arrays: [*step(*arrays), *kept], inputs)


def test_one_entry_serves_checkpoints_whose_small_weights_differ_in_dtype():
    model = model_of("qwen3_5", mx.bfloat16)
    [plain] = found_in(*layer_step(model))
    layer = model.layers[0].linear_attn
    layer.A_log, layer.norm.weight = (
        a.astype(mx.float32) for a in (layer.A_log, layer.norm.weight)
    )
    mx.eval(model.parameters())
    [wide] = found_in(*layer_step(model))
    assert wide.problem == plain.problem


@pytest.fixture(params=[*cards.WHERE, pytest.param("metal", marks=pytest.mark.metal)])
def backend(request, monkeypatch):
    if request.param == "metal":
        found = request.getfixturevalue("metal_backend")
        set_compile_mode(NO_FUSE)
        return found
    if request.param == "emulator":
        run_uncompiled(monkeypatch)
    return cards.running(request.param)


@every_model
def test_replayed_steps_give_stocks_logits_and_states(db, backend, name):
    model = model_of(name)
    cache = prompted(model)
    steps.force(db, [], backend)
    posed = [p for n in (1, 3) for p in only_mixers(problems(model, tokens(n), cache))]
    steps.force(db, posed, backend)
    Twins(model, cache, prompt=0).replays(*[1] * 8, 3, 1, 3, 1)
    launched = sum((program.fused.tuned for program in traces(model)), Counter())
    assert len(posed) == 2 and launched == Counter(posed)


@pytest.mark.parametrize("name", ["qwen3_5", "nemotron_h"])
def test_a_padded_batch_in_bfloat16_passes_the_check_of_its_launch(db, backend, name):
    check_a_padded_batch(db, backend, name, 3)


def check_a_padded_batch(db, backend, name, length):
    step, inputs = layer_step(model_of(name, mx.bfloat16), length, padding=[2, 0])
    [fusion] = found_in(step, inputs)
    steps.force(db, [fusion.problem], backend)
    found, tuned, _ = steps.run(step, inputs)
    assert tuned == {fusion.problem: 1}
    for ours, theirs in zip(found, step(*inputs), strict=True):
        gap, size = (mx.linalg.norm(a.astype(mx.float32)) for a in (ours - theirs, theirs))
        assert gap < 0.02 * size


@pytest.mark.slow
@pytest.mark.parametrize("where", cards.WHERE)
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_next", "nemotron_h"])
def test_on_cuda_a_layer_is_three_launches_that_hand_on_whole_buffers(db, name, where):
    step, inputs = layer_step(model_of(name, mx.bfloat16, 4))
    with launch.collecting() as launches:
        assert steps.fused(db, step, inputs, cards.running(where), 0.02).total() == 3
    (_, [projected]), (mixer, [mixed, *_]), (last, _) = launches[-3:]
    assert all(array is projected for array in mixer.inputs[:6]) and last.inputs[0] is mixed


@pytest.mark.slow
@pytest.mark.parametrize("where", cards.WHERE)
@pytest.mark.parametrize("name", ["qwen3_5", "nemotron_h"])
def test_in_a_cuda_graph_steps_give_stocks_logits_and_states(db, monkeypatch, name, where):
    monkeypatch.setattr(stretches, "LEAST_LAUNCHES", 2)
    if where == "emulator":
        graphs.emulate(monkeypatch)
    model, backend = model_of(name, mx.float16, 4), cards.running(where)
    steps.force(db, [], backend)
    posed = problems(model, tokens(1), cache := prompted(model))
    steps.force(db, posed, backend)
    twins = Twins(model, cache, prompt=0, tolerance=0.01, fuse=False)
    with model_hook.forced(model, Strategy.GRAPH):
        twins.replays(1, 1, 1)
    assert all(only_mixers(program.fused.tuned) for program in traces(model))


@every_model
def test_a_model_lists_its_mixer_for_each_kind_of_step(db, name):
    steps.force(db, [], cards.H100)
    trace = model_problems.trace(model_of(name, mx.bfloat16), [1, 4])
    listed = only_mixers(trace.calls)
    assert sorted((p.batch, p.tokens) for p in listed) == [(1, 1), (1, 4), (4, 1)]
    assert set(listed) <= trace.replayed


@pytest.mark.parametrize(("name", "listed"), [("nemotron_h", False), ("kimi_linear", True)])
def test_a_scans_batched_products_are_left_out_and_latent_attentions_are_not(db, name, listed):
    steps.force(db, [], cards.H100)
    trace = model_problems.trace(model_of(name, mx.bfloat16), [1])
    assert any(isinstance(p, Matmul) and p.batch > 1 for p in trace.calls) is listed


def test_mlx_vlms_convolution_of_one_token_is_fused_too(db, backend, tmp_path):
    pytest.importorskip("mlx_vlm")
    from tests.lm.test_frontends import load

    model = load(vision.saved(tmp_path, "qwen3_5", mx.float16))
    model(tokens(3), cache=(cache := model.make_cache()))
    model(tokens(1), cache=cache)
    steps.force(db, [], backend)
    [problem] = only_mixers(problems(model, tokens(1), cache))
    steps.force(db, [problem], backend)
    autotune.fuse(model)
    theirs, read = copy.deepcopy(cache), dispatcher.meter()
    for given in (tokens(1), tokens(1)):
        found = model(given, cache=cache)
        with model_hook.forced(model, Strategy.STOCK):
            close(found, model(given, cache=theirs), 0.01)
    assert problem.taps_first and read()[problem].tuned


ON_A_MAC = """
import sys
from autotune import backends
from tests.mixers.test_models import *

set_compile_mode(NO_FUSE)
for name in ("qwen3_5", "nemotron_h"):
    for length in (1, 3):
        check_a_padded_batch(sys.argv[1], backends.current(), name, length)
"""


@pytest.mark.slow
@pytest.mark.metal
@pytest.mark.skipif(bool(UNAVAILABLE), reason=str(UNAVAILABLE))
def test_on_a_mac_padding_is_treated_as_mlx_lms_kernels_treat_it(db, tmp_path):
    command = [sys.executable, "-c", ON_A_MAC, str(db)]
    result = subprocess.run(command, env=mac.environment(tmp_path), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
