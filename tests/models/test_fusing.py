"""`fuse()` runs a block in four launches where they won, and leaves the model as it was."""

import copy
import io
import pickle
import warnings

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten, tree_map

import autotune
from autotune.families import legality, registry
from autotune.problem import Quantization
from autotune.runtime import blocks
from autotune.workloads import tracing
from tests import winners
from tests.cuda import cards
from tests.models.forcing import TINY_EXPERTS, TINY_GPT2, counted, force_plain, tiny

llama = pytest.importorskip("mlx_lm.models.llama")
cache = pytest.importorskip("mlx_lm.models.cache")
lora = pytest.importorskip("mlx_lm.tuner.utils")

Q4 = Quantization()
TOKENS = [[5, 17, 3, 250]]
# Two blocks and the head.
FUSED, UNFUSED = (2 * 4 + 1, 0), (2 * 7 + 1, 0)
ROPE = {"rope_theta": 1e4, "llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 2}
ARCHITECTURES = {
    "llama": {},
    "biased llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False},
    "mistral": {"model_type": "mistral"},
    "ministral3": {"model_type": "ministral3", "rope_parameters": ROPE},
    "qwen2": {"model_type": "qwen2"},
    "qwen3": {"model_type": "qwen3"},
}


def forward(model):
    return model(mx.array(TOKENS))


def problems(model):
    return list(tracing.trace(copy.deepcopy(model), [4], fuse=True).calls)


def close(found, wanted):
    # A GPU's float32 products may round their operands to TF32.
    limit = 1e-2 if mx.default_device().type == mx.gpu else 1e-4
    return found.shape == wanted.shape and mx.allclose(found, wanted, atol=limit).item()


def stock(call, *arguments):
    autotune.unpatch()
    try:
        return call(*arguments)
    finally:
        autotune.patch()


@pytest.fixture(params=[None, Q4], ids=["dense", "q4"])
def packing(request):
    return request.param


@pytest.fixture
def model(tmp_path, db, monkeypatch, packing):
    made = tiny(tmp_path, packing)
    force_plain(db, monkeypatch, problems(made))
    return autotune.fuse(made)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_architecture_runs_fused_with_a_cache(tmp_path, db, monkeypatch, packing, name):
    model = tiny(tmp_path, packing, **ARCHITECTURES[name])

    def two_steps():
        held = cache.make_prompt_cache(model)
        model(mx.array(TOKENS), cache=held)
        return counted(model, mx.array(TOKENS), held)

    wanted, _ = two_steps()
    force_plain(db, monkeypatch, problems(model))
    autotune.patch()
    assert two_steps()[1] == UNFUSED
    with warnings.catch_warnings(action="error"):
        autotune.fuse(model)
    found, calls = two_steps()
    assert calls == FUSED and close(found, wanted)


@pytest.mark.parametrize(
    "where",
    [cards.WHERE[0], pytest.param("emulator", marks=[*cards.WHERE[1].marks, pytest.mark.slow])],
)
def test_real_kernels_run_a_fused_model(tmp_path, db, request, packing, where):
    if where == "emulator":
        mx.disable_compile()
        request.addfinalizer(mx.enable_compile)
    model = tiny(tmp_path, packing, model_type="qwen2", torch_dtype="bfloat16")
    wanted = forward(model).astype(mx.float32)
    backend, family = cards.running(where), registry.for_backend("cuda")["cuda_gemv"]
    points = {p: next(legality.legal_points(family, p, backend)) for p in problems(model)}
    made = (winners.made_up(p, family.name, backend, **point) for p, point in points.items())
    winners.store(db, *made, backend=backend)
    found, calls = counted(forward, autotune.fuse(model))
    assert calls == FUSED
    assert (found - wanted).square().sum() < 0.03**2 * wanted.square().sum()


def test_with_no_fused_winner_the_block_keeps_its_own_code(tmp_path, db, monkeypatch, packing):
    model, own = tiny(tmp_path, packing), llama.TransformerBlock.__call__
    wanted = forward(model)
    force_plain(db, monkeypatch, [p for p in problems(model) if not blocks.is_fused(p)])
    found, calls = counted(forward, autotune.fuse(model))
    assert llama.TransformerBlock.__call__ is own
    assert calls == UNFUSED and mx.array_equal(found, wanted)


def test_each_fusion_is_taken_by_itself(tmp_path, db, monkeypatch):
    model = autotune.fuse(tiny(tmp_path, Q4))
    wanted, hits = forward(model), []
    for problem in filter(blocks.is_fused, problems(model)):
        force_plain(db, monkeypatch, [problem])
        found, (tuned, _) = counted(forward, model)
        assert close(found, wanted)
        hits.append(tuned)
    assert hits == [2, 4, 6, 8]


def test_from_the_second_step_a_blocks_end_is_one_call_with_no_rules(model, monkeypatch):
    first = forward(model)
    forward(model)
    norms, rms_norm = [], mx.fast.rms_norm
    monkeypatch.setattr(mx.fast, "rms_norm", lambda *given: norms.append(1) or rms_norm(*given))
    found, calls = counted(forward, model)
    graph = io.StringIO()
    mx.export_to_dot(graph, found)
    assert "CustomTransforms" not in graph.getvalue()
    # The first norm of each block, and the last of the model.
    assert (calls, len(norms)) == (FUSED, 3)
    assert close(found, first)


def test_a_joined_end_follows_changes_and_transforms(model):
    block = model.layers[0]
    norm, x = block.post_attention_layernorm, mx.random.normal((1, 4, 128))

    def agrees(call=block):
        wanted = stock(call, x)
        return all(close(call(x), wanted) for _ in range(3))

    assert agrees()
    norm.weight *= 3
    assert agrees()
    norm.eps = 0.5
    assert agrees()
    assert agrees(mx.grad(lambda y: block(y).sum()))
    assert agrees(lambda y: mx.compile(lambda z: block(z))(y))
    block.post_attention_layernorm = nn.LayerNorm(128)
    assert agrees()


def test_only_the_given_model_is_fused_and_unpatch_ends_it(model, tmp_path, packing):
    assert counted(forward, tiny(tmp_path, packing))[1] == UNFUSED
    autotune.unpatch()
    assert counted(forward, model)[1] == (0, 0)


def test_parameters_files_copies_and_updates(model, tmp_path, packing):
    plain = tiny(tmp_path, packing)
    forward(model)
    assert dict(tree_flatten(model)).keys() == dict(tree_flatten(plain)).keys()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        found, calls = counted(forward, twin)
        assert calls == FUSED and close(found, forward(plain))
    model.update(tree_map(lambda a: a if a.dtype == mx.uint32 else a * 1.5, model.parameters()))
    model.save_weights(str(tmp_path / "saved.safetensors"))
    wanted = stock(forward, plain.load_weights(str(tmp_path / "saved.safetensors")))
    results = [counted(forward, model) for _ in range(4)]
    assert all(close(found, wanted) for found, _ in results) and results[-1][1] == FUSED


def test_memory_does_not_grow(model):
    mx.eval(stock(forward, model))
    mx.synchronize()
    before = mx.get_active_memory()
    mx.eval(forward(model))
    mx.synchronize()
    assert mx.get_active_memory() - before < model.layers[0].self_attn.k_proj.weight.nbytes


@pytest.mark.parametrize("adapters", [False, True])
def test_gradients_are_those_of_the_plain_model(model, adapters):
    if adapters:
        model.freeze()
        settings = {"rank": 4, "scale": 2.0, "dropout": 0.0, "keys": ["self_attn.v_proj"]}
        lora.linear_to_lora_layers(model, 2, settings)
        for layer in model.layers:
            layer.self_attn.v_proj.lora_b += 0.1
    step = nn.value_and_grad(model, lambda: forward(model).square().mean())
    wanted = tree_flatten(stock(step))
    found, (tuned, _) = counted(lambda: tree_flatten(step()))
    assert tuned == (13 if adapters else 9)
    for (_, got), (name, want) in zip(found, wanted, strict=True):
        assert close(got, want) and want.any(), name


def test_compile_gives_the_same_logits(model):
    found, calls = counted(mx.compile(lambda tokens: model(tokens)), mx.array(TOKENS))
    assert calls == FUSED and close(found, stock(forward, model))


class Doubled(nn.Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


def _subclass(block):
    block.mlp.down_proj = Doubled(192, 128, bias=False)
    block.self_attn.k_proj = Doubled(128, 64, bias=False)


def _view(block):
    block.mlp.up_proj = nn.Linear(128, 192, bias=False)
    block.mlp.up_proj.weight = mx.random.normal((128, 192), scale=0.1).T


def _bias_first(block):
    layer = block.self_attn.o_proj
    rest = dict(layer)
    layer.clear()
    dict.update(layer, bias=mx.ones(128), **rest)


CHANGES = {
    "quantized later": lambda block: nn.quantize(block, 32, 8),
    "one wider": lambda block: setattr(
        block.mlp, "up_proj", nn.QuantizedLinear(128, 192, False, 32, 8)
    ),
    "one bias": lambda block: setattr(block.self_attn.k_proj, "bias", mx.ones(64)),
    "subclass": _subclass,
    "function": lambda block: setattr(block.self_attn, "o_proj", lambda x: x),
    "no mlp": lambda block: setattr(block, "mlp", nn.Identity()),
    "view": _view,
    "reordered": _bias_first,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_block_follows_layers_that_change_later(model, change):
    before = forward(model)
    CHANGES[change](model.layers[0])
    wanted = stock(forward, model)
    assert all(close(forward(model), wanted) for _ in range(4))
    assert change == "quantized later" or not close(before, wanted)


@pytest.mark.parametrize("kind", ["TransformerBlock", "Attention", "MLP"])
def test_a_class_that_someone_else_has_changed_keeps_their_code(model, monkeypatch, kind):
    owner, before = getattr(llama, kind), forward(model)
    own = owner.__call__
    with monkeypatch.context() as other:
        other.setattr(owner, "__call__", lambda *given, **named: 0.5 * own(*given, **named))
        found = forward(model)
        assert close(found, stock(forward, model)) and not close(found, before)
        with pytest.warns(RuntimeWarning, match="not recognised"):
            autotune.fuse(model)


@pytest.mark.parametrize("config", [TINY_GPT2, TINY_EXPERTS])
def test_other_blocks_are_left_alone_with_a_warning(tmp_path, config):
    model = tiny(tmp_path, config=config)
    wanted = forward(model)
    with pytest.warns(RuntimeWarning, match=f"2 of mlx_lm.models.{config['model_type']}"):
        autotune.fuse(model)
    assert mx.array_equal(forward(model), wanted)


def test_fuse_needs_a_module():
    with pytest.raises(autotune.AutotuneError, match="not tuple"):
        autotune.fuse((nn.Linear(2, 2), "tokenizer"))
    with pytest.warns(RuntimeWarning, match="Linear"):
        autotune.fuse(nn.Linear(2, 2))
