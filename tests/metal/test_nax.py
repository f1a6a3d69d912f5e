"""When the matrix units are used: the chip, the system, and the probe of the lane layout."""

from dataclasses import replace

import pytest

from autotune.families import legality, registry
from autotune.families.metal import direct_gemm, nax, tiled_gemm
from autotune.ops.formats import Quantization
from autotune.ops.matmul.problem import LAYOUTS, Epilogue, Matmul
from tests.metal.device import described, launch_on
from tests.metal.sampling import NO_NAX, check
from tests.metalsim_checks.harness import OTHER_LANE_LAYOUT

pytestmark = pytest.mark.metal

PROBLEM = Matmul(512, 4096, 4096)


def refusals(backend, problem=PROBLEM):
    names = ("metal_nax_gemm", "metal_nax_gemm_direct")
    return {
        legality.why_unsupported(registry.for_backend("metal")[n], problem, backend) for n in names
    }


def mac(architecture, system):
    backend = described()
    return replace(
        backend,
        device=replace(backend.device, architecture=architecture),
        environment=replace(backend.environment, os=system),
    )


def test_the_probe_passes(backend):
    if NO_NAX and "probe" not in NO_NAX:
        pytest.skip(f"no NAX family is tested on this Mac: {NO_NAX}")
    assert refusals(backend) == {None}


@pytest.mark.parametrize(
    ("architecture", "system", "reason"),
    [
        ("applegpu_g16s", "macOS 26", "it needs the matrix units of an M5 or later"),
        ("air64_v27", "macOS 26", "it needs the matrix units of an M5 or later"),
        ("applegpu_g17g", "macOS 15", "it needs macOS 26.2 or later"),
        ("applegpu_g17g", "macOS 26", None),
        ("applegpu_g18d", "macOS 27", None),
    ],
)
def test_the_chip_and_the_system(architecture, system, reason):
    assert refusals(mac(architecture, system)) == {reason}


@pytest.mark.parametrize(
    ("darwin", "reason"),
    [("25.1.0", "it needs macOS 26.2 or later"), ("25.2.0", "probed"), ("26.0.0", "probed")],
)
def test_this_macs_own_system_is_read_from_its_kernel(darwin, reason, monkeypatch):
    monkeypatch.setattr(nax, "_device_unsupported", nax._device_unsupported.__wrapped__)
    monkeypatch.setattr(nax, "_is_this_mac", lambda backend: True)
    monkeypatch.setattr(nax, "_probe", lambda backend: "probed")
    monkeypatch.setattr("platform.release", lambda: darwin)
    # What a Python that was built for an earlier system is told on macOS 26.
    assert refusals(mac("applegpu_g17s", "macOS 16")) == {reason}


def test_float32_is_not_rounded():
    (reason,) = refusals(described(), replace(PROBLEM, dtype="float32"))
    assert "would round float32" in reason


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        ("", OTHER_LANE_LAYOUT, "another lane layout"),
        ("<MetalPerformancePrimitives/", "<Absent/", "file not found"),
        ("get_left_input_cooperative_tensor", "get_absent", "no member named 'get_absent'"),
    ],
    ids=["another layout", "no header", "no getter"],
)
def test_the_probe_refuses_a_device_that_differs(before, after, words, backend):
    if not backend.simulated:
        pytest.skip("only the simulator can stand for another device")
    launches = []

    def launcher(launch):
        launches.append(launch)
        return launch_on(backend, launch, header=launch.kernel.header.replace(before, after, 1))

    (reason,) = refusals(replace(backend, launcher=launcher))
    assert words in reason
    assert len(launches) == 1


SWIGLU = {"n": 42, "group": (21, 21), "epilogue": Epilogue(True, "swiglu")}
Q4, Q3 = {"quantization": Quantization(4, 64)}, {"quantization": Quantization(3, 32)}


def direct(bm, vector, simdgroups, split):
    return "nax_gemm_direct", direct_gemm.point(bm, 16, vector, simdgroups, split)


def tiled(*tile, prefetch=0, partitions=1):
    point = tiled_gemm.point(tile, swizzle=0, prefetch=prefetch, partitions=partitions)
    return "nax_gemm", point


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.skipif(bool(NO_NAX), reason=str(NO_NAX))
@pytest.mark.parametrize(
    ("point", "changes"),
    [
        (direct(16, 16, 8, 8), {"m": 5, **Q4}),
        (direct(32, 8, 2, 1), SWIGLU),
        (tiled(32, 64, 256, 2, 2), {"n": 70, **Q4}),
        (tiled(32, 32, 48, 2, 1, prefetch=1, partitions=2), {"k": 200}),
        slow(direct(16, 32, 4, 2), {"m": 16, **Q3}),
        slow(direct(16, 16, 4, 4), {"m": 3, **SWIGLU, **Q4}),
        slow(direct(64, 4, 1, 1), {"m": 70, "k": 147, "dtype": "float16"}),
        slow(direct(16, 8, 4, 2), {"group": (19, 2, 16), "epilogue": Epilogue(True, "relu")}),
        *(slow(direct(16, 8, 2, 2), {"n": 40, "layout": a, "batch": 2}) for a in LAYOUTS),
        *(slow(tiled(32, 32, 48, 2, 1), {"m": 32, "n": 40, "layout": a}) for a in LAYOUTS),
        slow(tiled(32, 32, 256, 2, 1, prefetch=1, partitions=2), Q3),
        slow(tiled(32, 32, 256, 2, 1), SWIGLU | Q4),
        slow(tiled(32, 64, 256, 2, 2), {"n": 128, "layout": "nn", **Q4}),
        slow(tiled(32, 128, 128, 2, 4), {"n": 136}),
    ],
    ids=str,
)
def test_narrow_tiles_and_deep_panels(point, changes, backend):
    name, params = point
    check(name, replace(Matmul(21, 37, 576), **changes), params, backend)
