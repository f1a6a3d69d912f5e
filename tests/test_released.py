"""Every name, option, field, variable and route of release 0.1.0 keeps working."""

import inspect
import json
import os
import subprocess
import sys

import mlx.core as mx
import pytest
import typer

import autotune
from autotune.cli.app import app
from autotune.ops.formats import Quantization
from autotune.ops.matmul.problem import Matmul
from tests import winners
from tests.command import command, data, here

# A star marks a parameter that is given by keyword only.
SIGNATURES = {
    "classify": "m n k",
    "explain": "a b *transpose_a *transpose_b *stream *c *alpha *beta *scales *biases *transpose "
    "*group_size *bits *mode *bias *activation *residual",
    "extended_matmul": "a b",
    "fuse": "model",
    "patch": "",
    "record": "path",
    "reload": "",
    "stats": "",
    "tune": "problems *budget *trials *retune",
    "tuned_addmm": "c a b alpha beta *transpose_a *transpose_b *stream",
    "tuned_linear": "x w bias *activation *residual *scales *biases *group_size *bits *mode",
    "tuned_matmul": "a b *transpose_a *transpose_b *stream",
    "tuned_quantized_matmul": "x w scales biases transpose group_size bits mode *stream",
    "unpatch": "",
}
KIND = "dtype layout bits group-size mode batch bias activation residual precision group"
SELECTION = f"{KIND} workload preset model m"
OPTIONS = {
    "tune": f"{SELECTION} budget trials retune dry-run scheduler json",
    "explain": f"{KIND} chip json",
    "show": "json",
    "bench": f"{SELECTION} fuse json",
    "export": "format trials no-trials",
    "import": "",
    "revalidate": "all json",
    "selfcheck": "json",
    "run": "record fuse service",
    "report": "workload",
    "serve": "host port",
    "pull": "",
}
PROBLEM = (
    "m n k dtype layout bits group_size mode batch op bias activation residual group precision"
)
DEVICE = "backend device architecture cores"
ENTRY = (
    f"{PROBLEM} m_low m_high kernel params source state speedup low high stock_us tuned_us "
    f"floor_us error scratch_bytes bound {DEVICE} mlx os driver tf32 nax blas created"
)
EXPLANATION = (
    "region kernel reason problem params speedup scratch_bytes bound advice stock_route uncovered"
)
PACKED = Matmul(1, 256, 256, "float16", quantization=Quantization())
NAMED = ["1x256x256", "--dtype", "float16", "--bits", "4"]


def has(record, names):
    return set(names.split()) <= record.keys()


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_function_keeps_its_parameters(name):
    parameters = inspect.signature(getattr(autotune, name)).parameters.values()
    now = ["*" * (p.kind is p.KEYWORD_ONLY) + p.name for p in parameters]
    then = SIGNATURES[name].split()
    by_place = [word for word in then if "*" not in word]
    assert name in autotune.__all__ and now[: len(by_place)] == by_place
    assert {word.lstrip("*") for word in then} <= {word.lstrip("*") for word in now}


@pytest.mark.parametrize("name", OPTIONS)
def test_a_command_keeps_its_options(name):
    parameters = typer.main.get_command(app).commands[name].params
    now = {word for p in parameters for word in (*p.opts, *p.secondary_opts)}
    assert {f"--{word}" for word in f"{OPTIONS[name]} db".split()} <= now


@pytest.mark.filterwarnings("ignore:mlx-autotune")
def test_a_program_that_uses_every_name(db, tmp_path):
    import mlx.nn as nn

    winners.force(db, PACKED, "upcast")
    autotune.reload()
    x, w, c = (mx.random.normal(shape) for shape in ((1, 256), (256, 256), (256,)))
    half, packed = x.astype(mx.float16), mx.quantize(w.astype(mx.float16))
    before = autotune.stats()
    pairs = [
        (autotune.tuned_matmul(x, w, transpose_b=True), x @ w.T),
        (autotune.tuned_addmm(c, x, w, 2.0, 0.5), 2 * x @ w + c / 2),
        (autotune.tuned_linear(x, w, c, activation="relu", residual=x), nn.relu(x @ w.T + c) + x),
        (autotune.tuned_quantized_matmul(half, *packed), x @ mx.dequantize(*packed).T),
        (autotune.extended_matmul((x, 0 * x), (w, 0 * w))[0], x @ w),
    ]
    assert all(mx.allclose(found, wanted, atol=0.2) for found, wanted in pairs)
    assert (
        has(before, "tuned fallback untuned") and autotune.stats()["tuned"] == before["tuned"] + 1
    )
    explained = autotune.explain(half, packed[0], scales=packed[1], biases=packed[2])
    assert has(vars(explained), EXPLANATION) and explained.kernel == "upcast"
    assert autotune.classify(1, 256, 256) == explained.region == "gemv"
    layer, own = nn.Linear(256, 8), mx.quantized_matmul
    try:
        autotune.patch()
        assert mx.quantized_matmul is not own and autotune.fuse(layer) is layer
        with autotune.record(tmp_path / "calls.json"):
            layer(x)
    finally:
        autotune.unpatch()
    assert mx.quantized_matmul is own
    [call] = json.loads((tmp_path / "calls.json").read_text())["problems"]
    assert has(call, f"{PROBLEM} calls") and call["n"] == 8
    with pytest.raises(autotune.AutotuneError) as raised:
        autotune.tune(["4x0"], budget=1, trials=1, retune=True)
    assert isinstance(raised.value, ValueError)


