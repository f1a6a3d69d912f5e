"""Identifying a Mac, with MLX's answers and ioreg's output mocked."""

import pickle
import subprocess

import mlx.core as mx
import pytest

from autotune.backends import metal
from autotune.backends.device import Device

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
