"""`tune --model` and `bench --model` take mlx-vlm's models, and list their vision towers."""

import json

import mlx.core as mx
import pytest

from autotune.bench.loading import ModelSpec
from autotune.bench.plan import ModelPlan
from autotune.errors import AutotuneError
from autotune.ops.matmul.problem import Matmul
from autotune.workloads import model_problems, vision
from tests.lm.vision import config, saved
from tests.models.commands import cli

pytest.importorskip("mlx_vlm", reason="it needs mlx-vlm, which the dev extra installs")


def planned(folder, ms):
    return ModelPlan.of(ModelSpec(str(folder)), ms, context=600)


def towers(plan):
    """The sizes at which the tower's widest layer is listed, and whether that is quantized."""
    products = (p for p in plan.trace.calls if isinstance(p, Matmul) and (p.n, p.k) == (96, 32))
    return {(p.m, bool(p.quantization)) for p in products}


def test_a_model_of_both_libraries_lists_its_tower(tmp_path, monkeypatch):
    plan = planned(folder := saved(tmp_path, "qwen3_5", mx.bfloat16, 4), [1, 256])
    assert towers(plan) == {(256, False)}
    assert any("tower's attention" in note for note in plan.notes)
    monkeypatch.setattr(vision, "is_installed", lambda: False)
    blind = planned(folder, [1, 256])
    assert not towers(blind)
    assert f"the vision tower is left out: {vision.NOT_INSTALLED}" in blind.notes


def test_the_tiny_products_of_a_scan_over_a_prompt_are_not_listed(tmp_path):
    plan = planned(saved(tmp_path, "qwen3_5", mx.bfloat16, 4), [1, 256])
    assert not [p for p in plan.trace.calls if isinstance(p, Matmul) and p.batch > 1]


def test_a_model_of_mlx_vlms_alone_is_the_same_from_its_weights_and_its_config(tmp_path):
    real = planned(folder := saved(tmp_path, "llava_next", mx.bfloat16, 4), [1, 64])
    (folder / "model.safetensors").unlink()
    guessed = planned(folder, [1, 64])
    assert towers(real) == {(64, False)} and real.trace.replayed and real.jobs
    assert (real.trace.calls, real.fingerprint) == (guessed.trace.calls, guessed.fingerprint)
    assert real.label.endswith("(llava_next, 4-bit)")
    assert any("no size over 32" in note for note in planned(folder, [1]).notes)


def test_a_model_that_evaluates_as_it_goes_is_listed_without_running(tmp_path):
    model = vision.load(saved(tmp_path, "qwen3_5"))
    mx.clear_cache()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    model_problems.trace(model, [1024])
    # Its hidden states alone would take this much.
    assert mx.get_peak_memory() - before < 1024 * 64 * 4


def test_without_mlx_vlm_such_a_model_is_refused_by_name(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(config("llava_next")))
    monkeypatch.setattr(vision, "is_installed", lambda: False)
    with pytest.raises(AutotuneError, match=f"llava_next not supported.*{vision.NOT_INSTALLED}"):
        planned(tmp_path, [1])


@pytest.mark.slow
def test_bench_takes_a_model_of_mlx_vlms_alone(tmp_path):
    folder = str(saved(tmp_path / "model", "llava_next"))
    result = cli("bench", "--model", folder, "--jobs", "decode,verify,batch", "--fuse", "--json")
    assert result.returncode == 0, result.stderr
    replays = [row for row in json.loads(result.stdout)["results"] if row["way"] == "fused"]
    assert [(row["replayed"], row["logit_error"] < 1e-2) for row in replays] == [(True, True)] * 3
