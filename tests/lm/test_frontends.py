"""mlx-vlm's and mlx-audio's language models replay, and give what their own code does."""

import copy
import importlib
import subprocess
import sys
from dataclasses import replace

import mlx.core as mx
import pytest
from mlx_lm import utils

import autotune
from autotune.bench.loading import ModelSpec
from autotune.bench.plan import ModelPlan
from autotune.errors import Fallback
from autotune.lm import frontends, model_hook, rehearsal, verdicts
from autotune.lm.adapters import ROLES
from autotune.lm.problems import problems
from autotune.lm.reads import Reads
from autotune.results import Strategy
from autotune.workloads.vision import load
from tests.lm import vision
from tests.lm.architectures import CONFIGS, WINDOW
from tests.lm.twins import REPLAYED, Twins, close, merged, same_caches, tokens, trusting
from tests.metalsim import UNAVAILABLE, mac
from tests.models.commands import cli


@pytest.fixture(autouse=True)
def installed():
    for package in ("mlx_vlm", "mlx_audio"):
        pytest.importorskip(package, reason=f"it needs {package}, which the dev extra installs")


def loaded(folder, name, **how):
    from mlx_vlm.utils import load_model

    return load_model(vision.saved(folder, name, **how))


def reply(model, name, seed, **options):
    from mlx_vlm.generate import generate_step

    prompt, pixels, more = vision.with_image(name, seed)
    return list(generate_step(prompt, model, pixels, None, max_tokens=12, **more, **options))


def same_replies(model, name, tolerance=1e-4, **options):
    """Two requests, whose images shift the positions differently. Gives the replayed steps."""
    wanted = [step for seed in (0, 1) for step in reply(model, name, seed, **options)]
    autotune.fuse(model)
    before = autotune.stats()["replayed"]
    found = [step for seed in (0, 1) for step in reply(model, name, seed, **options)]
    for (ours, our_odds), (theirs, their_odds) in zip(found, wanted, strict=True):
        assert ours == theirs
        close(our_odds, their_odds, tolerance)
    return autotune.stats()["replayed"] - before


@pytest.mark.usefixtures("either_write")
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_vl", "gemma4", "gemma4_shared"])
def test_mlx_vlms_generator_replays_after_an_image(tmp_path, name):
    assert same_replies(loaded(tmp_path, name), name) >= 23


def test_mlx_vlms_generator_replays_over_a_quantized_cache(tmp_path):
    options = {"kv_bits": 8, "kv_group_size": 32, "quantized_kv_start": 0}
    assert same_replies(loaded(tmp_path, "qwen3_5"), "qwen3_5", **options) >= 23


def test_tune_lists_the_fusions_of_each_front_end(tmp_path, paged):
    folder = vision.saved(tmp_path, "qwen3_vl", mx.bfloat16, 4)
    listed = ModelPlan.of(ModelSpec(str(folder)), [1], context=600).trace.calls
    assert {problem.dims for problem in listed if problem.operation == "append"} == {32}


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
def test_mlx_vlms_rotation_poses_the_problem_that_mlx_lms_does(tmp_path, paged, dtype):
    folder, posed = vision.saved(tmp_path, "qwen3_5", dtype), []
    for model in (utils.load_model(folder)[0], load(folder)):
        model(tokens(3), cache=(cache := model.make_cache()))
        model(tokens(1), cache=cache)
        posed.append([p for p in problems(model, tokens(1), cache) if p.operation == "append"])
    assert posed[0] == posed[1] and posed[0][0].dims == 8


def test_tune_lists_a_step_whose_layers_each_prepare_a_weight(tmp_path, paged, monkeypatch):
    stated = vision.config("qwen3_5")
    stated["text_config"] |= {"num_hidden_layers": 3, "full_attention_interval": 3}
    monkeypatch.setattr(vision, "config", lambda name: stated)
    model = load(vision.saved(tmp_path, "qwen3_5", mx.bfloat16, 4))
    assert "append" in {problem.operation for problem in ModelPlan.of(model, [1]).trace.replayed}


def test_mlx_vlms_gated_delta_rule_poses_the_problem_that_mlx_lms_does(tmp_path):
    folder, posed = vision.saved(tmp_path, "qwen3_5"), []
    for model in (utils.load_model(folder)[0], load(folder)):
        model(tokens(3), cache=(cache := model.make_cache()))
        model(tokens(1), cache=cache)
        posed.append([p for p in problems(model, tokens(1), cache) if p.op == "gated_delta"])
    assert posed[0] == posed[1] != []


ON_A_MAC = """
import sys
from pathlib import Path
from tests.lm import test_frontends as t
print(t.same_replies(t.loaded(Path(sys.argv[1]), "qwen3_5"), "qwen3_5"))
"""


@pytest.mark.slow
@pytest.mark.metal
@pytest.mark.skipif(bool(UNAVAILABLE), reason=str(UNAVAILABLE))
def test_mlx_vlms_own_metal_kernels_replay(tmp_path):
    command, variables = [sys.executable, "-c", ON_A_MAC, tmp_path], mac.environment(tmp_path)
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert result.returncode == 0 and int(result.stdout) >= 23, result.stderr


class Logits:
    """Lets `Twins` compare what a language model of mlx-vlm's returns."""

    def __init__(self, model, cache):
        self.model, self.ours, self.theirs = autotune.fuse(model), cache, copy.deepcopy(cache)

    def step(self, count=1, batch=1, tolerance=1e-4):
        given = tokens(count, batch)
        found = self.model(given, cache=self.ours)
        outcome = model_hook.why_not_replayed(self.model)
        with model_hook.forced(self.model, Strategy.STOCK):
            close(found.logits, self.model(given, cache=self.theirs).logits, tolerance)
        same_caches(self.ours, self.theirs, tolerance)
        return outcome


