"""The plan of `tune --model`: which steps are raced, and what they spare the search."""

from dataclasses import replace

import pytest

from autotune import backends
from autotune.bench import loading, race
from autotune.bench.loading import ModelSpec
from autotune.errors import AutotuneError
from autotune.lm.verdicts import fingerprint
from autotune.ops.append.problem import Append
from autotune.ops.attention.problem import Attention
from autotune.ops.formats import Quantization
from autotune.ops.matmul.problem import Epilogue, Matmul
from autotune.results import STOCK, Strategy
from autotune.workloads import caches
from tests.command import here
from tests.models.forcing import TINY_EXPERTS, adapter, folder, tiny
from tests.models.races import HEAD, REPLAY_WINS, planned, won

pytest.importorskip("mlx_lm")

SLIDING = {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 128}


def with_memory(monkeypatch, count):
    backend = backends.current()
    small = replace(backend, limits=replace(backend.limits, memory_bytes=count))
    monkeypatch.setattr(backends, "current", lambda: small)


def test_each_kind_of_step_is_raced_over_a_short_cache_and_a_long_one(tmp_path):
    def titles(*arguments, **changes):
        return [str(job) for job in planned(tmp_path, *arguments, **changes).jobs]

    assert titles([1, 512], 2560) == ["decode", "decode after 2,048"]
    assert titles([512]) == []
    several = [
        "verify 5 tokens",
        "batch of 5",
        "verify 5 tokens after 1,024",
        "batch of 5 after 1,024",
    ]
    assert titles([2, 5], 1536) == several
    # mlx-lm cannot speculate past a sliding window.
    assert titles([5], 1536, **SLIDING) == [*several[:2], several[3]]
    assert titles([1], 300) == ["decode"]


def test_a_context_is_tuned_and_raced_as_far_as_the_model_allows(tmp_path, monkeypatch):
    with_memory(monkeypatch, 2**33)
    plan = planned(tmp_path, [1], 262144, max_position_embeddings=2**20)
    assert plan.jobs[-1].context == 262144 - 512 and not plan.notes
    tops = {p.size_range[1] for p in plan.trace.calls if isinstance(p, Attention)}
    assert tops == {1024, 4096, 16384, 65536, 262144}
    plan = planned(tmp_path, [1], 262144)
    assert plan.jobs[-1].context == 4096 - 512 and "over 4,096 tokens are left out" in plan.notes[0]


@pytest.mark.parametrize(("spare", "contexts"), [(6e6, [64, 1024]), (1e6, [64])])
def test_a_long_race_is_cut_to_the_memory_with_a_note(tmp_path, monkeypatch, spare, contexts):
    # A token takes 1,024 bytes, and the race holds four caches.
    with_memory(monkeypatch, planned(tmp_path, [1]).weight_bytes + int(spare))
    plan = planned(tmp_path, [1], 2560)
    assert [job.context for job in plan.jobs] == contexts
    assert "decode after 2,048 is" in plan.notes[0] and "memory" in plan.notes[0]


def test_a_sliding_window_takes_no_more_memory_in_a_long_race(tmp_path):
    cache = loading.filled_cache(loading.on_device(tiny(tmp_path, **SLIDING)))
    assert caches.bytes_at(cache, 8192) <= 512 * (8192 + 256 + 128)


def test_a_quantized_cache_is_tuned_and_raced_beside_the_plain_one(tmp_path):
    plan = planned(tmp_path, [1, 4], 1536, 8, head_dim=64, **SLIDING)
    for problems in (plan.trace.calls, plan.trace.replayed):
        formats = {p.quantization for p in problems if isinstance(p, Attention)}
        assert {packing and packing.bits for packing in formats} == {None, 8}
    assert {(job.name, job.kv_bits) for job in plan.jobs} == {
        *((name, bits) for name in ("decode", "verify") for bits in (None, 8)),
        ("batch", None),
    }
    assert "--kv-bits leaves out 1 " in plan.notes[0]


