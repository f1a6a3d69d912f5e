"""Popular architectures replay with stock's logits and caches, or say why not."""

import mlx.core as mx
import pytest
from mlx_lm.models.cache import can_trim_prompt_cache, make_prompt_cache, trim_prompt_cache

import autotune
from autotune.compiler import executor
from autotune.compiler.capture import NEEDS_VALUES, capture
from autotune.compiler.passes.simplify import simplify
from autotune.lm import model_hook
from autotune.lm.rehearsal import COUNTS_KEYS
from tests.lm import every_architecture
from tests.lm.architectures import CONFIGS, WINDOW, build
from tests.lm.twins import REPLAYED, Twins, merged, tokens

REFUSED = {"llama4": "replay does not know its kind of cache, ChunkedKVCache"}
REPLAYING = sorted(CONFIGS.keys() - REFUSED.keys())


@pytest.mark.parametrize("name", REPLAYING)
def test_it_replays_through_a_trim_and_a_wrap(name):
    twins = Twins(build(name), prompt=3)
    twins.replays(1, 3)
    if can_trim_prompt_cache(twins.ours):
        twins.both(lambda cache: trim_prompt_cache(cache, 2))
    twins.replays(*[1] * WINDOW, 3, 1)


@pytest.mark.parametrize("name", REPLAYING)
def test_it_replays_a_batch_that_changes(name):
    model = build(name)
    twins = Twins(model, merged(model, [2, 6, 4]), prompt=0)
    twins.replays(1, 1, 1, 1, batch=3)
    twins.both(lambda cache: [layer.filter([0, 2]) for layer in cache] and None)
    twins.replays(1, 1, batch=2)


@pytest.mark.parametrize("name", REFUSED)
def test_the_others_say_why_not(name):
    twins = Twins(build(name))
    assert [twins.step(), twins.step()] == [REFUSED[name]] * 2


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3_moe"])
def test_four_bit_weights_in_bfloat16_replay(name):
    twins = Twins(build(name, mx.bfloat16, bits=4), tolerance=0.03)
    twins.replays(*[1] * 5)


@pytest.mark.slow
def test_a_step_replays_with_its_elementwise_operations_joined(joining):
    twins = Twins(build("llama"))
    assert [twins.step(), twins.step()] == [REPLAYED] * 2


# Two need Metal, and the last a checkpoint's own manifest.
UNBUILT = ("bitnet", "muse_spark", "prism_hadamard_qwen35")
NEVER = {
    **dict.fromkeys(("afm7", "phi3small"), COUNTS_KEYS),
    **dict.fromkeys(("dbrx", "gpt_bigcode"), NEEDS_VALUES),
    **REFUSED,
    "deepseek_v41": "replay does not know its kind of cache, LayerCache",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [n for n in every_architecture.names() if n not in UNBUILT])
def test_every_architecture_is_lowered_exactly_and_replays_or_says_why_not(name):
    model, given = every_architecture.build(name), tokens(3)
    if name not in ("dbrx", "deepseek_v41"):
        graph = simplify(capture(lambda x: [model(x)], [given]))
        [found], wanted = executor.build(graph, [given]), model(given)
        assert mx.allclose(found, wanted, rtol=1e-4, atol=1e-4)
    if name in NEVER:
        cache = make_prompt_cache(autotune.fuse(model))
        for count in (3, 1):
            model(tokens(count), cache=cache)
        assert model_hook.why_not_replayed(model) == NEVER[name]
    else:
        Twins(model, prompt=3, tolerance=1e-3).replays(1, 1, 3)
