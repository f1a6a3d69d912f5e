"""A capture sees whole buffers, and no model's result may depend on their spare slots."""

import mlx.core as mx
import pytest
from mlx_lm.models.cache import QuantizedKVCache, make_prompt_cache

import autotune
from autotune.lm import model_hook, rehearsal, standins
from tests.lm.architectures import CONFIGS, build
from tests.lm.twins import REPLAYED, Twins, tokens, trusting

# Its last layer takes a token's position from the length of another layer's keys.
AFM7 = {"model_type": "afm7", "hidden_dim": 64, "num_layers": 2, "num_kv_reuse_layers": 1}
AFM7 |= {"num_heads": 2, "num_kv_heads": 1}
# It works out which blocks a token attends to from the length of a view of its keys.
PHI3_SMALL = {"model_type": "phi3small", "dense_attention_every_n_layers": 2, "gegelu_limit": 20}
PHI3_SMALL |= {"ff_intermediate_size": 64, "layer_norm_epsilon": 1e-5, "vocab_size": 100352}
# It places its queries by the count of keys once there are more blocks than it keeps.
MINIMAX = {"model_type": "minimax_m3_vl", "index_n_heads": 1, "index_head_dim": 32}
MINIMAX |= {"index_block_size": 64, "index_topk_blocks": 4, "sparse_attention_freq": [1, 1]}
MINIMAX |= {"num_local_experts": 4, "dense_intermediate_size": 64, "shared_intermediate_size": 64}


@pytest.fixture
def proofs(monkeypatch):
    made, own = [], rehearsal.rehearse
    monkeypatch.setattr(rehearsal, "rehearse", lambda *a: made.append(1) or own(*a))
    return made


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
@pytest.mark.parametrize("prompt", [3, 255])
def test_a_position_from_the_count_of_keys_is_not_replayed(either_write, prompt, dtype):
    # After 255 tokens the first step fills the buffers, so that its replay would be exact.
    twins = Twins(build("llama", dtype, **AFM7), prompt=prompt)
    assert [twins.step() for _ in range(3)] == [rehearsal.COUNTS_KEYS] * 3


def test_a_model_replays_until_its_code_starts_to_count():
    twins = Twins(build("llama", **MINIMAX, text_config=CONFIGS["llama"] | MINIMAX), prompt=254)
    assert [twins.step() for _ in range(3)] == [REPLAYED, REPLAYED, rehearsal.COUNTS_KEYS]


def test_a_count_from_a_view_of_the_keys_is_not_replayed():
    model = autotune.fuse(build("llama", **PHI3_SMALL))
    cache = make_prompt_cache(model)
    for count in (3, 1):
        model(tokens(count), cache=cache)
    assert model_hook.why_not_replayed(model) == rehearsal.COUNTS_KEYS


@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "gemma3", "gemma4_shared", "gpt_oss"])
def test_a_model_that_only_attends_pays_for_no_proof(either_write, proofs, name):
    Twins(build(name), prompt=254).replays(1, 1, 1)
    assert not proofs


def test_a_quantized_cache_needs_no_proof_either(proofs):
    cache = [QuantizedKVCache(32, 8) for _ in range(2)]
    Twins(build("llama"), cache, prompt=255, tolerance=0.01).replays(1, 1, 1)
    assert not proofs


def test_a_model_that_masks_its_own_scores_replays_at_each_capacity(proofs):
    twins = Twins(build("deepseek_v3"), prompt=255)
    twins.replays(1, 1, 1)
    assert len(proofs) == 2


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16])
@pytest.mark.parametrize("prompt", [3, 254, 255])
@pytest.mark.parametrize("mask", [None, "causal", "ones", "one too many"])
def test_a_skipped_mask_is_caught_however_few_slots_are_spare(monkeypatch, dtype, prompt, mask):
    own = standins.StandIn.make_mask

    def faulty(cache, *arguments, **keywords):
        right = own(cache, *arguments, **keywords)
        wider = right | mx.concatenate([right[:, :1], right[:, :-1]], 1)
        return {"ones": right | True, "one too many": wider}.get(mask, mask)

    monkeypatch.setattr(standins.StandIn, "make_mask", faulty)
    trusting(monkeypatch, faulty)
    found = Twins(build("llama", dtype), prompt=prompt).step()
    assert found in (rehearsal.READS_SPARE, rehearsal.COUNTS_KEYS)[: 1 + (mask == "one too many")]


def test_an_offset_that_is_used_as_a_number_is_compared_with_one(monkeypatch):
    gpt2 = {"model_type": "gpt2", "n_ctx": 64, "n_embd": 64, "n_head": 2, "n_layer": 2}
    gpt2 |= {"n_positions": 64, "layer_norm_epsilon": 1e-5, "num_key_value_heads": 2}
    Twins(build("llama", **gpt2)).replays(1, 1)
    # The third call gives the number, which then differs from the array.
    own, errors = rehearsal.Caches.offset, iter([0, 0, 1])
    monkeypatch.setattr(rehearsal.Caches, "offset", lambda *given: own(*given) + next(errors, 0))
    assert Twins(build("llama", **gpt2)).step() == rehearsal.NEEDS_NUMBER


def test_tracing_leaves_mlxs_shape_as_it_was():
    own = vars(mx.array)["shape"]
    Twins(build("deepseek_v3")).replays(1)
    assert vars(mx.array)["shape"] is own
