"""A model's problems from a hub, from broken weights, and from another tool's config."""

import hashlib
import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten

from autotune.bench import loading
from autotune.errors import AutotuneError
from autotune.ops.formats import Quantization
from autotune.workloads import model_problems, models
from tests.models.forcing import TINY, TINY_EXPERTS, TINY_GPT2, folder, tiny

pytest.importorskip("mlx_lm")

NAME, OLD, NEW = "someone/model", "a" * 40, "b" * 40
GPT_OSS = TINY | {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2}


def kinds(name, notes=None):
    """Calls of each kind of plain product in one step."""
    model, _ = models.build(name, None, None, (notes if notes is not None else []).append)
    found = Counter()
    for problem, calls in next(iter(model_problems.trace(model, [1]).plain.values())).items():
        if problem.op in ("matmul", "addmm", "quantized_matmul"):
            found[problem.kind] += calls
    return found


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        name, _, file = self.path[1:].partition("/resolve/main/")
        body, headers = self.server.files.get(file), {"X-Repo-Commit": NEW}
        if name != NAME:
            status, body = 401, b""
            headers["X-Error-Code"] = "GatedRepo" if "gated" in name else "RepoNotFound"
        elif body is None:
            status, body, headers["X-Error-Code"] = 404, b"", "EntryNotFound"
        else:
            status, headers["ETag"] = 200, hashlib.sha1(body).hexdigest()
            if span := self.headers.get("Range"):
                first, last = map(int, span.removeprefix("bytes=").split("-"))
                status, body = 206, body[first : last + 1]
        self.send_response(status)
        for header in {**headers, "Content-Length": len(body)}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.server.sent += len(body)
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub on loopback, which serves `files`, and an empty cache."""
    from huggingface_hub import constants

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.sent, server.cache = {}, 0, tmp_path / "cache"
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(server.cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def files_of(tmp_path, weights, config, shards=1):
    found, owner = {"config.json": json.dumps(config).encode()}, {}
    for shard in range(shards):
        name = f"model-{shard + 1:05}-of-{shards:05}" if shards > 1 else "model"
        part = dict(list(weights.items())[shard::shards])
        mx.save_safetensors(str(tmp_path / "part.safetensors"), part)
        found[f"{name}.safetensors"] = (tmp_path / "part.safetensors").read_bytes()
        owner |= dict.fromkeys(part, f"{name}.safetensors")
    index = {"model.safetensors.index.json": json.dumps({"weight_map": owner}).encode()}
    return found | index if shards > 1 else found


def converted(tmp_path, shards=1):
    """A model in float16, whose config still says bfloat16."""
    model = tiny(tmp_path, Quantization(8), torch_dtype="float16", vocab_size=8192)
    config = TINY | {"torch_dtype": "bfloat16", "vocab_size": 8192}
    config["quantization"] = {"bits": 8, "group_size": 64}
    return files_of(tmp_path, dict(tree_flatten(model.parameters())), config, shards)


def write(path, files):
    path.mkdir(parents=True)
    for name, content in files.items():
        (path / name).write_bytes(content)
    return str(path)


@pytest.mark.parametrize("shards", [1, 2])
def test_headers_overrule_the_config_and_no_weight_is_fetched(tmp_path, hub, shards):
    hub.files, notes = converted(tmp_path, shards), []
    assert kinds(NAME, notes) == {"float16 nt q8/g64": 15}
    assert hub.sent < sum(map(len, hub.files.values())) / 4
    assert notes == [] and not hub.cache.exists()


def test_a_model_from_headers_can_be_run(tmp_path, hub):
    hub.files = converted(tmp_path)
    model, real = models.build(NAME, None, None)
    logits = model(mx.array([[1, 2]]))
    assert not real and mx.isfinite(logits).all() and logits.std() > 0.01


def test_headers_give_layouts_too(tmp_path, hub):
    weights = dict(tree_flatten(tiny(tmp_path, config=TINY_GPT2).model.parameters()))
    stored = {name: w.T if name.startswith("h.") else w for name, w in weights.items()}
    hub.files = files_of(tmp_path, stored, TINY_GPT2)
    assert kinds(NAME) == {"float32 nn bias": 8, "float32 nt": 1}


def test_the_cached_snapshot_is_used_and_stays_the_current_one(tmp_path, hub):
    hub.files, repository = converted(tmp_path), hub.cache / "models--someone--model"
    write(repository / "snapshots" / OLD, hub.files)
    write(repository / "refs", {"main": OLD.encode()})
    before = sorted(hub.cache.rglob("*"))
    assert models.build(NAME, None, None)[1] and hub.sent == 0
    (repository / "snapshots" / OLD / "model.safetensors").write_bytes(b"")
    assert kinds(NAME) == {"float16 nt q8/g64": 15}
    assert (repository / "refs/main").read_text() == OLD and sorted(hub.cache.rglob("*")) == before


def test_a_hub_model_with_no_safetensors_is_guessed_aloud(hub):
    hub.files, notes = {"config.json": json.dumps(TINY | {"torch_dtype": None}).encode()}, []
    assert kinds(NAME, notes) == {"bfloat16 nt": 15}
    assert "no safetensors weights" in notes[0] and "names no dtype" in notes[1]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("a/gated", "it is gated"), ("a/absent", "no such model"), (NAME, "no config.json")],
)
def test_the_hubs_refusal_keeps_its_cause(hub, name, cause):
    with pytest.raises(AutotuneError, match=cause):
        models.build(name, None, None)


@pytest.mark.parametrize("fault", ["only 1 of its 2 shards", "Git LFS pointer", "stands in"])
def test_weights_that_do_not_load_leave_the_config(tmp_path, fault):
    files, notes = converted(tmp_path, 2), []
    last = files.pop(name := "model-00002-of-00002.safetensors")
    if "shards" not in fault:
        files[name] = (
            b"version https://git-lfs.github.com/spec/v1\n" if "LFS" in fault else last[:9]
        )
    assert kinds(write(tmp_path / "clone", files), notes) == {"bfloat16 nt q8/g64": 15}
    assert fault in notes[0] and "does not update" in notes[1]


def test_layers_that_were_not_converted_stay_dense(tmp_path):
    left = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    scheme = {"quant_method": "mxfp4", "modules_to_not_convert": left}
    name = folder(tmp_path, GPT_OSS, torch_dtype=None, quantization_config=scheme)
    assert kinds(name) == {"bfloat16 nt bias": 10, "bfloat16 nt": 1}
    assert models.build(name, None, None)[0].layers[0].mlp.experts.up_proj.mode == "mxfp4"


def test_an_awq_config_gives_what_its_checkpoint_would(tmp_path):
    config = TINY | {"torch_dtype": "bfloat16", "tie_word_embeddings": False}
    weights = dict(tree_flatten(tiny(tmp_path, config=config).parameters()))
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        n, k = weights.pop(name).shape
        weights[name.replace("weight", "qweight")] = mx.zeros((k, n // 8), mx.int32)
        weights[name.replace("weight", "scales")] = mx.ones((k // 64, n), mx.float16)
    config["quantization_config"] = {"quant_method": "awq", "bits": 4, "group_size": 64}
    loaded = kinds(write(tmp_path / "awq", files_of(tmp_path, weights, config)))
    assert kinds(folder(tmp_path, config)) == loaded == {"float16 nt q4/g64": 14, "float16 nt": 1}


UNTIED = TINY | {"torch_dtype": "bfloat16", "tie_word_embeddings": False}
MODELOPT = {
    "quant_method": "modelopt",
    "quantization": {"quant_algo": "NVFP4", "exclude_modules": ["lm_head", "model.layers.1*"]},
}


def formats(model):
    """The class and the format of each layer that has a matrix."""
    return {
        path: (
            type(layer),
            *(getattr(layer, name, None) for name in ("bits", "group_size", "mode")),
        )
        for path, layer in model.named_modules()
        if "weight" in layer and layer.weight.ndim > 1
    }


@pytest.mark.parametrize(
    ("config", "packing", "chosen", "more"),
    [
        (TINY_EXPERTS, Quantization(), None, {}),
        (TINY_EXPERTS, Quantization(), lambda path, layer: True, {}),
        (UNTIED, Quantization(8, 32, "mxfp8"), None, {"quantize_activations": True}),
    ],
    ids=["a router of 8 bits", "a router like the rest", "quantized activations"],
)
def test_a_config_gives_the_layers_that_mlx_lm_loads(tmp_path, config, packing, chosen, more):
    from mlx_lm import utils

    dense = tiny(tmp_path, config=config)
    model, config = utils.quantize_model(dense, config, **packing.keywords, quant_predicate=chosen)
    files = files_of(tmp_path, dict(tree_flatten(model.parameters())), config | more)
    loaded, _ = utils.load_model(Path(write(tmp_path / "saved", files)), lazy=True)
    assert formats(models.build(folder(tmp_path, config | more), None, None)[0]) == formats(loaded)


def test_a_format_in_a_side_file_is_read_from_a_folder_and_from_the_hub(tmp_path, hub):
    settings = {"config.json": UNTIED, "hf_quant_config.json": MODELOPT}
    hub.files = {name: json.dumps(content).encode() for name, content in settings.items()}
    expected = {"bfloat16 nt nvfp4": 7, "bfloat16 nt": 8}
    assert kinds(write(tmp_path / "clone", hub.files)) == kinds(NAME) == expected


def test_compressed_tensors_leaves_out_what_its_patterns_name(tmp_path):
    scheme = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    name = folder(tmp_path, UNTIED, quantization_config=scheme | {"ignore": ["re:.*down_proj$"]})
    assert kinds(name) == {"bfloat16 nt q4/g32": 13, "bfloat16 nt": 2}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"quantization_config": {"quant_algo": "FP8"}}, "FP8.*the key 'quant_method'"),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8"}}, "algo: FP8"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"quantization": {"bits": 4}}, "the key 'group_size'"),
        ({"quantization": "4bit"}, "its format is .*4bit"),
    ],
)
def test_a_format_that_cannot_be_read_is_named_unless_another_replaces_it(tmp_path, changes, cause):
    name = folder(tmp_path, **changes)
    with pytest.raises(AutotuneError, match=cause):
        models.build(name, None, None)
    assert models.build(name, None, Quantization(8))[0].layers[0].mlp.up_proj.bits == 8


def test_a_missing_size_is_named(tmp_path):
    config = {key: value for key, value in TINY.items() if key != "vocab_size"}
    with pytest.raises(AutotuneError, match="its config lacks 'vocab_size'"):
        models.build(folder(tmp_path, config), None, None)


def test_layers_that_only_a_list_counts_can_be_left_out(tmp_path):
    config = {key: value for key, value in UNTIED.items() if key != "num_hidden_layers"}
    config |= {"model_type": "nemotron_h", "layers_block_type": ["mlp", "attention"] * 3}
    config |= {"mamba_num_heads": 2, "mamba_head_dim": 32, "ssm_state_size": 32, "conv_kernel": 4}
    config |= {"n_groups": 1, "layer_norm_epsilon": 1e-5}
    biases = ("mamba_proj_bias", "mlp_bias", "attention_bias", "use_bias", "use_conv_bias")
    name = folder(tmp_path, config | dict.fromkeys(biases, False))
    model, _ = models.build(name, None, None)
    room = loading.weight_bytes(model) - 1
    assert len(loading.shortened(model, loading.ModelSpec(name), room).layers) == 5


def test_a_broken_side_file_is_named(tmp_path):
    name = folder(tmp_path)
    Path(name, "hf_quant_config.json").write_text("{,}")
    with pytest.raises(AutotuneError, match=r"hf_quant_config\.json: .* line 1"):
        models.build(name, None, None)


def test_a_label_tells_formats_of_one_model_apart(tmp_path):
    packings = None, Quantization(8), Quantization(4, 32, "mxfp4")
    labels = [models.label("a/b/", tiny(tmp_path, packing)) for packing in packings]
    assert labels == [f"a/b (llama, {kind})" for kind in ("float32", "8-bit", "mxfp4")]