def test_a_weight_that_the_model_remembers_by_its_id_is_guarded_by_identity(tmp_path):
    model = loaded(tmp_path, "qwen3_5", dtype=mx.bfloat16, bits=4).language_model
    model(tokens(5), cache=(cache := model.make_cache()))
    twins = Logits(model, cache)
    assert [twins.step(tolerance=0.02) for _ in range(4)][-1] is REPLAYED
    convolution = model.layers[0].linear_attn.conv1d
    old, convolution.weight = convolution.weight, -8 * convolution.weight
    outcomes = [twins.step(tolerance=0.02) for _ in range(3)]
    assert outcomes[0] is not REPLAYED and outcomes[-1] is REPLAYED
    assert convolution.weight is not old


def test_a_batch_of_mlx_vlms_replays_and_moves_its_offsets_in_place(tmp_path):
    model = loaded(tmp_path, "gemma4").language_model
    twins = Logits(model, merged(model, [3, 6], lambda model: model.make_cache()))
    assert [twins.step(batch=2) for _ in range(4)] == [REPLAYED] * 4
    held = twins.ours[1].offset
    assert twins.step(batch=2) is REPLAYED
    assert held.tolist() == [8, 11]


@pytest.mark.parametrize("name", ["gemma4", "gemma4_shared"])
def test_gemmas_steps_of_several_tokens_replay_as_its_window_wraps(tmp_path, either_write, name):
    model = loaded(tmp_path, name).language_model
    model(tokens(2), cache=(cache := model.make_cache()))
    twins = Logits(model, cache)
    outcomes = [twins.step(2) for _ in range(WINDOW)]
    assert outcomes.count(REPLAYED) >= WINDOW - 1 and outcomes[-1] is REPLAYED


def test_a_list_that_the_step_fills_is_filled(tmp_path):
    model = autotune.fuse(loaded(tmp_path, "gemma4").language_model)
    model(tokens(3), cache=(cache := model.make_cache()))
    for _ in range(2):
        model(tokens(1), cache=cache, hidden_sink=(sink := []))
        assert len(sink) == 1


def test_a_maker_of_masks_whose_offset_reaches_the_graph_is_not_replayed(tmp_path, monkeypatch):
    model = loaded(tmp_path, "gemma4").language_model
    own = type(model.model)._make_masks

    def windowed(self, h, cache, *more):
        window = 3 if cache[0].offset > 20 else 2
        return [cache[0].make_mask(h.shape[1], window_size=window), *own(self, h, cache, *more)[1:]]

    trusting(monkeypatch, windowed)
    monkeypatch.setattr(type(model.model), "_make_masks", windowed)
    monkeypatch.setattr(model.model, "window_size", 64)
    model.config.sliding_window = 64
    model(tokens(9), cache=(cache := model.make_cache()))
    assert Logits(model, cache).step(2) == rehearsal.COUNTS_KEYS


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4"])
def test_the_same_weights_have_one_fingerprint_through_any_front_end(tmp_path, name):
    ours = loaded(tmp_path, name, dtype=mx.bfloat16, bits=4).language_model
    theirs = utils.load_model(tmp_path)[0]
    assert len({*map(verdicts.fingerprint, (ours, ours.model, theirs))}) == 1


@pytest.mark.parametrize("name", ["llama", "qwen3", "qwen3_next"])
def test_mlx_audios_language_models_replay(name):
    from mlx_audio.lm.models.cache import make_prompt_cache

    package = importlib.import_module(f"mlx_audio.lm.models.{name}")
    model = package.Model(package.ModelArgs.from_dict(CONFIGS[name])).eval()
    Twins(model, make_prompt_cache(model)).replays(1, 1, 3, 1)


def test_a_step_from_embeddings_alone_replays():
    from mlx_audio.lm.models import cache, llama

    model = autotune.fuse(llama.Model(llama.ModelArgs.from_dict(CONFIGS["llama"])))
    model(tokens(3), cache=(ours := cache.make_prompt_cache(model)))
    theirs, given = copy.deepcopy(ours), mx.random.normal((1, 1, 64))
    found = model.model(None, ours, input_embeddings=given)
    assert (
        model_hook.why_not_replayed(model.model) is REPLAYED
        and model_hook._runner(model.model).fused
    )
    with model_hook.forced(model.model, Strategy.STOCK):
        close(found, model.model(None, theirs, input_embeddings=given))


@pytest.mark.parametrize("front", frontends.FRONT_ENDS, ids=lambda front: front.package)
def test_every_declared_cache_passes_its_proof_and_a_wrong_declaration_fails(front):
    module = importlib.import_module(f"{front.models}.cache")
    for name in front.caches:
        rehearsal.try_adapter(ROLES[getattr(module, name)], Reads())
    wrong = replace(front, offsets_in_place=not front.offsets_in_place)
    with pytest.raises(Fallback, match="BatchKVCache is not the one"):
        rehearsal.try_adapter(replace(ROLES[module.BatchKVCache], front=wrong), Reads())


PROGRAM = """
import sys
from pathlib import Path
from tests.lm import vision
from mlx_vlm.generate import generate_step
from mlx_vlm.utils import load_model
prompt, pixels, more = vision.with_image("gemma4", 0)
list(generate_step(prompt, load_model(Path(sys.argv[1])), pixels, None, max_tokens=5, **more))
"""


@pytest.mark.slow
def test_run_replays_a_program_of_mlx_vlms(tmp_path):
    folder = str(vision.saved(tmp_path / "model", "gemma4"))
    result = cli("run", "--fuse", "--", sys.executable, "-c", PROGRAM, folder)
    assert result.returncode == 0 and "6 of 7 model steps" in result.stderr, result.stderr
