"""After every replayed step, the caller's caches are what stock would have left."""

import copy
import random
from dataclasses import replace

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models.cache import (
    KVCache,
    QuantizedKVCache,
    RotatingKVCache,
    can_trim_prompt_cache,
    load_prompt_cache,
    save_prompt_cache,
    trim_prompt_cache,
)

from autotune.lm.adapters import ROLES
from autotune.lm.loans import DISAGREE
from autotune.ops.attention.problem import key_range
from tests.lm.architectures import build
from tests.lm.twins import REPLAYED, Twins, close, merged, tokens, traces, trusting

pytestmark = pytest.mark.usefixtures("either_write")

KINDS = {
    "plain": KVCache,
    "quantized": lambda: QuantizedKVCache(32, 8),
    "rotating": lambda: RotatingKVCache(12),
    "rotating with sinks": lambda: RotatingKVCache(12, keep=4),
    "rotating and long": lambda: RotatingKVCache(300),
}


def pair(kind):
    return [KINDS[kind](), KINDS[kind]()]


@pytest.mark.parametrize("kind", ["plain", "quantized", "rotating and long"])
def test_a_cache_grows(kind):
    twins = Twins(build("llama"), pair(kind), prompt=250, tolerance=1e-3)
    twins.replays(1, 4, 1, 1, 4, 16, 1)
    assert twins.ours[0].offset == 278


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(2))
def test_any_mix_of_steps_prompts_and_trims(kind, seed):
    chance = random.Random(seed)
    twins = Twins(build("llama"), pair(kind), prompt=2, tolerance=1e-3)
    for _ in range(30):
        count = chance.choice([1, 1, 1, 1, 2, 3, 3, 20 * seed or 1])
        twins.step(count) if count <= 16 else twins.both(_reading(twins, tokens(count)))
        if can_trim_prompt_cache(twins.ours) and chance.random() < 0.3:
            twins.both(lambda cache: trim_prompt_cache(cache, 1))
    refused = twins.outcomes.keys() - {REPLAYED}
    assert refused <= {"its rotating cache was about to be reordered"}
    assert twins.outcomes[REPLAYED] >= twins.outcomes.total() - 1


def _reading(twins, given):
    return lambda cache: twins.model(given, cache=cache)


@pytest.mark.parametrize("keep", [0, 2])
def test_a_window_smaller_than_its_ring(keep):
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}
    twins = Twins(build("llama", **layers), [RotatingKVCache(9, keep), KVCache()], prompt=2)
    twins.replays(*[1] * 18, 3, 1, 1)


def test_a_window_over_a_plain_cache():
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}
    Twins(build("llama", **layers), pair("plain"), prompt=2).replays(1, 1, 1, 3, 1)


@pytest.mark.parametrize("kind", ["plain", "rotating"])
@pytest.mark.parametrize("lengths", [(2, 5), (3, 20)])
def test_a_batch_is_extended_filtered_and_taken_apart(kind, lengths):
    model = build("llama")
    twins = Twins(model, merged(model, lengths, lambda _: pair(kind)), prompt=0)
    twins.replays(*[1] * 10, batch=2)
    joining = merged(model, [7], lambda _: pair(kind))
    twins.both(lambda cache: [*map(type(cache[0]).extend, cache, copy.deepcopy(joining))] and None)
    twins.replays(*[1] * 14, batch=3)
    twins.both(lambda cache: [layer.filter([0, 2]) for layer in cache] and None)
    twins.replays(1, 1, batch=2)
    twins.both(lambda cache: [layer.extract(1) for layer in cache])
    twins.replays(1, 1)


def test_a_batch_takes_several_tokens_and_a_trim():
    model = build("llama")
    twins = Twins(model, merged(model, [2, 5]), prompt=0)
    twins.replays(3, 3, batch=2)
    twins.both(lambda cache: trim_prompt_cache(cache, 2))
    twins.replays(3, 1, batch=2)


def test_a_batch_whose_layers_disagree_is_refused():
    model = build("llama")
    twins = Twins(model, merged(model, [2, 5]), prompt=0)
    twins.replays(1, 1, batch=2)
    twins.both(lambda cache: setattr(cache[1], "offset", cache[1].offset + mx.array([0, 3])))
    assert twins.step(batch=2) == DISAGREE


def test_layers_at_different_offsets_are_refused():
    twins = Twins(build("llama"))
    twins.both(lambda cache: cache[1].trim(2))
    assert twins.step() == DISAGREE


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3_next", "falcon_h1"])
def test_a_cache_is_saved_loaded_and_merged(name, tmp_path):
    twins = Twins(build(name))
    twins.replays(*[1] * 5)
    save_prompt_cache(path := str(tmp_path / "cache.safetensors"), twins.ours)
    twins.ours = load_prompt_cache(path)
    twins.replays(1, 1)
    twins.both(lambda cache: [layer.merge([layer, layer]) for layer in cache])
    twins.replays(1, 1, batch=2)


