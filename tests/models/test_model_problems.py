"""`tune --model`, from a config alone."""

import json
import subprocess
import sys
from collections import Counter

import mlx.core as mx
import pytest

from autotune.cli import selection
from autotune.errors import AutotuneError
from autotune.ops.formats import Quantization
from autotune.ops.matmul.problem import Matmul
from autotune.workloads import layers, model_problems, models, presets, steps
from tests.models import forcing
from tests.models.commands import ROOT, data
from tests.models.forcing import TINY_EXPERTS, TINY_GPT2, folder, tiny

pytest.importorskip("mlx_lm")

Q4 = Quantization()
LLAMA_8B = str(ROOT / "benchmarks/llama-3-8b")


def trace(name, packing=None, ms=(1,), dtype=None):
    return model_problems.trace(models.build(name, dtype, packing)[0], ms)


def kinds(traced):
    """Calls of each kind of product that the model's own code makes in its first step."""
    found = Counter()
    for problem, calls in next(iter(traced.plain.values())).items():
        found[problem.kind] += calls * isinstance(problem, Matmul)
    return +found


def test_an_8b_model_is_traced_without_its_weights():
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    calls = trace(LLAMA_8B, Q4, ms=None).calls
    calls = {p: count for p, count in calls.items() if isinstance(p, Matmul) and p.plain}
    assert mx.get_peak_memory() - before < 2**20
    assert {problem.kind for problem in calls} == {"bfloat16 nt q4/g64"}
    one_step = {(p.n, p.k): count // steps.STEPS[1] for p, count in calls.items() if p.m == 1}
    assert one_step == presets.weights("llama-3-8b")
    assert {p.m for p in calls} == {*range(1, 17), *(2**power for power in range(5, 14))}
    assert max(p.m for p in calls if p.n == 128256) == 32


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_tracing_an_8b_model_takes_under_a_gigabyte():
    code = (
        "from autotune.ops.formats import Quantization\n"
        "from autotune.workloads import model_problems, models\n"
        f"model_problems.trace(models.build({LLAMA_8B!r}, None, Quantization())[0], None)\n"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    assert int(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT)) < 10**6


def test_the_configs_dtype_and_mixed_widths_are_honoured(tmp_path):
    scheme = {
        "bits": 4,
        "group_size": 64,
        "model.layers.0.mlp.down_proj": {"bits": 6, "group_size": 32},
        "model.layers.1.mlp.up_proj": False,
    }
    name = folder(tmp_path, dtype="float16", quantization=scheme)
    mixed = {"float16 nt q4/g64": 13, "float16 nt q6/g32": 1, "float16 nt": 1}
    assert kinds(trace(name)) == kinds(trace(name, Q4)) == mixed
    assert kinds(trace(name, Quantization(8), dtype="bf16")) == {"bfloat16 nt q8/g64": 15}


def test_a_layer_that_the_group_does_not_divide_stays_dense(tmp_path):
    assert kinds(trace(folder(tmp_path), Quantization(4, 128))) == {
        "float32 nt q4/g128": 13,
        "float32 nt": 2,
    }


def test_weights_that_are_at_hand_overrule_the_config(tmp_path):
    model = tiny(tmp_path, Quantization(8), torch_dtype="float16")
    name = folder(tmp_path, torch_dtype="float32", quantization={"bits": 4, "group_size": 64})
    model.save_weights(f"{name}/model.safetensors")
    assert kinds(trace(name)) == {"float16 nt q8/g64": 15}
    assert kinds(trace(name, Quantization(2))) == {"float32 nt q2/g64": 15}


def test_gpt2_has_transposed_weights_until_it_is_converted(tmp_path):
    name = folder(tmp_path, TINY_GPT2)
    assert kinds(trace(name)) == {"float32 nn bias": 8, "float32 nt": 1}
    assert kinds(trace(name, dtype="float16")) == {"float16 nn bias": 8, "float16 nt": 1}
    assert kinds(trace(name, Q4)) == {"float32 nt q4/g64": 9}
    tiny(tmp_path, config=TINY_GPT2).save_weights(f"{name}/model.safetensors")
    assert kinds(trace(name)) == {"float32 nt bias": 8, "float32 nt": 1}


def test_experts_are_listed_and_their_router_keeps_its_width(tmp_path):
    traced = trace(folder(tmp_path, TINY_EXPERTS), Q4)
    assert kinds(traced) == {"float32 nt q4/g64": 9, "float32 nt q8/g64": 2}
    step = next(iter(traced.plain.values()))
    assert sum(count for problem, count in step.items() if problem.op == "gather_qmm") == 6


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "unheard_of"}, "unheard_of not supported.*run --record"),
        ({"model_type": "llama"}, "hidden_size.*run --record"),
        ({}, "names no model_type"),
        ([], "config.json"),
        ("{", "cannot read"),
        (forcing.TINY | {"model_file": "code.py"}, "never run"),
        (forcing.TINY | {"torch_dtype": "int8"}, "unknown dtype"),
        (forcing.TINY | {"quantization": {"bits": 7, "group_size": 64}}, "bit width 7"),
        (forcing.TINY | {"quantization_config": {"quant_method": "fp8"}}, "only its weights"),
        (forcing.TINY | {"num_attention_heads": 3}, "cannot be traced.*run --record"),
    ],
)
def test_a_bad_config_gets_one_line(tmp_path, config, cause):
    (tmp_path / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
    with pytest.raises(AutotuneError, match=cause) as caught:
        trace(str(tmp_path))
    assert "\n" not in str(caught.value)


def test_a_path_is_never_taken_for_a_hub_name(tmp_path):
    for name in (str(tmp_path), str(tmp_path / "absent"), "./absent", "a/b/c", ""):
        with pytest.raises(AutotuneError, match="not a folder with a config"):
            models.locate(name)


def test_options_that_a_model_decides_are_refused():
    with pytest.raises(AutotuneError, match="--layout does not go with --model"):
        selection.Selection(kind=selection.Kind(layout="nn"), models=["any"])
    with pytest.raises(AutotuneError, match="--fuse needs --model"):
        selection.Selection().need_model(fuse=True)


def test_dry_run_lists_fused_problems_after_their_parts(tmp_path):
    listed = data("tune", "--model", folder(tmp_path), "--bits=4", "--m=4", "--dry-run")
    products = [entry for entry in listed if entry["op"] not in ("attention", "sampling")]
    shapes = [(entry["n"], entry["k"], entry["residual"]) for entry in products]
    assert shapes.index((128, 192, False)) < shapes.index((128, 192, True))
    assert {(entry["m"], entry["bits"]) for entry in products} == {(4, 4)}


@pytest.mark.parametrize(
    "changes",
    [
        {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 64},
        TINY_EXPERTS | {"mlp_only_layers": [0]},
        {"model_type": "mamba", "state_size": 4, "conv_kernel": 4, "time_step_rank": 4}
        | {"use_bias": False, "use_conv_bias": True},
    ],
    ids=["sliding", "experts", "recurrent"],
)
def test_skipping_repeated_layers_loses_no_problem(tmp_path, monkeypatch, changes):
    name = folder(tmp_path, **changes | {"num_hidden_layers": 4})
    quick = trace(name, Q4)
    monkeypatch.setattr(layers, "_kind", id)
    whole = trace(name, Q4)
    assert quick.plain == whole.plain and quick.calls.keys() == whole.calls.keys()
    assert quick.calls.keys() - {problem for calls in quick.plain.values() for problem in calls}
