"""Whole steps over real caches, with every launch that has a kernel on one of ours."""

import mlx.core as mx
import pytest

from autotune.compiler import executor
from autotune.dispatch import dispatcher
from autotune.lm.problems import problems
from tests.compiler import steps
from tests.compiler.joining import NO_FUSE, set_compile_mode
from tests.cuda import cards
from tests.lm.architectures import WINDOW, build
from tests.lm.twins import Twins, merged, tokens
from tests.metal.conftest import backend  # noqa: F401

pytestmark = pytest.mark.slow


def run_uncompiled(monkeypatch):
    """The CUDA emulator needs its inputs' values, so each step is built from its graph anew."""
    monkeypatch.setattr(executor, "compiled", lambda graph: lambda *a: executor.build(graph, a))


def check_a_batch_whose_window_wraps(db, backend):  # noqa: F811
    sliding = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": WINDOW}
    model = build("llama", mx.float16, head_dim=64, **sliding)
    cache = merged(model, [3, WINDOW - 1])
    steps.force(db, [], backend)
    wanted = problems(model, tokens(1, batch=2), cache)
    steps.force(db, wanted, backend)
    twins, read = Twins(model, cache, prompt=0, tolerance=0.01), dispatcher.meter()
    twins.replays(1, 1, 1, batch=2)
    tuned = [problem for problem, tally in read().items() if tally.tuned]
    assert any(p.operation == "append" and p.dims for p in tuned)
    assert any(p.operation == "matmul" and p.norm and p.group for p in tuned)


@pytest.mark.metal
def test_on_metal(db, backend):  # noqa: F811
    set_compile_mode(NO_FUSE)
    check_a_batch_whose_window_wraps(db, backend)


@pytest.mark.parametrize("where", cards.WHERE)
def test_on_cuda(db, where, monkeypatch):
    if where == "emulator":
        run_uncompiled(monkeypatch)
    check_a_batch_whose_window_wraps(db, cards.running(where))
