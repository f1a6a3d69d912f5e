"""Until a program makes a product, nothing of ours starts the device or reads MLX's settings."""

import subprocess
import sys

import mlx.core as mx
import pytest

from autotune.backends import device
from autotune.ops.matmul.problem import Matmul
from tests.dispatch.forcing import also_on_gpu, force_any
from tests.models.commands import cli, environment

SMALL = Matmul(4, 32, 64, "float32")


def python(code, **variables):
    env = environment(**variables)
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@also_on_gpu
def test_tf32_can_be_turned_off_after_the_device_is_detected(db, monkeypatch):
    monkeypatch.delenv("MLX_ENABLE_TF32", raising=False)
    force_any(db, SMALL)
    code = """
import os, autotune, mlx.core as mx
from autotune.backends import device
autotune.patch()
print(device.tf32())
os.environ["MLX_ENABLE_TF32"] = "0"
a, b = (mx.random.normal((256, 256), key=mx.random.key(seed)) for seed in (0, 1))
exact = mx.matmul(*(y.astype(mx.float64, stream=mx.cpu) for y in (a, b)), stream=mx.cpu)
error = mx.abs(a @ b - exact.astype(mx.float32, stream=mx.cpu)).max().item()
print(mx.config.get("MLX_ENABLE_TF32", 1), error < 1e-3)
"""
    assert python(code) == ["on", "0", "True"]


@pytest.mark.parametrize("value", ["0", "1", "", "off", " 2x", "-0"])
def test_tf32_is_read_as_mlx_reads_it(monkeypatch, value):
    name = "AUTOTUNE_TEST_" + value.encode().hex()
    monkeypatch.setenv(name, value)
    monkeypatch.setenv("MLX_ENABLE_TF32", value)
    assert (device.tf32() == "on") == bool(mx.config.get(name, 1))


def test_run_leaves_the_device_alone_until_the_first_product(db):
    force_any(db, SMALL)
    code = """
import mlx.core as mx, mlx.nn
from autotune import backends
print(backends.current.cache_info().currsize, mx.get_active_memory())
"""
    assert cli("run", "--", sys.executable, "-c", code).stdout.split() == ["0", "0"]


def ends_cleanly(db, runs):
    force_any(db, SMALL)
    code = """
import threading, autotune, mlx.core as mx
work = lambda: mx.eval(autotune.tuned_matmul(mx.ones((4, 64)), mx.ones((32, 64)).T))
thread = threading.Thread(target=work)
thread.start(), thread.join()
print(autotune.stats()["tuned"])
"""
    assert [python(code) for _ in range(runs)] == [["1"]] * runs


@also_on_gpu
def test_a_tuned_call_on_a_joined_thread_does_not_abort_the_exit(db):
    ends_cleanly(db, 6)


@pytest.mark.slow
def test_nor_does_it_in_a_hundred_runs(db):
    ends_cleanly(db, 100)
