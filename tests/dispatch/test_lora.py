"""A step of mlx-lm's LoRA training, with a winner for all that `tune --train` lists."""

import mlx.core as mx

from autotune.dispatch import dispatcher
from autotune.ops.formats import Quantization
from autotune.ops.matmul import expression
from autotune.patching import hooks
from autotune.workloads import model_problems
from benchmarks import lora_step
from tests.models.forcing import force_plain, tiny

BATCH, TOKENS = 2, 16


def test_what_is_listed_is_what_a_step_dispatches(db, tmp_path, monkeypatch):
    listed = model_problems.trace_training(tiny(tmp_path, Quantization()), [BATCH * TOKENS])
    model = tiny(tmp_path, Quantization())
    lora_step.adapt(model, layers=2)
    batch = mx.arange(BATCH * (TOKENS + 1)).reshape(BATCH, -1)
    _, wanted = lora_step.compiled_step(model, batch)()
    force_plain(db, monkeypatch, listed)
    with hooks.counting():
        read = dispatcher.meter()
        _, found = lora_step.compiled_step(model, batch)()
        counts = read()
    frozen = {p: tally for p, tally in counts.items() if getattr(p, "quantization", None)}
    assert frozen.keys() == listed.keys()
    assert all(tally.tuned and not tally.fallback for tally in frozen.values())
    assert lora_step.gap(found, wanted) < 1e-3
    # The benchmark's own check must see a backward product that is wrong.
    monkeypatch.setattr(expression, "finish", lambda p, ys, _: [ys[0] * (1 + (p.layout == "nn"))])
    dispatcher.forget_routes()
    with hooks.counting():
        assert (
            lora_step.gap(lora_step.compiled_step(model, batch)()[1], wanted) > lora_step.WIDEST_GAP
        )