def test_a_cache_that_mlx_lm_cannot_quantize_is_left_out_with_a_note(tmp_path):
    # Its heads are smaller than a group.
    plan = planned(tmp_path, [1], kv_bits=4)
    assert not any(job.kv_bits for job in plan.jobs) and "--kv-bits is left out" in plan.notes[0]
    assert (
        "over a quantized cache"
        in here("bench", "--model", plan.name, "--kv-bits=4", status=2).stderr
    )


def test_a_replayed_model_does_without_the_parts_of_its_fused_winners(tmp_path):
    plan = planned(tmp_path, context=1536)
    down = Matmul(4, 128, 192, quantization=Quantization())
    fused, plain = replace(down, epilogue=Epilogue(residual=True)), Attention(4, 2, 32, 900)
    # Only a large batch runs this one, and it needs its parts whatever the verdicts.
    batched = replace(down.at(32), epilogue=Epilogue(bias=True))
    plan = replace(plan, trace=plan.trace._replace(replayed={fused, HEAD, batched}))
    replays = [race.decide(plan.fingerprint, "", job, REPLAY_WINS) for job in plan.jobs]
    mixed = [*replays[:-1], replace(replays[-1], way=Strategy.TUNED)]
    lost = replace(won(fused.at(7)), config=STOCK)
    needless = plan.needless(replays, [won(fused), lost])
    assert needless(down.at(6)) and needless(plain) and needless(replace(plain, batch=32))
    assert not any(map(needless, [down.at(7), down.at(1), down.at(32), fused.at(6), HEAD.at(6)]))
    assert not plan.needless(replays, [lost])(down.at(6))
    assert not plan.needless(mixed, [won(fused)])(down.at(6))
    assert not plan.needless(replays[:1], [])(plain)


def test_a_model_that_appends_does_without_attention_by_itself(tmp_path):
    plan, append = planned(tmp_path, context=1536), Append(4, 2, 32, 900)
    plan = replace(plan, trace=plan.trace._replace(replayed={append, append.attention}))
    replays = [race.decide(plan.fingerprint, "", job, REPLAY_WINS) for job in plan.jobs]
    lost = replace(won(append.at(4000)), config=STOCK)
    tests = (plan.needless(replays, each) for each in ([won(append)], [], [won(append), lost]))
    assert [(t(append.attention), t(append)) for t in tests] == [(1, 0), (0, 0), (0, 0)]


def test_a_model_that_does_not_fit_keeps_a_layer_of_each_kind(tmp_path):
    name = folder(tmp_path, TINY_EXPERTS, num_hidden_layers=6, mlp_only_layers=[0, 1])
    model, _ = ModelSpec(name, "float16").build()

    def within(layers):
        spare = sum(map(loading.weight_bytes, model.layers[layers:]))
        return loading.shortened(model, ModelSpec(name), loading.weight_bytes(model) - spare)

    assert len(within(3).layers) == 3 and fingerprint(within(3)) == fingerprint(model)
    with pytest.raises(AutotuneError, match="one layer of each kind"):
        within(2)


def test_an_adapter_is_part_of_the_model_even_when_that_is_shortened(tmp_path):
    name = folder(tmp_path, num_hidden_layers=6)
    spec = ModelSpec(name, adapter=adapter(tmp_path, name, layers=3))
    model, _ = spec.build()
    assert sum("lora_a" in layer.self_attn.q_proj for layer in model.layers) == 3
    assert fingerprint(model) == fingerprint(ModelSpec(name).build()[0])
    assert len(loading.shortened(model, spec, loading.weight_bytes(model) / 2).layers) == 3
    listed = here("tune", "--model", name, "--adapter-path", spec.adapter, "--m=1", "--dry-run")
    assert "1x8x128" in listed.stdout
    wrong = here("bench", "--model", name, "--adapter-path", tmp_path, status=2)
    assert "cannot load the adapter" in wrong.stderr and "adapter_config.json" in wrong.stderr
