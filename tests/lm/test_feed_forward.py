"""The feed-forward blocks of a long prompt are fused once its size recurs."""

import gc
import weakref

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.models import llama
from mlx_lm.models.cache import make_prompt_cache

import autotune
from autotune.dispatch import dispatcher, probes
from autotune.lm import feed_forward
from autotune.ops.matmul.problem import Matmul
from autotune.patching import hooks, recording
from autotune.workloads import model_problems
from tests.compiler import steps
from tests.compiler.joining import NO_FUSE, set_compile_mode
from tests.cuda import cards
from tests.lm.architectures import CONFIGS, build
from tests.lm.test_kernels import run_uncompiled
from tests.metal.conftest import backend  # noqa: F401

TOKENS = mx.arange(40)[None]


@pytest.fixture(autouse=True)
def any_prompt_is_long(monkeypatch):
    monkeypatch.setattr(feed_forward, "LEAST_ROWS", 17)
    steps.add_stock_like_families(monkeypatch)


def read(model, tokens=TOKENS):
    return model(tokens, cache=make_prompt_cache(model))


def stock(model):
    return hooks.unhooked(lambda: model(TOKENS))


def fused(work):
    """The result, and how many fused launches made it."""
    counts = dispatcher.meter()
    result = work()
    return result, sum(t.tuned for p, t in counts().items() if getattr(p, "parts", None))


def patched(db, model, backend=None):  # noqa: F811
    """Give a winner to each fusion that a recording lists, and read one prompt."""
    mx.eval(model.parameters())
    steps.force(db, [], backend)
    with hooks.counting():
        counts = dispatcher.meter()
        read(model), read(model)
    posed = [p for p in recording.problems(counts()) if p.parts]
    steps.force(db, [p for p in posed if backend or isinstance(p, Matmul)], backend)
    autotune.patch()
    assert fused(lambda: read(model))[1] == 0
    return model


@pytest.fixture
def model(db):
    model = patched(db, build("llama"))
    assert fused(lambda: read(model))[1] == 2
    return model


@pytest.mark.parametrize("name", CONFIGS)
def test_every_architecture_gives_stocks_logits(db, name):
    wanted = read(model := build(name))
    found, launches = fused(lambda: read(patched(db, model)))
    assert mx.allclose(found, wanted, atol=1e-4)
    assert launches or name not in ("llama", "gemma4", "qwen3_5", "deepseek_v3")


def check_our_kernels(db, name, backend):  # noqa: F811
    # The CPU has no dense experts in half precision, and CUDA compiles quantized ones slowly.
    wanted = read(model := build(name, mx.float16, None if mx.cuda.is_available() else 4))
    patched(db, model, backend)
    found, launches = fused(lambda: read(model))
    assert launches == 2 and mx.allclose(found, wanted, atol=0.02)


@pytest.mark.slow
@pytest.mark.metal
@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_on_metal(db, name, backend):  # noqa: F811
    set_compile_mode(NO_FUSE)
    check_our_kernels(db, name, backend)


@pytest.mark.slow
@pytest.mark.parametrize("where", cards.WHERE)
@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_on_cuda(db, name, where, monkeypatch):
    if where == "emulator":
        run_uncompiled(monkeypatch)
    check_our_kernels(db, name, cards.running(where))


def test_all_layers_and_later_prompts_share_one_capture(db, monkeypatch):
    model, own, captures = patched(db, build("llama")), feed_forward._captured, []
    monkeypatch.setattr(feed_forward, "_captured", lambda *given: captures.append(1) or own(*given))
    assert fused(lambda: [read(model), read(model)])[1] == 4
    assert fused(lambda: read(model, TOKENS[:, 1:]))[1] == 0
    assert len(captures) == 1


def test_new_weights_are_used_and_old_ones_are_let_go(model):
    layer = model.layers[0].mlp.up_proj
    old, layer.weight = weakref.ref(layer.weight), mx.contiguous(layer.weight[::-1])
    gc.collect()
    assert old() is None
    found, launches = fused(lambda: read(model))
    assert launches == 2 and mx.allclose(found, stock(model), atol=1e-4)


def test_a_block_that_differs_from_the_first_is_not_taken_for_it(db):
    model = build("llama")
    for layer in model.layers:
        layer.mlp.down_proj = nn.Sequential(layer.mlp.down_proj, nn.LeakyReLU(0.1))
    model.layers[1].mlp.down_proj.layers[1]._negative_slope = 0.9
    patched(db, model)
    found, launches = fused(lambda: read(model))
    assert launches == 2 and mx.allclose(found, stock(model), atol=1e-4)


def test_code_of_the_users_sees_every_call_with_real_arrays(model, monkeypatch):
    seen = []

    def swiglu(gate, up):
        seen.append(gate.sum().item())
        return gate * up

    monkeypatch.setattr(llama, "swiglu", swiglu)
    found, launches = fused(lambda: read(model))
    assert (launches, len(seen)) == (0, 2) and mx.allclose(found, stock(model), atol=1e-4)


def test_with_no_fused_winner_nothing_is_evaluated(db):
    patched(db, build("llama"))
    other = build("llama", mx.float16)
    for _ in range(3):
        other(TOKENS, cache=(cache := make_prompt_cache(other)))
        assert not probes.is_evaluated(cache[0].keys)


@pytest.mark.parametrize("transform", [mx.compile, mx.grad])
def test_within_a_transform_the_blocks_run_their_own_code(model, transform):
    def loss(embeddings):
        return model(TOKENS, cache=make_prompt_cache(model), input_embeddings=embeddings).sum()

    embeddings = model.model.embed_tokens(TOKENS)
    found, launches = fused(lambda: transform(loss)(embeddings))
    autotune.unpatch()
    assert not launches and mx.allclose(found, transform(loss)(embeddings), rtol=1e-3, atol=1e-3)


def test_a_model_lists_the_fusions_of_a_whole_chunk(monkeypatch):
    monkeypatch.setattr(feed_forward, "LEAST_ROWS", 1025)
    calls = model_problems.trace(build("llama"), [512, 2048]).calls
    assert [(p.m, p.epilogue.activation) for p in calls if p.parts] == [(2048, "swiglu")]
