"""Real `mlx-autotune` processes on loopback."""

import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest

from autotune import backends
from autotune.ops.formats import Quantization
from autotune.ops.matmul.problem import Matmul
from tests.command import sharing_kernels

COMMAND = [sys.executable, "-m", "autotune"]
# On a CPU, upcasting beats stock several times over here, so that no load can hide the win.
EASY = Matmul(1, 256, 256, "float16", quantization=Quantization())
EASY_JOB = {"problems": [EASY.to_record()]}
# On a CPU, far more than any test waits for.
ENDLESS_JOB = {"problems": [[m, 2048, 4096] for m in (512, 1024, 2048)]}
on_a_cpu = pytest.mark.skipif(
    backends.current().name != "cpu", reason="it needs a problem with a sure winner, as on a CPU"
)


def command(*arguments, status=0, **variables):
    """Standard output and standard error together."""
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


@dataclass
class Service:
    process: subprocess.Popen
    url: str
    http: httpx.Client
    log: Path

    def submit(self, body):
        response = self.http.post("/jobs", json=body)
        assert response.is_success, response.text
        return response.json()["id"]

    def wait(self, number, *states):
        def reached():
            job = self.http.get(f"/jobs/{number}").json()
            assert job["state"] in (*states, "queued", "running"), job
            return job["state"] in states and job

        return until(reached)


@contextmanager
def serving(location, folder, token=""):
    for library in ("fastapi", "uvicorn"):
        pytest.importorskip(library, reason="needs the extra `service`")
    log = folder / f"serve-{time.monotonic_ns()}.log"
    with log.open("w") as stream:
        process = subprocess.Popen(
            [*COMMAND, "serve", "--port", "0", "--db", str(location)],
            # The device's lock is in this folder, so these tests wait for no other's tuning.
            env=os.environ | {"MLX_AUTOTUNE_TOKEN": token, "TMPDIR": sharing_kernels(folder)},
            stdout=stream,
            stderr=stream,
        )

    def announced():
        assert process.poll() is None, log.read_text()
        return re.search(r"Serving at (\S+)\n", log.read_text())

    try:
        url = until(announced)[1]
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        with httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as http:
            assert http.get("/health").json() == {"status": "ok"}
            yield Service(process, url, http, log)
    finally:
        process.terminate()
        process.wait(60)
    assert "Traceback" not in log.read_text(), log.read_text()
