"""Identifying a Mac, with MLX's answers and ioreg's output mocked."""

import pickle
import plistlib
import subprocess
from collections import deque

import mlx.core as mx
import pytest

from autotune.backends import chips, cpu, metal
from autotune.backends.device import Device
from autotune.dispatch import explanation, probes, thread_exit
from autotune.dispatch.table import Choice
from autotune.ops import registry as operations

pytestmark = pytest.mark.metal

IOREG = b"""+-o AGXAcceleratorG16X  <class AGXAcceleratorG16X, id 0x100000456, registered>
    {
      "GPUConfigurationVariable" = {"num_cores"=40,"gpu_gen"=16}
      "model" = "Apple M4 Pro \xff"
      "gpu-core-count" = 20
    }
"""


def detect(monkeypatch, name="Apple M4 Pro", architecture="applegpu_g16s", ioreg=IOREG, nax=False):
    def run(command, **keywords):
        assert "AGXAccelerator" in command
        if isinstance(ioreg, Exception):
            raise ioreg
        return subprocess.CompletedProcess(command, 0, ioreg, b"")

    info = {
        "device_name": name,
        "architecture": architecture,
        "memory_size": 24 * 2**30,
        "max_recommended_working_set_size": 16 * 2**30,
    }
    monkeypatch.setattr(mx, "device_info", {mx.gpu: info}.get)
    monkeypatch.setattr(mx.metal, "is_nax_available", lambda: nax)
    monkeypatch.setattr(subprocess, "run", run)
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr("platform.mac_ver", lambda: ("15.6.1", ("", "", ""), "arm64"))
    return metal.detect()


def test_a_chip_is_named_with_its_core_count(monkeypatch):
    backend = detect(monkeypatch)
    assert backend.device == Device("metal", "Apple M4 Pro", "applegpu_g16s", 20)
    assert (backend.environment.mlx, backend.environment.os) == (mx.__version__, "macOS 15")
    assert backend.limits.memory_bytes == 16 * 2**30
    assert backend.limits.shared_bytes == 32768
    assert backend.limits.batch_seconds <= 0.25
    assert backend.target == mx.gpu
    assert pickle.loads(pickle.dumps(backend)) == backend


@pytest.mark.parametrize(
    "ioreg", [b"", FileNotFoundError(), PermissionError(), subprocess.TimeoutExpired("ioreg", 10)]
)
def test_a_virtual_mac_has_no_core_count(monkeypatch, ioreg):
    backend = detect(monkeypatch, "Apple Paravirtual device", "air64_v27", ioreg)
    assert str(backend.device) == "Apple Paravirtual device (air64_v27)"


@pytest.mark.parametrize(("setting", "word"), [(0, "off"), (1, "on")])
def test_nax_and_tf32_are_part_of_the_environment(monkeypatch, setting, word):
    monkeypatch.setenv("MLX_ENABLE_TF32", str(setting))
    environment = detect(monkeypatch, nax=bool(setting)).environment
    assert (environment.nax, environment.tf32) == (word, word)


def test_a_larger_chip_has_a_larger_cache(monkeypatch):
    tiers = ("", " Pro", " Max", " Ultra")
    sizes = [detect(monkeypatch, f"Apple M2{tier}").limits.cache_bytes for tier in tiers]
    assert sizes == sorted(set(sizes))


def test_an_update_that_keeps_the_version_changes_the_system_build(tmp_path, monkeypatch):
    monkeypatch.setattr(metal, "_VERSIONS", path := tmp_path / "SystemVersion.plist")
    for build in ("25C56", "25C57"):
        path.write_bytes(plistlib.dumps({"ProductBuildVersion": build, "ProductVersion": "26.2"}))
        assert build in metal.system_build.__wrapped__()


def test_a_mac_without_metal_multiplies_with_accelerate(monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    assert cpu.detect().environment.blas == "Accelerate"


@pytest.mark.parametrize("name", ["matmul", "attention"])
def test_an_explanation_names_stocks_kernel_on_the_mac_itself(name, monkeypatch):
    backend, chip = detect(monkeypatch), chips.named("M4 Pro")
    for problem in operations.every()[name].examples:
        own = explanation.describe(problem, Choice("untuned"), backend)
        assert own.stock_route
        assert own == explanation.describe(problem, Choice("untuned"), backend, chip)


def test_a_system_that_lists_no_threads_waits_for_one_that_compiled(tmp_path, monkeypatch):
    monkeypatch.setattr(thread_exit, "_TASKS", tmp_path / "absent")
    monkeypatch.setattr(thread_exit, "_compiling", deque())
    monkeypatch.setattr("time.sleep", (waits := []).append)
    thread_exit._wait()
    assert not waits
    probes.on_a_new_thread(thread_exit.note)
    thread_exit._wait()
    assert len(waits) == 1
