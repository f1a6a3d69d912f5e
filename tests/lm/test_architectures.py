"""Popular architectures replay with stock's logits and caches, or say why not."""

import importlib
import pkgutil

import mlx.core as mx
import mlx_lm.models
import pytest
from mlx_lm.models.cache import can_trim_prompt_cache, trim_prompt_cache

from autotune.lm import provenance
from tests.lm.architectures import CONFIGS, WINDOW, build
from tests.lm.twins import REPLAYED, Twins, merged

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


@pytest.mark.slow
def test_none_of_mlx_lms_own_code_is_taken_for_a_hook():
    found, looked_at = [], 0
    for entry in pkgutil.iter_modules(mlx_lm.models.__path__, "mlx_lm.models."):
        try:
            module = importlib.import_module(entry.name)
        except (ImportError, SystemExit):
            continue
        kinds = [v for v in vars(module).values() if isinstance(v, type) and issubclass(v, dict)]
        for home, space in provenance.namespaces(kinds).items():
            found += [f"{home}.{name}" for name, v in space.items() if provenance.is_foreign(v)]
        looked_at += 1
    assert looked_at > 100
    assert not found
