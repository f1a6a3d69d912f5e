import os
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from autotune import backends
from autotune.backends.device import Environment
from autotune.ops.matmul.problem import Matmul
from autotune.service.client import Client
from autotune.service.follower import Follower
from autotune.service.protocol import is_running
from autotune.store.database import open_store
from autotune.store.documents import write_recording
from autotune.store.exchange import Export
from tests.postgres import free_port
from tests.service.running import COMMAND, on_a_cpu, serving, until
from tests.winners import made_up

# It calls one product until that is tuned. Its counts never stop rising.
PROGRAM = """
import time, autotune, mlx.core as mx
x = mx.random.normal((1, 256)).astype(mx.float16)
w = mx.quantize(mx.random.normal((256, 256)).astype(mx.float16))
while not autotune.stats()["tuned"]:
    mx.eval(autotune.tuned_quantized_matmul(x, *w))
    time.sleep(0.05)
print("tuned")
"""
BRIEF = """
import os, sys
from autotune.ops.matmul.problem import Matmul
from autotune.service import follower
from autotune.store.documents import write_recording
recording = follower.start(sys.argv[1])
try:
    os.wait()
except ChildProcessError:
    write_recording(recording, {Matmul(3, 24, 40): 7})
    print(recording)
"""


def brief_program(url):
    """Returns as soon as its pipes close."""
    done = subprocess.run([sys.executable, "-c", BRIEF, url], capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")
    return done.stdout.decode().strip()


def followers(recording):
    return [p for p in psutil.process_iter(["cmdline"]) if recording in (p.info["cmdline"] or ())]


@on_a_cpu
@pytest.mark.slow
def test_a_running_program_picks_up_its_winner(tmp_path):
    with serving(tmp_path / "service.db", tmp_path, "open-sesame") as service:
        done = subprocess.run(
            [*COMMAND, "run", "--service", service.url, "--", sys.executable, "-c", PROGRAM],
            env=os.environ | {"MLX_AUTOTUNE_TOKEN": "open-sesame"},
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert (done.returncode, done.stdout) == (0, "tuned\n"), done.stderr
        assert len(service.http.get("/jobs").json()) == 1


def test_a_last_report_follows_the_program(service):
    before = len(service.http.get("/jobs").json())
    recording = brief_program(service.url)
    until(lambda: not Path(recording).parent.exists())
    assert len(service.http.get("/jobs").json()) == before + 1


def test_a_dead_service_changes_nothing(tmp_path, db):
    recording = brief_program(f"http://127.0.0.1:{free_port()}")
    until(lambda: not followers(recording))
    assert "cannot reach the service" in (tmp_path / "follower.log").read_text()
    assert not db.exists()


def test_a_silent_service_holds_none_of_the_programs_pipes():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        recording = brief_program(f"http://127.0.0.1:{silent.getsockname()[1]}")
        (follower,) = followers(recording)
    until(lambda: not is_running(follower.pid))


class Recorder(Client):
    def __init__(self, *winners):
        super().__init__("http://127.0.0.1:1")
        self.said, self.offered = [], winners

    def submit(self, device, calls):
        self.said.append(dict(calls))

    def report_activity(self):
        self.said.append("busy")

    def winners(self, device, tag=""):
        return Export(self.offered), ""


def test_it_sends_what_is_untuned_once_and_says_when_counts_rise(db, tmp_path):
    tuned, stale, new, huge = (Matmul(1, n, 8) for n in (8, 16, 24, 2**21))
    with open_store(db) as store:
        store.merge([made_up(tuned), replace(made_up(stale), environment=Environment("0.1"))])
    client, recording = Recorder(), tmp_path / "recording.json"
    follower = Follower(client, recording)
    for count in (1, 1, 2):
        write_recording(recording, dict.fromkeys((tuned, stale, new, huge), count))
        follower.watch()
        follower.submit()
    assert client.said == ["busy", {stale: 1, new: 1}, "busy"]


@pytest.mark.parametrize("change", [{}, {"environment": Environment("0.1")}])
def test_it_writes_only_what_this_machine_can_use(db, tmp_path, change):
    offered = replace(made_up(Matmul(1, 8, 8)), **change)
    Follower(Recorder(offered), tmp_path / "recording.json").fetch()
    with open_store(db, create=False) as store:
        assert store.entries(backends.current().device) == ([] if change else [offered])
