"""Random programs do the same plain, under `run`, and with a winner for every product."""

import json
import subprocess
import sys

import numpy as np

from autotune import backends
from autotune.families import legality, registry
from autotune.ops.formats import Quantization
from autotune.ops.matmul.problem import Epilogue, Matmul
from tests.dispatch.forcing import force_any
from tests.models import programs
from tests.models.commands import COMMAND, environment

PROGRAMS = 160
FORMS = [
    {},
    {"epilogue": Epilogue(bias=True)},
    {"quantization": Quantization()},
    {"quantization": Quantization(4, 32, "mxfp4")},
]


def outcomes(*arguments, under=()):
    command = [*under, sys.executable, programs.__file__, str(PROGRAMS), *arguments]
    env = environment(MLX_ENABLE_TF32="0")
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 5, done.stderr
    return json.loads(done.stdout), done.stderr


def has_a_family(problem):
    backend = backends.current()
    families = registry.serving(backend.name, problem.operation).values()
    return any(True for family in families for _ in legality.legal_points(family, problem, backend))


def assert_alike(found, wanted):
    for seed, (ours, theirs) in enumerate(zip(found, wanted, strict=True)):
        assert ours["kind"] == theirs["kind"], (seed, ours["in"])
        scale = np.abs(theirs["values"]).max(initial=0)
        assert np.allclose(ours["values"], theirs["values"], 0, 1e-3 * scale), (seed, ours["in"])


def test_values_errors_memory_and_status_are_the_same(db):
    plain, _ = outcomes()
    assert 0 < sum(not outcome["values"] for outcome in plain) < PROGRAMS / 2
    run = [*COMMAND, "run", "--"]
    untuned, report = outcomes(under=run)
    assert untuned == plain and "mlx-autotune: 0% of the work ran tuned (0 of" in report

    n, k = programs.N, programs.K
    forward = [Matmul(m, n, k, "float32", **form) for m in programs.ROWS for form in FORMS]
    force_any(db, *filter(has_a_family, {*forward, *(p.backward for p in forward)}))
    found, hits = outcomes("patch")
    assert_alike(found, plain)
    assert int(hits) > PROGRAMS / 3
    assert_alike(outcomes(under=run)[0], plain)
