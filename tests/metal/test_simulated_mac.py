"""Whole programs and commands on a simulated Mac, which take the paths that only a Mac takes."""

import json
import subprocess
import sys

import pytest

from autotune.results import Strategy
from autotune.store import snapshot
from tests.metalsim import UNAVAILABLE, mac

pytest.importorskip("mlx_lm")
pytestmark = [pytest.mark.metal, pytest.mark.skipif(bool(UNAVAILABLE), reason=str(UNAVAILABLE))]

COMMAND = (sys.executable, "-m", "autotune")
# Prints a model's logits for a few steps, and how they were computed.
DECODE = """
import json, sys
import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache
from tests.lm.architectures import build
import autotune.dispatch.probes

name, dtype, changes = json.loads(sys.argv[1])
model = build(name, getattr(mx, dtype), **changes)
cache, logits, kernels = make_prompt_cache(model), [], 0
for tokens in ([5, 31, 77], [12], [50], [3]):
    step = model(mx.array([tokens]), cache=cache)
    kernels += autotune.dispatch.probes.graph_text(step).count("CustomKernel")
    logits += step[0, -1].tolist()
print(json.dumps({"logits": logits, "kernels": kernels, **autotune.stats()}))
"""
MATRIX_UNITS = """
from autotune import backends
from autotune.families.metal import nax

backend = backends.current()
print(backend.name, backend.limits.memory_bytes >> 30, nax.why_unsupported(backend, "float16"))
"""


def output(*command, env=None):
    result = subprocess.run([*map(str, command)], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Warning" not in result.stderr
    return result.stdout


def decode(*model, env=None, under=()):
    return json.loads(output(*under, sys.executable, "-c", DECODE, json.dumps(model), env=env))


def assert_same_logits(found, wanted, share):
    largest = max(map(abs, wanted["logits"]))
    assert found["logits"] == pytest.approx(wanted["logits"], abs=share * largest)


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        ((8, "applegpu_g13g"), "metal 5 it needs the matrix units of an M5 or later"),
        ((24, "applegpu_g17s"), "metal 16 None"),
    ],
)
def test_a_process_detects_the_mac_and_probes_its_matrix_units(machine, expected, tmp_path):
    found = output(sys.executable, "-c", MATRIX_UNITS, env=mac.environment(tmp_path, *machine))
    assert found.strip() == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_next", "falcon_h1"], ids=["gated delta", "ssm"])
def test_mlx_lm_runs_its_own_metal_kernels(name, tmp_path):
    found = decode(name, "float32", {}, env=mac.environment(tmp_path))
    wanted = decode(name, "float32", {})
    assert found["kernels"] and not wanted["kernels"]
    assert_same_logits(found, wanted, 1e-4)


@pytest.mark.slow
def test_a_dense_model_is_tuned_replayed_and_raced(tmp_path, db):
    from tests.lm.architectures import CONFIGS

    env, changes = mac.environment(tmp_path), {"num_hidden_layers": 1}
    config = CONFIGS["llama"] | changes | {"torch_dtype": "float16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tune, model = (*COMMAND, "tune", "--trials=1", "--json"), ("--model", tmp_path, "--m=1")
    # Tuned as a workload, the model has no verdict yet: a simulated kernel loses every race.
    (workload := tmp_path / "workload.json").write_text(output(*tune, *model, "--dry-run", env=env))
    entries = json.loads(output(*tune, "--workload", workload, env=env))
    assert {entry["kernel"] for entry in entries} >= {"metal_append", "metal_gemv"}

    wanted, run = decode("llama", "float16", changes, env=env), (*COMMAND, "run", "--fuse", "--")
    for _ in ("the process that proves the winners", "a later one"):
        found = decode("llama", "float16", changes, env=env, under=run)
        assert found["replayed"] == 3 and found["tuned"]
        assert_same_logits(found, wanted, 0.01)
    assert any((tmp_path / "cache" / "proved").iterdir())

    output(*tune, *model, env=env)
    raced = [dict(verdict.rates).keys() for verdict in snapshot.read_verdicts(db, None)]
    assert raced and all(strategies == set(Strategy) for strategies in raced)
