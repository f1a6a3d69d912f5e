"""mlx-lm's server gives stock's answers from replayed steps, with its threads and kept caches."""

import json
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from http.server import ThreadingHTTPServer
from threading import Thread

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from mlx_lm import load, server
from mlx_lm.models.cache import LRUPromptCache
from tokenizers import Tokenizer, models, pre_tokenizers

import autotune
from tests.lm.architectures import CONFIGS, build

pytestmark = pytest.mark.usefixtures("either_write")

WORDS = [f"w{token}" for token in range(96)]
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def saved(folder, name, **changes):
    folder.mkdir()
    weights = dict(tree_flatten(build(name, **changes).parameters()))
    mx.save_safetensors(folder / "model.safetensors", weights)
    (folder / "config.json").write_text(json.dumps(CONFIGS[name] | changes))
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, WORDS[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return str(folder)


@contextmanager
def serving(monkeypatch, options):
    """A function that asks for a completion."""
    providers = []
    monkeypatch.setattr(sys, "argv", ["mlx_lm.server", *options])
    monkeypatch.setattr(server, "run", lambda host, port, provider: providers.append(provider))
    server.main()
    generator = server.ResponseGenerator(*providers, LRUPromptCache(16))
    handler = partial(server.APIHandler, generator, system_fingerprint="test")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as http:
        Thread(target=http.serve_forever, args=[0.01]).start()
        try:
            yield partial(complete, http.server_port)
        finally:
            http.shutdown()
            generator.stop_and_join()


def complete(port, prompt, count, **settings):
    """The tokens, their log probabilities, and how much of the prompt had been kept."""
    body = {"prompt": " ".join(WORDS[token] for token in prompt), "max_tokens": count}
    body = json.dumps(body | {"logprobs": True, **settings}).encode()
    with DIRECT.open(f"http://127.0.0.1:{port}/v1/completions", body, 120) as reply:
        found = json.load(reply)
    content = found["choices"][0]["logprobs"]["content"]
    kept = found["usage"]["prompt_tokens_details"]["cached_tokens"]
    return [each["id"] for each in content], [each["logprob"] for each in content], kept


def conversation(ask, first, **settings):
    """A turn, one that follows it, and one that goes back into the second's reply."""
    prompt = [first, *range(10, 10 + first)]
    turns = [ask(prompt, 18, **settings)]
    prompt += [*turns[0][0], 7]
    turns.append(ask(prompt, 6, **settings))
    return [*turns, ask([*prompt, *turns[1][0][:2], 9], 4, **settings)]


def load_fused(*arguments, **keywords):
    model, *rest = load(*arguments, **keywords)
    return autotune.fuse(model), *rest


def compare(monkeypatch, options, talk):
    with serving(monkeypatch, options) as ask:
        wanted = talk(ask)
    monkeypatch.setattr(server, "load", load_fused)
    before = autotune.stats()["replayed"]
    with serving(monkeypatch, options) as ask:
        found = talk(ask)
    for ours, theirs in zip(found, wanted, strict=True):
        assert ours[0] == theirs[0] and ours[2] == theirs[2]
        assert ours[1] == pytest.approx(theirs[1], abs=0.01)
    assert any(kept for _, _, kept in found)
    assert autotune.stats()["replayed"] - before >= 18


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "qwen3_next"])
def test_conversations_share_a_batch(monkeypatch, tmp_path, name):
    def talk(ask):
        with ThreadPoolExecutor(3) as pool:
            talks = pool.map(partial(conversation, ask), (2, 11, 20))
            return [turn for turns in talks for turn in turns]

    compare(monkeypatch, ["--model", saved(tmp_path / "model", name)], talk)


@pytest.mark.parametrize("how", ["seed", "draft", "quantized cache"])
def test_a_conversation_is_served_alone(monkeypatch, tmp_path, how):
    options = ["--model", saved(tmp_path / "model", "llama")]
    if how == "draft":
        options += ["--draft-model", saved(tmp_path / "draft", "llama", num_hidden_layers=1)]
    elif how == "quantized cache":
        options += ["--kv-bits=8", "--kv-group-size=32", "--quantized-kv-start=12"]
    compare(monkeypatch, options, partial(conversation, first=5, seed=1))