def test_a_cache_is_quantized_on_the_way():
    twins = Twins(build("llama"), tolerance=1e-3)
    twins.replays(1, 1)
    twins.both(lambda cache: [layer.to_quantized(32, 8) for layer in cache])
    twins.replays(1, 1, 2)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("hold", [lambda cache: cache.values, vars, copy.copy])
def test_what_the_program_holds_stays_what_stock_would_have_left(kind, hold):
    twins = Twins(build("llama"), pair(kind), prompt=2, tolerance=1e-3)
    twins.step()
    held = [hold(cache[0]) for cache in (twins.ours, twins.theirs)]
    twins.replays(1, 1)
    values = [vars(each) if hold is copy.copy else each for each in held]
    ours, theirs = (tree_flatten(v["values"] if isinstance(v, dict) else v)[-1][1] for v in values)
    close(ours[:, :, :5], theirs[:, :, :5], 1e-3)
    for array in (ours, theirs):
        array[:, :, :2] = 3
    twins.replays(1, 1)
    for count in (3, 1, 1, 1, 1, 1, 1):
        twins.step(count)


def test_a_held_state_changes_as_it_does_in_stock():
    model = build("qwen3_next")
    twins = Twins(model, merged(model, [2, 5]), prompt=0)
    twins.both(lambda cache: setattr(cache[0], "left_padding", mx.array([1, 0])))
    held = [[c[0].left_padding, c[0].cache, c[0][0]] for c in (twins.ours, twins.theirs)]
    twins.replays(1, 1, batch=2)
    for (_, ours), (_, theirs) in zip(*map(tree_flatten, held), strict=True):
        close(ours, theirs)


@pytest.mark.parametrize("name", ["llama", "deepseek_v3", "gemma3", "quantized"])
@pytest.mark.parametrize("junk", [float("nan"), float("inf"), 6e4])
def test_spare_and_trimmed_slots_do_not_matter(name, junk):
    cache = pair(name) if name in KINDS else None
    twins = Twins(build("llama" if cache else name), cache, prompt=2, tolerance=1e-3)
    twins.replays(1)
    for layer in twins.ours:
        for _, buffer in tree_flatten([layer.keys, layer.values]):
            if buffer.dtype != mx.uint32:
                buffer[:, :, 3:] = junk
        del buffer
    twins.replays(1)
    if name != "deepseek_v3":
        bad = mx.full((1, 3, 64), junk) * mx.arange(64)
        twins.model(tokens(3), cache=twins.ours, input_embeddings=bad)
        assert trim_prompt_cache(twins.ours, 3) == 3
    twins.replays(1, 1)


def test_one_layers_offsets_are_changed_in_place():
    model = build("llama")
    twins = Twins(model, merged(model, [2, 5]), prompt=0)
    twins.replays(1, 1, batch=2)
    twins.both(lambda cache: cache[1].offset.__iadd__(3) is None)
    assert twins.step(batch=2) == DISAGREE


def test_a_release_whose_cache_moves_otherwise_is_not_replayed(monkeypatch):
    known = ROLES[KVCache]

    def move(*given):
        return known.move(*given)._replace(row=0)

    trusting(monkeypatch, move)
    monkeypatch.setitem(ROLES, KVCache, replace(known, move=move))
    assert "KVCache is not the one that replay knows" in Twins(build("llama")).step()


@pytest.mark.parametrize("either_write", ["in place"], indirect=True)
def test_steps_write_in_place_and_the_check_holds_no_second_cache():
    twins = Twins(build("llama", num_hidden_layers=16), prompt=1)
    cache, twins.theirs = twins.ours, None
    for layer in cache:
        mx.eval(layer.update_and_fetch(*[mx.ones((1, 1, 8000, 32))] * 2), layer.state)
        layer.keys, layer.values = (mx.contiguous(b[:, :, :8192]) for b in layer.state[:2])
    size = sum(layer.nbytes for layer in cache)
    mx.eval([layer.state for layer in cache])
    extra = []
    for _ in range(3):
        mx.synchronize()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        mx.eval(twins.model(tokens(1), cache=cache))
        extra.append((mx.get_peak_memory() - before) / size)
    assert len(traces(twins.model)) == 1
    # One buffer is a 32nd of the cache.
    assert extra[0] < 6 / 32
    assert max(extra[1:]) < 1 / 32


@pytest.mark.parametrize("growth", [256, 1280, 2048])
def test_buffers_grow_by_a_growth_at_most_and_stay_in_their_winners_range(growth):
    cache, capacity = KVCache(), 256
    for offset in range(0, 5000, 7):
        cache.offset = offset
        capacity = ROLES[KVCache].move(cache, capacity, 1, growth).capacity
        assert 0 < capacity - offset <= growth
        assert key_range(capacity) == key_range(offset + 1)
