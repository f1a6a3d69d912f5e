"""A winner goes stale when what it would run changes, and at no other time."""

import os
import shutil
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest

from autotune import backends
from autotune.families import digest, legality, registry
from autotune.ops import registry as operations
from autotune.results import Config
from tests.cuda.cards import H100
from tests.metal.device import described

ROOT = Path(__file__).parent.parent
PRINT_DIGESTS = """
from autotune.families import digest, legality, registry
from autotune.ops.matmul.problem import Matmul
from autotune.results import Config
from tests.cuda.cards import H100
from tests.metal.device import described

problem = Matmul(4, 512, 512)
for backend, name in ((H100, "cuda_skinny"), (described(), "metal_skinny"), (described(), "swap")):
    family = registry.for_backend(backend.name)[name]
    point = next(legality.legal_points(family, problem, backend))
    print(name, digest.of(family, problem, Config.of(name, point), backend))
"""


def digests(folder):
    settings = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])}
    command = [sys.executable, "-P", "-c", PRINT_DIGESTS]
    return set(subprocess.check_output(command, env=settings, text=True).splitlines())


@pytest.fixture(scope="module")
def present():
    return digests(ROOT)


@pytest.mark.parametrize(
    ("file", "old", "new", "stale"),
    [
        ("autotune/families/cuda/empty.py", "", "", []),
        ("autotune/families/cuda/skinny.py", "def plan(", "# A remark.\ndef plan(", []),
        ("kernels/cuda/gemv.cu", "#pragma unroll 1", "#pragma unroll 2", []),
        ("kernels/cuda/epilogue.cuh", "0.70710678f", "0.7f", ["cuda_skinny"]),
        ("autotune/backends/cuda.py", "blocks[1], 1)", "blocks[1], 2)", ["cuda_skinny"]),
        ("autotune/backends/nvrtc.py", '"-w"', '"-w", "--use_fast_math"', ["cuda_skinny"]),
        (
            "autotune/backends/metal.py",
            "threads, groups, layers)",
            "threads, layers, groups)",
            ["metal_skinny"],
        ),
        (
            "autotune/families/rewrites/swap.py",
            "launch.contiguous(right, backend)",
            "right + 0",
            ["swap"],
        ),
    ],
)
def test_an_edit(tmp_path, present, file, old, new, stale):
    for folder in ("autotune", "kernels"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    path = tmp_path / file
    text = path.read_text() if old else ""
    assert old in text
    path.write_text(text.replace(old, new))
    assert [line.split()[0] for line in digests(tmp_path) - present] == stale


@pytest.mark.parametrize("backend", [backends.current(), H100, described()], ids=lambda b: b.name)
def test_every_family_can_be_traced(backend, monkeypatch):
    """One that could not would be judged by its source files alone."""
    traced, own = [], digest._graph
    monkeypatch.setattr(digest, "_graph", lambda *given: traced.append(own(*given)) or traced[-1])
    for family in registry.for_backend(backend.name).values():
        examples = operations.every()[family.operation].examples
        cases = ((p, x) for p in examples for x in legality.legal_points(family, p, backend))
        for problem, point in islice(cases, 1):
            traced.clear()
            digest.of.__wrapped__(family, problem, Config.of(family.name, point), backend)
            assert traced, family.name
