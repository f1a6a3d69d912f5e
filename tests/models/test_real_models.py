"""SmolLM2-135M-Instruct and GPT-2 themselves, under mlx-lm's own commands, for a few tokens."""

import json
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request

import mlx.core as mx
import pytest

import autotune
from autotune.workloads import model_problems, models
from autotune.workloads.files import read_workload
from tests import winners
from tests.models.commands import COMMAND, cli, environment
from tests.models.forcing import counted

mlx_lm = pytest.importorskip("mlx_lm")
pytestmark = pytest.mark.slow

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
PROMPT = "The capital of France is"
GENERATE = ["-m", "mlx_lm", "generate", "--prompt", PROMPT, "--ignore-chat-template"]
GENERATE += ["--temp", "0", "--verbose", "false"]


def download(name):
    from huggingface_hub import snapshot_download

    patterns = {"allow_patterns": ["*.json", "*.txt", "model.safetensors"]}
    try:
        return snapshot_download(name, **patterns, ignore_patterns=["*/*"])
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded ({type(error).__name__})")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    found = {"bfloat16": download(SMOL), "gpt2": download(GPT2)}
    found["4-bit"] = str(tmp_path_factory.mktemp("models") / "q4")
    mlx_lm.convert(found["bfloat16"], found["4-bit"], quantize=True)
    return found


def force_all(db, folder, ms):
    """A rewrite that is legal on every device wins each product of the model."""
    steps = model_problems.trace(models.build(folder, None, None)[0], ms).plain.values()
    calls = {problem for step in steps for problem in step if problem.operation == "matmul"}
    rewrites = {False: ("upcast", {}), True: ("split_k", {"parts": 2})}
    chosen = {problem: rewrites[problem.dtype == "float32"] for problem in calls}
    winners.store(db, *(winners.made_up(p, name, **params) for p, (name, params) in chosen.items()))


def tuned_share(report):
    """Of the bare products. Attention and a fused residual are counted too, and have no winner."""
    counts = re.search(r"ran tuned \(([\d,]+) of ([\d,]+) calls", report).groups()
    tuned, total = (int(count.replace(",", "")) for count in counts)
    others = re.findall(r"^ +([\d,]+) x .*(?:attention|residual$)", report, re.M)
    return tuned / (total - sum(int(count.replace(",", "")) for count in others))


@pytest.mark.parametrize("kind", ["bfloat16", "4-bit", "gpt2"])
def test_the_config_alone_gives_the_real_calls_and_the_logits_hold(db, tmp_path, folders, kind):
    model, tokenizer = mlx_lm.load(folders[kind])
    tokens = mx.array([tokenizer.encode(PROMPT)[:2]])
    with autotune.record(tmp_path / "calls.json"):
        wanted = model(tokens).astype(mx.float32)
    (tmp_path / "config.json").write_bytes(
        models.locate(folders[kind]).joinpath("config.json").read_bytes()
    )
    for source in (folders[kind], str(tmp_path)):
        traced, *_ = model_problems.trace(models.build(source, None, None)[0], [2]).plain.values()
        assert traced == read_workload(tmp_path / "calls.json")
    force_all(db, folders[kind], [2])
    autotune.patch()
    found, calls = counted(model, tokens)
    assert calls == (sum(traced.values()), 0)
    assert (found - wanted).square().sum() < 0.1**2 * wanted.square().sum()


@pytest.mark.parametrize("kind", ["bfloat16", "4-bit", "gpt2"])
def test_generation_runs_tuned(db, folders, kind):
    command = [sys.executable, *GENERATE, "--model", folders[kind], "--max-tokens", "1"]
    wanted = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    force_all(db, folders[kind], [1, 4])
    result = cli("run", "--", *command)
    assert result.stdout == wanted and wanted.strip()
    assert tuned_share(result.stderr) == 1


def test_speculative_decoding_runs_tuned(db, tmp_path, folders):
    for kind in ("4-bit", "bfloat16"):
        force_all(db, folders[kind], [1, 2, 3, 4, 5])
    pair = ["--model", folders["bfloat16"], "--draft-model", folders["4-bit"]]
    code = (
        "import autotune, mlx_lm.cli as c; c.main(); print(*autotune.stats()['untuned'], sep='\\n')"
    )
    options = [*GENERATE[2:], *pair, "--num-draft-tokens", "2", "--max-tokens", "3"]
    result = cli(
        "run", "--record", tmp_path / "calls.json", "--", sys.executable, "-c", code, *options
    )
    reply, *untuned = result.stdout.splitlines()
    recorded = read_workload(tmp_path / "calls.json")
    products = {p for p in recorded if p.operation == "matmul" and p == p.bare}
    assert "Paris" in reply and 3 in {p.m for p in products}
    assert untuned and set(untuned) <= set(map(str, set(recorded) - products))


def test_the_server_answers_and_reports_when_it_is_interrupted(db, tmp_path, folders):
    wanted = mlx_lm.generate(*mlx_lm.load(folders["4-bit"]), PROMPT, max_tokens=2)
    force_all(db, folders["4-bit"], [1, 2, 3, 4, 5])
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    server = ["-m", "mlx_lm", "server", "--model", folders["4-bit"], "--host", "127.0.0.1"]
    body = json.dumps({"prompt": PROMPT, "max_tokens": 2, "temperature": 0}).encode()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    log = tmp_path / "server.log"
    with (
        log.open("w") as stream,
        subprocess.Popen(
            [*COMMAND, "run", "--", sys.executable, *server, "--port", str(port)],
            stderr=stream,
            env=environment(),
        ) as process,
    ):
        try:
            while "Starting httpd" not in log.read_text():
                assert process.poll() is None, log.read_text()
                time.sleep(0.2)
            with direct.open(f"http://127.0.0.1:{port}/v1/completions", body, 300) as reply:
                assert json.load(reply)["choices"][0]["text"].strip() == wanted.strip()
            process.send_signal(signal.SIGINT)
            process.wait(60)
        finally:
            process.kill()
    assert tuned_share(log.read_text()) == 1