def test_every_option_of_a_problem_names_it():
    def listed(*options):
        found = json.loads(here("tune", "4x128x64", *options, "--dry-run", "--json").stdout)
        assert all(has(record, f"{PROBLEM} calls") for record in found)
        return next(record for record in found if record["calls"]).items()

    options = ["--dtype=fp16", "--layout=nn", "--bits=8", "--group-size=32", "--mode=affine"]
    wanted = {"dtype": "float16", "layout": "nn", "bits": 8, "group_size": 32, "mode": "affine"}
    assert listed(*options, "--batch=3", "--m=9") >= (wanted | {"batch": 3, "m": 9}).items()
    wanted = {"bias": True, "activation": "gelu", "residual": True, "op": "linear"}
    assert listed("--bias", "--activation=gelu", "--residual") >= wanted.items()
    assert dict(listed("--group=64+64"))["group"] == [64, 64]
    assert dict(listed("--precision=extended"))["op"] == "extended_matmul"


def test_the_commands_that_read(db, tmp_path, monkeypatch):
    winners.force(db, PACKED, "upcast")
    [entry] = json.loads(here("show", "--json").stdout)
    assert has(entry, f"{ENTRY} note")
    assert has(json.loads(here("explain", *NAMED, "--chip=M2 Pro", "--json").stdout), EXPLANATION)
    for kind in ("json", "csv", "t4"):
        here(
            "export",
            tmp_path / kind,
            "--format",
            kind,
            "--trials" if kind == "t4" else "--no-trials",
        )
    exported = json.loads((tmp_path / "json").read_text())
    assert exported["version"] == 3 and has(exported["winners"][0], ENTRY)
    here("report", tmp_path / "page.html", "--workload", tmp_path / "csv")
    assert "upcast" in (tmp_path / "page.html").read_text()
    monkeypatch.setenv("MLX_AUTOTUNE_DISABLE", "1")
    assert json.loads(here("explain", *NAMED, "--json").stdout)["kernel"] == "stock"
    assert json.loads(here("--db", tmp_path / "other.db", "show", "--json").stdout) == []


def test_the_cache_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("MLX_AUTOTUNE_CACHE", str(tmp_path))
    assert autotune.locations.cache() == tmp_path


@pytest.mark.slow
def test_the_commands_that_measure_or_run(db, tmp_path):
    [tuned] = data("tune", *NAMED, "--budget=60", "--trials=4", "--retune")
    assert has(tuned, f"{PROBLEM} kernel speedup region note")
    winners.force(db, PACKED, "upcast")
    [again] = autotune.tune([{"m": 1, "n": 256, "k": 256, "dtype": "fp16", "bits": 4}])
    assert has(again, f"{ENTRY} region note")
    timed = data("bench")
    assert has(timed, "device ceilings host_us results")
    figures = "region kernel params stock_us tuned_us speedup low high floor_us bound note"
    assert has(timed["results"][0], f"{PROBLEM} {figures}")
    command("export", tmp_path / "all.json")
    assert "1 added" in command("import", tmp_path / "all.json", "--db", tmp_path / "b.db").stdout
    assert [has(record, PROBLEM) for record in data("revalidate", "--all")] == [True]
    program = "import mlx.core as mx; mx.ones((2, 8)) @ mx.ones((8, 4))"
    command("run", "--record", tmp_path / "r.json", "--fuse", "--", sys.executable, "-c", program)
    assert [call["m"] for call in json.loads((tmp_path / "r.json").read_text())["problems"]] == [2]


@pytest.mark.slow
def test_every_route(db, tmp_path):
    from tests.service.running import serving

    winners.force(db, PACKED, "upcast")
    with serving(db, tmp_path, token := "a-token-of-some-length") as service:
        http = service.http
        assert http.get("/device", headers={"Authorization": ""}).status_code == 401
        device = http.get("/device").json()
        assert has(device, DEVICE)
        body = {"problems": ["512x2048x4096"], "budget": 60, "trials": 2, "retune": True}
        posted = http.post("/jobs", json=body | {"device": device})
        number = posted.json()["id"]
        assert posted.status_code == 202
        summary = "id state created total finished note retry_at"
        assert has(http.get("/jobs").json()[0], summary)
        assert has(http.get(f"/jobs/{number}").json(), f"{summary} results")
        assert http.delete(f"/jobs/{number}").json()["state"] == "cancelled"
        assert http.post("/activity", json={"seat": "elsewhere/0"}).status_code == 204
        export = http.get("/winners", params=device)
        assert has(export.json()["winners"][0], ENTRY)
        unchanged = {"If-None-Match": export.headers["ETag"]}
        assert http.get("/winners", headers=unchanged).status_code == 304
        merged = http.post("/winners", json=export.json()).json()
        assert has(merged, "added replaced kept trials_added confirmed refused")
        assert all(http.get(path).is_success for path in ("/", f"/?job={number}", "/openapi.json"))
        pull = [sys.executable, "-m", "autotune", "pull", service.url, "--db", tmp_path / "b.db"]
        said = subprocess.check_output(pull, env=os.environ | {"MLX_AUTOTUNE_TOKEN": token})
        assert b"1 added" in said
