"""Whole programs and commands on a simulated Mac, which take the paths that only a Mac takes."""

import json
import subprocess
import sys

import pytest

from autotune.results import LIMITS, Strategy
from autotune.store import snapshot
from tests.metalsim import UNAVAILABLE, mac

pytest.importorskip("mlx_lm")
pytestmark = [pytest.mark.metal, pytest.mark.skipif(bool(UNAVAILABLE), reason=str(UNAVAILABLE))]

COMMAND = (sys.executable, "-m", "autotune")
PROGRAM = (sys.executable, "-m", "tests.metal.programs")
# A dense, a latent-attention, an expert and a hybrid model, with one layer of each kind.
MODELS = {
    "llama": {"num_hidden_layers": 1},
    "deepseek_v3": {"num_hidden_layers": 1, "qk_nope_head_dim": 32, "v_head_dim": 32},
    "qwen3_moe": {"num_hidden_layers": 1},
    "qwen3_next": {"mlp_only_layers": [0, 1]},
}
# Those of ours that each one's replayed step must launch. A latent cache takes no pages.
KERNELS = {
    "llama": "append attention gemv",
    "deepseek_v3": "attention gemv",
    "qwen3_moe": "append attention gemv router_product gather_gemv gather_combine",
    "qwen3_next": "append attention gemv mixer",
}
# The longest race that such a model allows starts from 512 cached tokens.
FORMAT = {
    "max_position_embeddings": 1024,
    "torch_dtype": "float16",
    "quantization": {"group_size": 32, "bits": 4},
}
PROMPT, STEPS = 520, 5
MATRIX_UNITS = """
from autotune import backends
from autotune.families.metal import nax

backend = backends.current()
print(backend.name, backend.limits.memory_bytes >> 30, nax.why_unsupported(backend, "float16"))
"""
STEP_CHECK = """
from autotune.measure import harness
from autotune.measure.session import Session
from autotune.search import selfcheck

with Session(harness.for_backend()) as session:
    check = selfcheck.replayed_step(session)
print(check.result, check.detail)
"""


def output(*command, env):
    """Run a command, which must not warn: that is how a dropped winner shows."""
    result = subprocess.run([*map(str, command)], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Warning" not in result.stderr
    return result.stdout


def named(kernels, start):
    return {name: body for name, body in kernels.items() if name.startswith(start)}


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
def test_models_are_tuned_and_raced_and_then_replayed_by_later_processes(tmp_path, db):
    from tests.lm.architectures import CONFIGS

    env, folders = mac.environment(tmp_path), [tmp_path / name for name in MODELS]
    for folder in folders:
        folder.mkdir()
        config = CONFIGS[folder.name] | MODELS[folder.name] | FORMAT
        (folder / "config.json").write_text(json.dumps(config))
    # A user's own limit spares the race of limits, which starts three processes for each model.
    env[LIMITS[0]] = "50"
    tune = (*COMMAND, "tune", "--m=1", "--trials=1", "--budget=3000", "--json")
    entries = json.loads(output(*tune, *(f"--model={folder}" for folder in folders), env=env))
    families = {"metal_append", "metal_attention", "metal_gather_gemv", "metal_router_product"}
    assert {entry["kernel"] for entry in entries} > families

    verdicts = snapshot.read_verdicts(db, None)
    assert len({verdict.model for verdict in verdicts}) == len(MODELS)
    assert sorted(verdict.context for verdict in verdicts) == sorted([64, 512] * len(MODELS))
    for verdict in verdicts:
        assert (verdict.way, dict(verdict.rates).keys()) == (
            Strategy.REPLAY,
            set(Strategy) - {Strategy.GRAPH},
        )

    decode = (*PROGRAM, "decode", PROMPT, STEPS, *folders)
    stock = json.loads(output(*decode, env=env))
    proving, later = (json.loads(output(*COMMAND, "run", "--", *decode, env=env)) for _ in "12")
    assert any((tmp_path / "cache" / "proved").iterdir())
    # Its kernels' names are the same too, so macOS need not compile them again.
    assert later == proving
    for name, found in later.items():
        wanted = stock[name]["logits"]
        assert found["logits"] == pytest.approx(wanted, abs=0.01 * max(map(abs, wanted))), name
        # With a verdict, a step of one token is captured at once.
        assert (found["replayed"], stock[name]["replayed"]) == (STEPS, 0), name
        for file in KERNELS[name].split():
            assert named(found["kernels"], f"autotune_{file}"), (name, file)
    assert named(stock["qwen3_next"]["kernels"], "gated_delta")
    assert not named(later["qwen3_next"]["kernels"], "gated_delta")


@pytest.mark.slow
def test_a_models_own_metal_kernels_are_rebuilt_and_give_stocks_results(tmp_path):
    names = ["bitnet", "falcon_h1", "muse_spark", "rwkv7"]
    found = json.loads(output(*PROGRAM, "replay", *names, env=mac.environment(tmp_path)))
    # Mamba-2's kernel is one node of a capture, and a replay calls mlx-lm's function for it.
    replayed, stock = found.pop("falcon_h1")
    assert replayed == stock == named(stock, "ssm_kernel") != {}
    for name, (replayed, stock) in found.items():
        assert stock and not named(stock, "captured_"), name
        assert {*named(replayed, "captured_").values()} == {*stock.values()}, name


@pytest.mark.slow
def test_selfcheck_replays_a_step(tmp_path):
    found = output(sys.executable, "-c", STEP_CHECK, env=mac.environment(tmp_path))
    assert found.startswith("ok error"), found
