"""mlx-lm's own generators give the same tokens, and their steps are replayed."""

import mlx.core as mx
import pytest
from mlx_lm.generate import BatchGenerator, generate_step, speculative_generate_step
from mlx_lm.models.cache import make_prompt_cache

import autotune
from autotune.lm import caches
from tests.lm.architectures import build
from tests.lm.twins import traces

pytestmark = pytest.mark.usefixtures("either_write")

PROMPT = mx.array([5, 9, 2, 77, 31, 8] * 4)


def compared(generate, *models):
    """How many steps were replayed, after checking the tokens against stock's."""
    wanted, before = generate(), autotune.stats()["replayed"]
    for model in models:
        autotune.fuse(model)
    assert generate() == wanted
    return autotune.stats()["replayed"] - before


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {}),
        ("qwen3", {"max_kv_size": 28}),
        ("llama", {"kv_bits": 8, "kv_group_size": 32, "quantized_kv_start": 30}),
        ("gpt_oss", {}),
        ("qwen3_5", {}),
    ],
)
def test_generate(name, settings):
    model = build(name)

    def generate():
        return [token for token, _ in generate_step(PROMPT, model, max_tokens=12, **settings)]

    assert compared(generate, model) == 13


def test_a_chat_keeps_its_cache_between_turns():
    model = build("gemma3")

    def chat():
        how = {"max_tokens": 4, "prompt_cache": make_prompt_cache(model)}
        return [t for n in (24, 4, 20) for t, _ in generate_step(PROMPT[:n], model, **how)]

    assert compared(chat, model) >= 15


def test_speculative_decoding():
    model, draft = build("llama"), build("llama", num_hidden_layers=1)

    def generate():
        steps = speculative_generate_step(PROMPT, model, draft, num_draft_tokens=3, max_tokens=12)
        return [(token, drafted) for token, _, drafted in steps]

    assert compared(generate, model, draft) >= 12
    assert traces(model) and traces(draft)


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3_next"])
def test_a_batch_whose_sequences_come_and_go(name):
    model = build(name)

    def generate():
        batch, seen = BatchGenerator(model, completion_batch_size=3, prefill_batch_size=2), []
        batch.insert([PROMPT.tolist()[:n] for n in (3, 24, 9, 14, 2)], [4, 12, 7, 9, 5])
        while responses := batch.next_generated():
            seen += [(response.uid, response.token) for response in responses]
        batch.close()
        assert len(seen) == 37
        return seen

    assert compared(generate, model) >= 12


def test_a_long_reply_needs_few_traces(monkeypatch):
    monkeypatch.setattr(caches, "on_gpu", lambda: True)
    # Its weights are large enough beside its cache for the cache to grow in long strides.
    model = autotune.fuse(build("llama", vocab_size=36000, num_hidden_layers=1))
    cache = make_prompt_cache(model)
    for _ in range(8):
        model(mx.zeros((1, 249), mx.int32), cache=cache)
        model(mx.zeros((1, 1), mx.int32), cache=cache)
    assert cache[0].offset == 2000
    # One for each range of keys that has a winner of its own.
    assert len(traces(model)) == 2
    spare = cache[0].nbytes * (1 - 2048 / cache[0].keys.shape[2])
    assert spare < 0.05 * model.lm_head.weight.nbytes * 2
