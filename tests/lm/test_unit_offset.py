"""Gemma's `1 + w` in a replayed step, where the norms' kernels add the 1 themselves."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from autotune import backends
from autotune.compiler.graph import INPUT, LAUNCH
from autotune.families import registry
from autotune.lm.problems import problems
from autotune.ops.norm import without_offset
from autotune.workloads import model_problems
from tests.compiler import steps
from tests.compiler.joining import NO_FUSE, set_compile_mode
from tests.cuda import cards
from tests.lm.architectures import build
from tests.lm.test_kernels import run_uncompiled
from tests.lm.twins import Twins, merged, tokens, traces
from tests.metal.conftest import backend  # noqa: F401


@pytest.fixture
def stock_like(monkeypatch):
    steps.add_stock_like_families(monkeypatch)
    family = replace(steps.STOCK_LIKE[0], name="as_stock_append", operation="append")
    monkeypatch.setitem(registry.for_backend(backends.current().name), family.name, family)


def norms_of(model):
    return [layer for layer in model.modules() if type(layer).__name__ == "RMSNorm"]


def replayed(db, chosen, device=None, dtype=mx.float32, tolerance=1e-4):
    """Replay Gemma 3, with a winner for what `chosen` makes of each problem that it poses."""
    model = build("gemma3", dtype)
    for norm in norms_of(model):
        norm.weight = mx.random.uniform(-0.5, 0.5, norm.weight.shape).astype(dtype)
    mx.eval(model.parameters())
    cache = merged(model, [3])
    steps.force(db, [], device)
    steps.force(db, map(chosen, problems(model, tokens(1), cache)), device)
    twins = Twins(model, cache, prompt=0, tolerance=tolerance)
    twins.replays(1, 1)
    return twins, traces(model)[-1].fused


def sums_of_weights(graph):
    sums = (node for node in graph.of_kind("Add") if len(node.shape) == 1)
    return [n for n in sums if n.dtype != mx.int32 and any(s.kind == INPUT for s in n.inputs)]


def normed(fused):
    problems = (node.arguments.fusion.problem for node in fused.graph.of_kind(LAUNCH))
    return {(p.operation, p.unit_offset) for p in problems if getattr(p, "norm", None)}


def check_that_it_is_folded(db, *how):
    twins, fused = replayed(db, lambda problem: problem, *how)
    assert not sums_of_weights(fused.graph)
    assert normed(fused) == {("matmul", True), ("append", True), ("post_norm", True)}
    mx.synchronize()
    for norm in norms_of(twins.model):
        # NumPy has no bfloat16, so the view is of bytes. Zeros make each norm scale by 1.
        np.frombuffer(memoryview(norm.weight), np.uint8)[:] = 0
        assert not norm.weight.any()
    twins.replays(1)
    assert traces(twins.model)[-1].fused is fused


def test_no_sum_is_left_and_a_write_to_a_weight_is_seen(db, stock_like):
    check_that_it_is_folded(db)


@pytest.mark.slow
@pytest.mark.parametrize("where", cards.WHERE)
def test_on_cuda(db, where, monkeypatch):
    if where == "emulator":
        run_uncompiled(monkeypatch)
    check_that_it_is_folded(db, cards.running(where), mx.bfloat16, 0.05)


@pytest.mark.slow
@pytest.mark.metal
def test_on_metal(db, backend):  # noqa: F811
    set_compile_mode(NO_FUSE)
    check_that_it_is_folded(db, backend, mx.bfloat16, 0.05)


def test_winners_without_the_offset_are_used_after_the_sums(db, stock_like):
    twins, fused = replayed(db, without_offset)
    assert len(sums_of_weights(fused.graph)) == len(norms_of(twins.model))
    assert normed(fused) == {("matmul", False), ("append", False), ("post_norm", False)}
    asked = {p.operation for p in fused.missed if without_offset(p) != p}
    assert asked == {"matmul", "append", "post_norm"}


def test_tuning_lists_only_the_form_with_the_offset(stock_like):
    listed = model_problems.trace(build("gemma3"), [1]).calls
    forms = {(p.operation, p.unit_offset) for p in listed if getattr(p, "norm", None)}
    assert forms == {("matmul", True), ("append", True), ("post_norm", True)}
