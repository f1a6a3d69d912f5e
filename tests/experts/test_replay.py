"""Whole steps of small mixtures, replayed with every fused launch on a kernel of ours."""

import mlx.core as mx
import pytest

from autotune.dispatch import dispatcher
from autotune.lm.problems import problems
from tests.compiler import steps
from tests.cuda import cards
from tests.lm.architectures import build
from tests.lm.test_kernels import run_uncompiled
from tests.lm.twins import Twins, merged, tokens

pytestmark = [pytest.mark.slow, cards.needs_linux]
# Every weight must hold a whole group.
WIDE = {"qk_nope_head_dim": 32, "v_head_dim": 32}


@pytest.mark.skipif(mx.cuda.is_available(), reason="stock would compile for minutes on a GPU")
@pytest.mark.parametrize("name", ["qwen3_moe", "glm4_moe_lite"])
def test_a_step_in_the_emulator_is_stocks(db, name, monkeypatch):
    run_uncompiled(monkeypatch)
    model, device = build(name, mx.float16, bits=8, **WIDE), cards.running("emulator")
    for gate in (layer for layer in model.modules() if "e_score_correction_bias" in layer):
        # It is built as zeros, and checkpoints keep its correction in float32.
        gate.weight = (mx.random.normal(gate.weight.shape) / 8).astype(mx.float16)
        gate.e_score_correction_bias = mx.random.normal(gate.weight.shape[:1]) / 8
    mx.eval(model.parameters())
    cache = merged(model, [3, 5])
    steps.force(db, [], device)
    wanted = problems(model, tokens(1, batch=2), cache)
    steps.force(db, [p for p in wanted if p.operation in ("router", "experts")], device)
    twins, read = Twins(model, cache, prompt=0, tolerance=0.01), dispatcher.meter()
    twins.replays(1, 1, batch=2)
    tuned = [problem for problem, tally in read().items() if tally.tuned]
    assert any(p.operation == "router" and p.k for p in tuned)
    assert any(p.operation == "experts" and p.combine for p in tuned)
