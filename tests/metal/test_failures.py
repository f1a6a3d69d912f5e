"""Reading what Metal says when a kernel fails, from messages in the form that a Mac gives them."""

import random
from dataclasses import replace

import mlx.core as mx
import pytest

from autotune import locations
from autotune.backends import metal
from autotune.ops.matmul.operands import random_operands
from tests.metal.device import launch_on
from tests.metal.sampling import FAMILIES, draw_point, typical

pytestmark = pytest.mark.metal

WARNING = """mlx/backend/metal/kernels/utils.h:{0}:6: warning: constexpr if is a C++17 extension
  if constexpr (sizeof(T) == 2) {{
     ^
metal/tile.h:9:1: note: in instantiation of function template specialization
"""
LOG = (
    "[metal::Device] Unable to build metal library from source\n"
    + "".join(map(WARNING.format, range(20)))
    + """metal/gemv.metal:41:17: error: no matching function for call to 'fma'
        sum = fma(input, weight, sum);
              ^~~
metal/tile.h:3:1: note: candidate function not viable
/System/Library/GPUCompiler.framework/include/metal/metal_simdgroup:80:3: error: bad type
/System/Library/GPUCompiler.framework/include/metal/metal_types:7:1: note: in instantiation
metal/split_k.h:12:5: note: in instantiation of function template specialization
metal/gemv.metal:99:5: note: in instantiation of function template specialization
"""
)
FAILED = "[METAL] Command buffer execution failed: {} (0000000e:kIOGPUCommandBufferCallbackError{})"


def test_a_log_keeps_its_errors_with_our_file_and_line():
    assert metal.error_lines(LOG) == (
        "metal/gemv.metal:41: error: no matching function for call to 'fma'; "
        "/System/Library/GPUCompiler.framework/include/metal/metal_simdgroup:80: error: bad type "
        "(from metal/split_k.h:12)"
    )


def test_a_message_with_no_error_line_is_kept_whole():
    assert metal.error_lines("Unable to load kernel\n  too many registers") == (
        "Unable to load kernel too many registers"
    )


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (FAILED.format("Impacting Interactivity", "ImpactingInteractivity"), True),
        (FAILED.format("Insufficient Memory", "OutOfMemory"), True),
        (FAILED.format("Discarded (victim of GPU error/recovery)", "InnocentVictim"), True),
        (FAILED.format("Caused GPU Address Fault Error", "PageFault"), False),
        (FAILED.format("Caused GPU Hang Error", "Hang"), False),
        (LOG, False),
    ],
    ids=["watchdog", "memory", "victim", "page fault", "hang", "compile"],
)
def test_the_machines_faults_are_told_from_a_candidates(message, expected):
    assert metal.is_machine_fault(message) is expected


def test_a_minor_update_changes_the_system_build(monkeypatch):
    builds = set()
    for version in ("26.2", "26.2.1"):
        monkeypatch.setattr("platform.mac_ver", lambda version=version: (version, (), "arm64"))
        builds.add(metal.system_build.__wrapped__())
    assert len(builds) == 2


@pytest.mark.parametrize(
    ("text", "file"), [("gelu_tanh(float y)", "epilogue.h"), ("struct TileViews {", "tile.h")]
)
def test_a_compile_error_names_the_file_and_line_that_hold_it(text, file, backend):
    """tile.h has an include that a dense kernel skips, which must not shift its lines."""

    def launcher(launch):
        header = launch.kernel.header.replace(text, f"{text} unknown_word")
        return launch_on(backend, launch, header=header)

    problem = typical("skinny")
    params = draw_point("skinny", problem, random.Random(0))
    plan = FAMILIES["skinny"].plan(problem, params, replace(backend, launcher=launcher))
    with pytest.raises(RuntimeError) as caught:
        mx.eval(plan(random_operands(problem, 0)))
    source = (locations.KERNELS / "metal" / file).read_text()
    line = source.count("\n", 0, source.index(text)) + 1
    assert metal.error_lines(str(caught.value)).startswith(f"metal/{file}:{line}: error: ")
